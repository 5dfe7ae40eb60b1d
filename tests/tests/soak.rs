//! 64 threads that come and go work on one limited pool, with trims, streams and driver failures.
//!
//! `USMPOOL_SOAK_OPERATIONS` and `USMPOOL_SOAK_SEED` choose the run. `make soak` makes a long one.

// Every unsafe block here passes on a block that the worker holds, or a call of the allocator.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use fastrand::Rng;
use usmpool::providers::sim::{Fault, Sim, SimOptions};
use usmpool::providers::{AllocFlags, Backend, ErrorKind, MemoryKind};
use usmpool::{Config, Context, Error, Memory, Stream, StreamOrder, UsmPool, UsmPtr};

const THREADS: u64 = 64;
const EPOCHS: u64 = 10;
/// Threads end after about this many operations, and new ones take over their blocks.
const LIFETIME: u64 = 100_000;
const LIMIT: usize = 192 << 20;
const DEVICE: Memory = Memory::device(0);

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counted;

#[global_allocator]
static HEAP: Counted = Counted;

unsafe impl GlobalAlloc for Counted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        unsafe { System.dealloc(ptr, layout) }
    }
}

/// A bit for each 256 bytes that a worker holds, in a table for each GiB of addresses.
struct Shadow(Vec<OnceLock<Box<[AtomicU64]>>>);

impl Shadow {
    const WORDS: usize = 1 << 16;

    fn new() -> Self {
        Self((0..1 << 18).map(|_| OnceLock::new()).collect())
    }

    /// A granule's bits are those of its first mapping. The smallest blocks go by their own address,
    /// since asking sim's lock for each of them would make the threads take turns.
    fn flip(&self, sim: &Sim, (ptr, size): Block, is_taken: bool) {
        if size < 4096 {
            return self.flip_range(ptr.address(), size, is_taken);
        }
        for piece in sim.pieces(ptr.address(), size) {
            self.flip_range(piece.home, piece.len, is_taken);
        }
    }

    fn flip_range(&self, at: usize, size: usize, is_taken: bool) {
        let (mut bit, end) = (at / 256, (at + size).div_ceil(256));
        while bit < end {
            let count = (64 - bit % 64).min(end - bit);
            let mask = u64::MAX >> (64 - count) << (bit % 64);
            let table = self.0[bit / 64 / Self::WORDS].get_or_init(|| {
                HEAP_BYTES.fetch_sub(Self::WORDS * 8, Relaxed);
                (0..Self::WORDS).map(|_| AtomicU64::new(0)).collect()
            });
            let before = table[bit / 64 % Self::WORDS].fetch_xor(mask, Relaxed) & mask;
            assert_eq!(before, if is_taken { 0 } else { mask }, "{size} bytes at {at:#x} overlap");
            bit += count;
        }
    }
}

type Block = (UsmPtr, usize);

struct Soak {
    sim: Sim,
    pool: UsmPool,
    /// What streams copy to. The driver would keep what they wrote to a device on the heap.
    sink: UsmPtr,
    shadow: Shadow,
    /// Blocks on their way to another thread.
    mailbox: Mutex<Vec<Block>>,
    exhaustions: AtomicU64,
    failures: AtomicU64,
}

impl Soak {
    fn tolerate<T>(&self, outcome: Result<T, Error>) -> Option<T> {
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let is_injected = error.provider_error().is_some_and(|it| it.kind() == ErrorKind::Driver);
        assert!(error.is_out_of_memory() || is_injected, "{error}");
        if is_injected { &self.failures } else { &self.exhaustions }.fetch_add(1, Relaxed);
        None
    }

    fn alloc(&self, rng: &mut Rng, stream: Option<&Stream>) -> Option<Block> {
        let size = match rng.u32(..20_000) {
            0 => rng.usize(1..LIMIT * 5 / 4),
            1..20 => rng.usize(1..4 << 20),
            20..400 => rng.usize(1..64 << 10),
            _ => rng.usize(1..4096),
        };
        let align = if rng.u8(..) == 0 { 1 << rng.u8(..14) } else { 0 };
        let ptr = self.tolerate(match stream {
            Some(stream) => self.pool.alloc_on(stream, DEVICE, size, align),
            None => self.pool.alloc(DEVICE, size, align),
        })?;
        assert!(ptr.address().is_multiple_of(align.max(1)));
        self.shadow.flip(&self.sim, (ptr, size), true);
        Some((ptr, size))
    }

    fn free(&self, block: Block, stream: Option<&Stream>) {
        self.shadow.flip(&self.sim, block, false);
        match stream {
            Some(stream) => unsafe { self.pool.free_on(stream, block.0) },
            None => unsafe { self.pool.free(block.0) },
        }
        .unwrap();
    }

