//! The steps of a schedule.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use fastrand::Rng;
use usmpool::providers::Backend;
use usmpool::{Context, Memory, Result, Stream, StreamOrder, UsmPool, UsmPtr};

use super::graphs::Graphs;
use super::owners::Owners;
use super::watched::{Watch, Watched};
use super::{Findings, Flaw, Rig, Schedule};

const STREAMS: usize = 4;
const MOST_LIVE: usize = 24;

struct Block {
    ptr: UsmPtr,
    size: usize,
    /// Its uses so far are all before the end of this stream.
    stream: Stream,
}

pub(super) struct Program<'a> {
    pub(super) schedule: &'a Schedule,
    pub(super) random: Rng,
    pub(super) watch: Arc<Watch>,
    pub(super) pool: UsmPool,
    pub(super) owners: Owners,
    pub(super) graphs: Graphs,
    streams: Vec<Stream>,
    blocks: Vec<Block>,
    /// Gets the outcome of each free in a callback.
    freed: mpsc::Sender<Result<()>>,
    callbacks: usize,
}

pub(super) fn run(schedule: &Schedule, backend: Arc<dyn Backend>, rig: Arc<dyn Rig>) -> Findings {
    let watch = Watch::new(rig, schedule.flaw);
    // Level Zero's virtual memory is out of other devices' reach.
    let is_common = schedule.memory == Memory::host() || backend.name() != "level-zero";
    let devices = Vec::from_iter(0..if is_common { backend.devices().len() } else { 1 });
    let backend = Arc::new(Watched(backend, watch.clone()));
    let context = Context::with_devices(backend, &devices, schedule.config.clone()).unwrap();
    let (freed, outcomes) = mpsc::channel();
    let mut program = Program {
        schedule,
        random: Rng::with_seed(schedule.seed),
        watch: watch.clone(),
        pool: context.default_pool().clone(),
        owners: Owners::default(),
        graphs: Graphs::default(),
        streams: Vec::new(),
        blocks: Vec::new(),
        freed,
        callbacks: 0,
    };
    program.streams = (0..STREAMS).map(|_| program.new_stream()).collect();
    for _ in (0..schedule.steps).take_while(|_| watch.order().races.is_empty()) {
        program.step();
    }
    watch.rig.stop_failing();
    watch.rig.resume_all();
    let (loans, launches) = (program.owners.loans, program.graphs.launches);
    if watch.order().races.is_empty() {
        program.finish(&outcomes);
    } else {
        drop(program);
    }
    let order = watch.order();
    let inserted_waits = watch.inserted_waits.load(Relaxed);
    Findings {
        races: order.races.clone(),
        handovers: order.handovers,
        inserted_waits,
        loans,
        launches,
    }
}

