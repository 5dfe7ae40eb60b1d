//! An action that is set up once, and the tasks that run it.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use usmpool::providers::Backend;
use usmpool::{
    Config, Context, DeviceBuffer, HostBuffer, Memory, Stream, StreamBuffer, StreamOrder, UsmPool,
    UsmPtr,
};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const TASKS: u32 = 10_000;
/// The most tasks in flight. It bounds the memory that they need.
const WINDOW: u32 = 64;
/// The items in each array.
const LEN: usize = 256;

/// `z[i] = x[i] * y[i]` over arrays of `u32`, on device 0 of a back end.
pub(crate) trait Kernel {
    fn backend(&self) -> Arc<dyn Backend>;

    /// Queues the kernel on `[x, y, z]`.
    ///
    /// # Safety
    ///
    /// The stream and the arrays are the back end's. Each array has `len` items until the kernel
    /// has finished, and no unordered work writes one or reads `z`.
    unsafe fn launch(&mut self, stream: &Stream, arrays: [UsmPtr; 3], len: u32) -> Result<()>;
}

/// What happened after the warm-up.
pub(crate) struct Report {
    /// How many tasks came back with the right results.
    pub(crate) tasks: u32,
    pub(crate) elapsed: Duration,
    pub(crate) driver_allocations: u64,
}

pub(crate) fn run(kernel: &mut dyn Kernel, config: Config) -> Result<Report> {
    let context = Context::with_devices(kernel.backend(), &[0], config)?;
    let mut action = Action::new(kernel, context.default_pool())?;
    action.warm_up()?;
    let (before, start) = (action.driver_allocations(), Instant::now());
    let tasks = action.run(0..TASKS)?;
    let elapsed = start.elapsed();
    Ok(Report { tasks, elapsed, driver_allocations: action.driver_allocations() - before })
}

fn weight(at: usize) -> u32 {
    2 * at as u32 + 1
}

fn argument(task: u32, at: usize) -> u32 {
    task * LEN as u32 + at as u32
}

fn check(task: u32, results: &[u32]) -> Result<()> {
    match (0..LEN).find(|&at| results[at] != weight(at).wrapping_mul(argument(task, at))) {
        Some(at) => Err(format!("result {at} of task {task} is wrong").into()),
        None => Ok(()),
    }
}

/// A kernel with its constant data on the device.
struct Action<'a> {
    kernel: &'a mut dyn Kernel,
    pool: &'a UsmPool,
    weights: DeviceBuffer<u32>,
    streams: [Stream; 2],
}

impl<'a> Action<'a> {
    fn new(kernel: &'a mut dyn Kernel, pool: &'a UsmPool) -> Result<Self> {
        let weights = DeviceBuffer::from_slice(pool, 0, &std::array::from_fn::<_, LEN, _>(weight))?;
        let stream = || pool.context().create_stream(0, StreamOrder::InOrder);
        Ok(Self { kernel, pool, streams: [stream()?, stream()?], weights })
    }

    /// Grows the pool to a full window, which a fast device may never let tasks reach.
    fn warm_up(&mut self) -> Result<()> {
        let pair = |_| {
            let device = DeviceBuffer::<u32>::zeroed(self.pool, 0, LEN)?;
            Ok((device, HostBuffer::<u32>::zeroed(self.pool, LEN)?))
        };
        drop((0..2 * WINDOW).map(pair).collect::<Result<Vec<_>>>()?);
        self.run(0..WINDOW).map(drop)
    }

    /// Runs tasks, and counts those that have finished. It waits only when the window is full.
    fn run(&mut self, tasks: Range<u32>) -> Result<u32> {
        let (done, outcomes) = mpsc::channel();
        let mut finished = 0;
        for (queued, task) in (0..).zip(tasks) {
            if queued - finished == WINDOW {
                outcomes.recv()??;
                finished += 1;
            }
            self.submit(task, done.clone())?;
        }
        drop(done);
        outcomes.iter().try_fold(finished, |count, outcome| outcome.map(|()| count + 1))
    }

    /// Queues a whole task, without blocking.
    fn submit(&mut self, task: u32, done: mpsc::Sender<Result<()>>) -> Result<()> {
        let (pool, stream) = (self.pool, &self.streams[task as usize % self.streams.len()]);
        let items: [u32; LEN] = std::array::from_fn(|at| argument(task, at));
        let arguments = StreamBuffer::from_slice(pool, stream, &items)?;
        let results = StreamBuffer::<u32>::zeroed(pool, stream, LEN)?;
        let arrays = [self.weights.ptr(), arguments.ptr(), results.ptr()];
        // SAFETY: each array has `LEN` items, and its memory waits for this stream when it is freed.
        unsafe { self.kernel.launch(stream, arrays, LEN as u32) }?;
        let download = results.download(HostBuffer::zeroed(pool, LEN)?)?;
        Ok(download.then(move |host| {
            // This is the driver's thread, where it may not be called. These drops do not call it.
            drop((arguments, results));
            let outcome = host.map_err(Into::into).and_then(|host| check(task, &host));
            drop(done.send(outcome));
        })?)
    }

    fn driver_allocations(&self) -> u64 {
        let stats = self.pool.stats();
        [Memory::device(0), Memory::host()].map(|it| stats.of(it).calls.allocations()).iter().sum()
    }
}