    /// One thread's life. Each step is an allocation and a free.
    fn work(&self, mut rng: Rng, steps: u64, blocks: &mut [Option<Block>]) {
        let stream = self.tolerate(self.pool.context().create_stream(0, StreamOrder::InOrder));
        for _ in 0..steps {
            let slot = &mut blocks[rng.usize(..blocks.len())];
            match (rng.u32(..20_000), &stream) {
                (0, _) => drop(self.tolerate(self.pool.trim(rng.usize(..LIMIT / 4)))),
                (1, _) => assert!(self.pool.stats().of(DEVICE).peak_reserved <= LIMIT),
                (2..4, _) => {
                    let kind = if rng.bool() { ErrorKind::OutOfMemory } else { ErrorKind::Driver };
                    self.sim.inject(Fault::nth(rng.u64(..8), kind));
                }
                (4..200, _) => {
                    let mut mailbox = self.mailbox.lock().unwrap();
                    mailbox.extend(slot.take());
                    let count = mailbox.len();
                    *slot = (count > 100).then(|| mailbox.swap_remove(rng.usize(..count)));
                }
                (roll @ 200..1200, Some(stream)) => {
                    let Some(block) = self.alloc(&mut rng, Some(stream)) else { continue };
                    // The driver reports work on memory that has been unmapped.
                    if roll < 220 {
                        self.tolerate(unsafe { stream.copy(self.sink, block.0, 1) });
                    }
                    self.free(block, Some(stream));
                    continue;
                }
                _ => {}
            }
            slot.take().inspect(|&block| self.free(block, None));
            *slot = self.alloc(&mut rng, None);
        }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn soak(config: &str, operations: u64, rng: &mut Rng) {
    let sim = Sim::with_options(SimOptions::default().seed(rng.u64(..))).unwrap();
    let limited: Config = format!("{config};limit={LIMIT}").parse().unwrap();
    let context = Context::with_devices(Arc::new(sim.clone()), &[0], limited).unwrap();
    let soak = Soak {
        sim,
        pool: context.default_pool().clone(),
        sink: context.default_pool().alloc(Memory::host(), 1, 0).unwrap(),
        shadow: Shadow::new(),
        mailbox: Mutex::default(),
        exhaustions: 0.into(),
        failures: 0.into(),
    };
    let steps = operations.div_ceil(2 * EPOCHS * THREADS);
    let lives = (2 * steps).div_ceil(LIFETIME);
    let mut holdings = vec![[None; 200]; THREADS as usize];
    let before = HEAP_BYTES.load(Relaxed);
    let mut epoch = || {
        thread::scope(|scope| {
            for blocks in &mut holdings {
                let (soak, mut rng) = (&soak, rng.fork());
                scope.spawn(move || {
                    for _ in 0..lives {
                        let life = || soak.work(rng.fork(), steps.div_ceil(lives), blocks);
                        thread::scope(|scope| scope.spawn(life).join().unwrap());
                    }
                });
            }
        });
        soak.sim.clear_faults();
        soak.sim.finish_all();
        soak.pool.trim(0).unwrap();
        let held = holdings.iter().flatten().flatten().count() + soak.mailbox.lock().unwrap().len();
        let (stats, outstanding) = (soak.pool.stats().of(DEVICE), soak.sim.outstanding().bytes);
        let reserved = soak.pool.stats().reserved();
        assert_eq!((stats.live_blocks, stats.pending, reserved), (held, 0, outstanding));
        HEAP_BYTES.load(Relaxed).saturating_sub(before) >> 10
    };
    let heap: Vec<_> = (0..EPOCHS).map(|_| epoch()).collect();

    let mailbox = std::mem::take(&mut *soak.mailbox.lock().unwrap());
    holdings.into_iter().flatten().flatten().chain(mailbox).for_each(|it| soak.free(it, None));
    unsafe { soak.pool.free(soak.sink) }.unwrap();
    soak.pool.trim(0).unwrap();
    let (exhaustions, failures) = (soak.exhaustions.into_inner(), soak.failures.into_inner());
    println!("{config:?}: {operations} operations, {exhaustions} exhausted, {failures} failed");
    println!("    KiB of heap after each tenth: {heap:?}");
    let (stats, left) = (soak.pool.stats(), soak.sim.outstanding());
    assert_eq!((stats.used(), stats.reserved(), left.bytes, left.reservations), (0, 0, 0, 0));
    assert_eq!(soak.sim.violations(), [""; 0]);
    assert!(exhaustions > 0 && failures > 0);
    let (early, late) = heap.split_at(heap.len() / 2);
    let most = |part: &[usize]| part.iter().copied().max().unwrap();
    assert!(most(late) <= most(early) * 5 / 4 + 256, "the metadata grows: {heap:?}");
}

#[test]
fn no_overlap_no_lost_byte_and_flat_metadata() {
    let configs = ["1", "vmm=off", "1;unlimited;unlimited,4,64K;large_blocks=off"];
    let operations = setting("USMPOOL_SOAK_OPERATIONS", 15_000_000).div_ceil(configs.len() as u64);
    let mut rng = Rng::with_seed(setting("USMPOOL_SOAK_SEED", 0));
    // The heap is measured, so nothing may run beside the soak.
    assert_shadow_sees_aliases();
    configs.iter().for_each(|config| soak(config, operations, &mut rng));
}

fn assert_shadow_sees_aliases() {
    const GRANULE: usize = 2 << 20;
    let (sim, shadow) = (Sim::new(), Shadow::new());
    let device = sim.provider(MemoryKind::Device, 0, AllocFlags::NONE).unwrap();
    let memory = device.virtual_memory().unwrap();
    let (at, mut granule) = (memory.reserve(2 * GRANULE).unwrap(), memory.create(GRANULE).unwrap());
    unsafe { memory.map(&mut granule, at) }.unwrap();
    unsafe { memory.aliasing().unwrap().map_alias(&granule, at + GRANULE) }.unwrap();
    let take = |at, size| shadow.flip(&sim, (UsmPtr::from_address(at), size), true);
    take(at + 512, 1);
    assert!(catch_unwind(AssertUnwindSafe(|| take(at + GRANULE, GRANULE))).is_err());
}