impl Program<'_> {
    fn step(&mut self) {
        self.watch.fruitless_polls.store(0, Relaxed);
        let (stream, rig) = (self.any_stream(), self.watch.rig.clone());
        let handle = stream.native_handle().unwrap();
        match self.random.u32(0..200) {
            0..4 => {
                rig.stop_failing();
                self.watch.stall(handle);
            }
            4..6 => rig.resume_all(),
            6..12 => rig.advance(handle, self.random.usize(1..40)),
            12..15 => rig.inject(self.random.usize(1..30)),
            15..17 => self.replace_stream(),
            17 => self.retry(|| stream.synchronize()),
            18..22 => drop(self.retry(|| stream.record()?.is_complete())),
            22..24 => drop(self.pool.trim(self.random.usize(0..2) << 22)),
            24..40 => self.step_owners(&stream),
            40..46 => self.step_graphs(&stream),
            46..52 => self.copy_with_host(),
            _ if self.random.usize(0..MOST_LIVE) >= self.blocks.len() => self.alloc(stream),
            _ => {
                let block = self.blocks.swap_remove(self.random.usize(..self.blocks.len()));
                self.free(&block, &stream);
            }
        }
    }

    pub(super) fn any_size(&mut self) -> usize {
        match self.random.u32(0..16) {
            0..6 => [64, 1000, 5000][self.random.usize(..3)],
            6..8 => self.random.usize(2..100_000),
            8..11 => 1 << 20,
            11..15 => self.random.usize(100_000..3 << 20),
            _ => self.random.usize(4 << 20..9 << 20),
        }
    }

    /// Allocates on `stream`, or for the host too if there is none. `None` if memory is exhausted.
    pub(super) fn take(
        &self,
        stream: Option<&Stream>,
        memory: Memory,
        size: usize,
        align: usize,
    ) -> Option<UsmPtr> {
        self.watch.is_in_pool.store(true, Relaxed);
        let outcome = self.retry(|| {
            let outcome = match stream {
                None => self.pool.alloc(memory, size, align),
                Some(stream) => self.pool.alloc_on(stream, memory, size, align),
            };
            outcome.map(Some).or_else(|it| if it.is_out_of_memory() { Ok(None) } else { Err(it) })
        });
        self.watch.is_in_pool.store(false, Relaxed);
        let ptr = outcome?;
        assert!(ptr.address().is_multiple_of(align.max(1)));
        let range = ptr.address()..ptr.address() + size;
        let blocks = self.blocks.iter().map(|it| it.ptr.address()..it.ptr.address() + it.size);
        let mut live = blocks.chain(self.owners.ranges()).chain(self.graphs.ranges());
        let mut order = self.watch.order();
        if let Some(other) = live.find(|it| order.share_memory(it, &range)) {
            order.races.push(format!("the new {range:x?} shares memory with the live {other:x?}"));
        }
        if stream.is_none() {
            order.use_on_host(range);
        }
        Some(ptr)
    }

    /// Copies between a block and a host block, which is freed at once.
    fn copy_with_host(&mut self) {
        let Some(Block { ptr, size, stream }) = self.blocks.last() else { return };
        let len = (*size).min(300);
        let Some(host) = self.take(None, Memory::host(), len, 0) else { return };
        let (bytes, is_upload) =
            (std::ptr::slice_from_raw_parts_mut(host.as_ptr(), len), self.random.bool());
        self.retry(|| stream.barrier());
        // SAFETY: the copy follows the block's work, and the host block is a recorded use of it. The
        // flaw is tried only on `sim`, which refuses what would reach the driver.
        unsafe {
            if self.schedule.flaw == Some(Flaw::ForgetsHostSide) {
                let driver = stream.driver().unwrap();
                self.retry(|| Ok(driver.copy(ptr.address(), host.address(), len)?));
                return drop(self.pool.free(host));
            }
            self.retry(|| {
                if is_upload { stream.write(*ptr, bytes) } else { stream.read(bytes, *ptr) }
            });
            self.retry(|| self.pool.free(host));
        }
    }

    fn alloc(&mut self, stream: Stream) {
        let size = self.any_size();
        let align = if self.random.u32(0..8) == 0 { 1 << self.random.u32(9..22) } else { 0 };
        let order = (self.random.u32(0..6) > 0).then_some(&stream);
        let Some(ptr) = self.take(order, self.schedule.memory, size, align) else { return };
        self.kernel(&stream, ptr, 0..size);
        self.blocks.push(Block { ptr, size, stream });
    }

    /// Ends a block's life in one of the ways that the API allows.
    fn free(&mut self, &Block { ptr, size, stream: ref own }: &Block, other: &Stream) {
        let (pool, half) = (self.pool.clone(), size / 2);
        match self.random.u32(0..14) {
            0..5 => self.free_on(own, ptr),
            5 => {
                self.order_after(other, own);
                self.kernel(other, ptr, 0..size);
                self.free_on(other, ptr);
            }
            // SAFETY: the event follows all work on the block.
            6 | 7 => self.retry(|| unsafe { pool.free_after(&own.record()?, ptr) }),
            8 => {
                self.record_use(own, ptr);
                self.free_on(other, ptr);
            }
            9 => {
                self.order_after(other, own);
                self.order_after(own, own);
                self.record_use(other, ptr);
                self.kernel(other, ptr, 0..half);
                self.kernel(own, ptr, half..size);
                self.free_on(own, ptr);
            }
            10 => {
                self.record_use(own, ptr);
                // SAFETY: the use by its stream is recorded.
                self.retry(|| unsafe { pool.free(ptr) });
            }
            11 => {
                self.order_after(other, own);
                // SAFETY: the halves are apart, and the copy is ordered after the block's work.
                self.retry(|| unsafe { other.copy(ptr, ptr.offset(half), half.min(64)) });
                // SAFETY: the copy is a recorded use, and follows all others.
                self.retry(|| unsafe { pool.free(ptr) });
            }
            12 => {
                self.order_after(other, own);
                // SAFETY: the fill is ordered after the block's work.
                self.retry(|| unsafe { other.fill(ptr, half, &[2]) });
                // SAFETY: the fill is a recorded use, and the event follows all others.
                self.retry(|| unsafe { pool.free_after(&own.record()?, ptr) });
            }
            _ => {
                self.retry(|| {
                    let (pool, freed) = (pool.clone(), self.freed.clone());
                    own.on_completion(move |outcome| {
                        // SAFETY: the block's work has finished.
                        let outcome = outcome.and_then(|()| unsafe { pool.free(ptr) });
                        drop(pool);
                        drop(freed.send(outcome));
                    })
                });
                self.callbacks += 1;
            }
        }
    }

    fn finish(mut self, outcomes: &mpsc::Receiver<Result<()>>) {
        for block in std::mem::take(&mut self.blocks) {
            self.free_on(&block.stream, block.ptr);
        }
        (self.owners, self.graphs) = Default::default();
        self.streams.clear();
        let pool = &self.pool;
        let (mut calls, mut left) = (0, pool.stats());
        while calls < self.callbacks || left.pending() > 0 {
            self.watch.rig.finish();
            calls += outcomes.try_iter().inspect(|it| assert_eq!(*it, Ok(()))).count();
            pool.trim(0).unwrap();
            left = pool.stats();
            std::thread::yield_now();
        }
        assert_eq!((left.used(), left.reserved()), (0, 0), "{left:?}");
    }

    fn new_stream(&mut self) -> Stream {
        let is_in_order = self.random.u32(0..4) > 0;
        let order = if is_in_order { StreamOrder::InOrder } else { StreamOrder::OutOfOrder };
        let device = self.random.usize(..self.pool.context().devices().len());
        self.retry(|| self.pool.context().create_stream(device, order))
    }

    fn any_stream(&mut self) -> Stream {
        self.streams[self.random.usize(..STREAMS)].clone()
    }

    /// Drops a stream with its work queued, and passes its live blocks on.
    fn replace_stream(&mut self) {
        let (new, at) = (self.new_stream(), self.random.usize(..STREAMS));
        let old = std::mem::replace(&mut self.streams[at], new.clone());
        let mut is_ordered = false;
        for at in 0..self.blocks.len() {
            if self.blocks[at].stream == old {
                if !std::mem::replace(&mut is_ordered, true) {
                    self.order_after(&new, &old);
                }
                self.blocks[at].stream = new.clone();
            }
        }
    }

    /// Work that the pool does not see.
    pub(super) fn kernel(&self, stream: &Stream, ptr: UsmPtr, range: Range<usize>) {
        let (driver, start) = (stream.driver().unwrap(), ptr.address() + range.start);
        // SAFETY: the range lies in a live block, whose uses the schedule orders.
        self.retry(|| Ok(unsafe { driver.fill(start, range.len(), &[1]) }?));
    }

    pub(super) fn order_after(&self, later: &Stream, earlier: &Stream) {
        self.retry(|| later.wait(&earlier.record()?));
    }

    fn record_use(&self, stream: &Stream, ptr: UsmPtr) {
        if self.schedule.flaw != Some(Flaw::ForgetsUses) {
            stream.record_use(ptr).unwrap();
        }
    }

    pub(super) fn free_on(&self, stream: &Stream, ptr: UsmPtr) {
        match self.schedule.flaw {
            // SAFETY: this flaw is tried only on `sim`, which refuses what would reach the driver.
            Some(Flaw::FreesAtOnce) => drop(unsafe { self.pool.free(ptr) }),
            // SAFETY: the caller has ordered or recorded every other use.
            _ => unsafe { self.pool.free_on(stream, ptr) }.unwrap(),
        }
    }

    /// A call that meets an injected failure has to work the next time.
    #[track_caller]
    pub(super) fn retry<T>(&self, call: impl Fn() -> Result<T>) -> T {
        let again = |_| {
            self.watch.rig.stop_failing();
            call()
        };
        call().or_else(again).unwrap()
    }
}
