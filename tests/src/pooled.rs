//! What pools have to do on every back end.

use std::sync::Arc;

use usmpool::providers::{Backend, ErrorKind};
use usmpool::{
    Advice, AllocFlags, Config, Context, Defaults, Memory, MemoryKind, Placement, UsmBlock,
    UsmPool, UsmPtr,
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Both sets of defaults, and the tuned set without virtual memory, with it and pooled shared memory,
/// and with no pooling.
pub fn configs() -> [Config; 5] {
    let [segments, shared, unpooled] = ["vmm=off", "1;shared:unlimited;vmm=on", "0"]
        .map(|text| text.parse().expect("a valid config"));
    [Config::new(Defaults::Tuned), Config::new(Defaults::Ur), segments, shared, unpooled]
}

/// A context with all of a back end's devices.
pub fn context_with(backend: &Arc<dyn Backend>, config: Config) -> Context {
    let devices = Vec::from_iter(0..backend.devices().len());
    Context::with_devices(backend.clone(), &devices, config).expect("the context is created")
}

/// Bytes that repeat at no power of two, and differ with `seed`.
pub fn sample(len: usize, seed: u8) -> Vec<u8> {
    let mut bytes = Vec::from_iter((0..251).map(|at| at ^ seed)).repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

/// Runs the suite with each of the [`configs`], on the back end's last device. It has to support
/// `kinds` and no others. `inspect` sees some live blocks, to ask the driver about.
pub fn assert_pools_work(
    backend: &Arc<dyn Backend>,
    kinds: &[MemoryKind],
    inspect: impl Fn(&UsmBlock),
) {
    let on_last_device = |kind| Memory::of_kind(kind, backend.devices().len() - 1);
    let memories = Vec::from_iter(kinds.iter().copied().map(on_last_device));
    for config in configs() {
        println!("{} with {config}", backend.name());
        let pool = context_with(backend, config).default_pool().clone();
        for kind in MemoryKind::ALL.into_iter().filter(|kind| !kinds.contains(kind)) {
            let error = pool.alloc(on_last_device(kind), 1, 0).unwrap_err();
            assert_eq!(error.provider_error().map(|it| it.kind()), Some(ErrorKind::Unsupported));
        }
        for &memory in &memories {
            blocks_are_of_their_kind(&pool, memory, &inspect);
            alignments_are_honoured(&pool, memory);
            operations_touch_only_their_range(&pool, memory);
            reused_blocks_are_zeroed_and_reallocated(&pool, memory);
        }
        copies_go_between_any_two(&pool, &[&memories[..], &[Memory::device(0)]].concat());
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().reserved(), 0);
        assert_eq!(pool.release(), Some(vec![]));
    }
}

/// A block, and what it has to hold. No other code uses it, which makes the unsafe calls sound.
struct Tracked {
    block: UsmBlock,
    context: Context,
    expected: Vec<u8>,
}

impl Tracked {
    fn new(pool: &UsmPool, memory: Memory, size: usize, align: usize, seed: u8) -> Self {
        let block = UsmBlock::new(pool, memory, size, align).unwrap();
        let mut tracked = Self { block, context: pool.context(), expected: vec![0; size] };
        tracked.write(0, &sample(size, seed));
        tracked
    }

    fn at(&self, offset: usize) -> UsmPtr {
        self.block.untracked_ptr().offset(offset)
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: see the type.
        unsafe { self.context.write(self.at(offset), bytes) }.unwrap();
        self.expected[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn fill(&mut self, offset: usize, pattern: &[u8], times: usize) {
        let len = pattern.len() * times;
        // SAFETY: see the type.
        unsafe { self.context.fill(self.at(offset), len, pattern) }.unwrap();
        self.expected[offset..][..len].copy_from_slice(&pattern.repeat(times));
    }

    fn copy_from(&mut self, offset: usize, source: &Self, start: usize, len: usize) {
        // SAFETY: see the type.
        unsafe { self.context.copy_from(self.at(offset), &source.context, source.at(start), len) }
            .unwrap();
        self.expected[offset..][..len].copy_from_slice(&source.expected[start..][..len]);
    }

    #[track_caller]
    fn verify_from(&self, offset: usize) {
        let found = read(&self.context, self.at(offset), self.block.size() - offset);
        assert!(found == self.expected[offset..], "{:?} has other contents", self.block);
    }
}

fn read(context: &Context, ptr: UsmPtr, len: usize) -> Vec<u8> {
    let mut bytes = vec![0xee; len];
    // SAFETY: the suite reads only what it has written, on one thread.
    unsafe { context.read(&mut bytes, ptr) }.unwrap();
    bytes
}

fn blocks_are_of_their_kind(pool: &UsmPool, memory: Memory, inspect: impl Fn(&UsmBlock)) {
    let flags = AllocFlags::NONE.write_combined().read_only().initial_placement(Placement::Device);
    for memory in [memory, memory.with_flags(flags)] {
        for size in [1, 20 * KIB, 4 * MIB + 1] {
            let block = UsmBlock::new(pool, memory, size, 0).unwrap();
            let last = block.untracked_ptr().offset(size - 1);
            let info = pool.context().pointer_info(last).unwrap();
            assert_eq!((info.memory, info.base), (memory, block.untracked_ptr()));
            inspect(&block);
            if memory.kind() != MemoryKind::Device {
                // SAFETY: the byte is the block's, and the CPU can reach this kind.
                unsafe { last.as_ptr::<u8>().write(42) };
                assert_eq!(read(&pool.context(), last, 1), [42]);
            }
        }
    }
}

fn alignments_are_honoured(pool: &UsmPool, memory: Memory) {
    let mut blocks = vec![];
    for align in [1, 64, 512, 4 * KIB, 64 * KIB, 2 * MIB, 8 * MIB] {
        for size in [100, 100, 70 * KIB] {
            let tracked = Tracked::new(pool, memory, size, align, blocks.len() as u8);
            assert!(tracked.at(0).address().is_multiple_of(align), "{memory:?} at {align}");
            blocks.push(tracked);
        }
    }
    blocks.iter().for_each(|tracked| tracked.verify_from(0));
}

fn operations_touch_only_their_range(pool: &UsmPool, memory: Memory) {
    // The longer blocks lie across granules.
    for size in [1024, MIB + 512 * KIB] {
        let mut blocks = [1, 2, 3].map(|seed| Tracked::new(pool, memory, size, 0, seed));
        let [low, middle, _] = &mut blocks;
        middle.fill(1, &[0xab], size - 2);
        middle.verify_from(0);
        middle.fill(7, b"abc", (size - 10) / 3);
        for (offset, width) in [(101, 2), (200, 4), (301, 4), (400, 16), (512, 128)] {
            middle.fill(offset, &sample(width, 9), 3);
        }
        middle.verify_from(0);
        middle.write(size - 5, b"tail.");
        middle.copy_from(33, low, 2, size / 2);
        if memory.kind() == MemoryKind::Shared {
            give_hints(&middle.context, middle.at(3), size - 6);
        }
        middle.verify_from(13);
        blocks.iter().for_each(|tracked| tracked.verify_from(0));
    }
}

fn give_hints(context: &Context, ptr: UsmPtr, len: usize) {
    // SAFETY: the caller holds the block.
    let outcomes = unsafe {
        context.prefetch(ptr, len, Placement::Device).unwrap();
        [
            context.advise(ptr, len, Advice::ReadMostly),
            context.advise(ptr, len, Advice::ClearReadMostly),
            context.prefetch(ptr, len, Placement::Host),
        ]
    };
    // Not every driver has a counterpart of these.
    for error in outcomes.into_iter().filter_map(Result::err) {
        assert_eq!(error.provider_error().map(|it| it.kind()), Some(ErrorKind::Unsupported));
    }
}

fn reused_blocks_are_zeroed_and_reallocated(pool: &UsmPool, memory: Memory) {
    drop(Tracked::new(pool, memory, 1000, 0, 1));
    let context = pool.context();
    let mut ptr = pool.alloc_zeroed(memory, 1000, 0).unwrap();
    assert_eq!(read(&context, ptr, 1000), [0; 1000]);
    // SAFETY: the block is this function's.
    unsafe {
        context.write(ptr, &sample(1000, 2)).unwrap();
        for size in [5 * MIB, 2000, 300] {
            ptr = pool.realloc(ptr, size, 0).unwrap();
            assert_eq!(read(&context, ptr, size.min(1000)), sample(size.min(1000), 2));
        }
        context.free(ptr).unwrap();
    }
}

fn copies_go_between_any_two(pool: &UsmPool, memories: &[Memory]) {
    for &to in memories {
        let mut target = Tracked::new(pool, to, 1000, 0, 0);
        for (seed, &from) in (1..).zip(memories) {
            target.copy_from(5, &Tracked::new(pool, from, 2000, 0, seed), 1001, 990);
            target.verify_from(0);
        }
    }
}

/// Passes bytes from the device memory of each pool to that of the next, and around to the first.
/// There are more of them than a copy stages at once.
pub fn assert_copies_go_around(pools: &[UsmPool]) {
    let size = 4 * MIB + 1000;
    let track = |(seed, pool)| Tracked::new(pool, Memory::device(0), size, 0, seed);
    let mut source = track((0, &pools[0]));
    for mut target in (1..).zip(pools[1..].iter().chain(&pools[..1])).map(track) {
        target.copy_from(3, &source, 10, size - 20);
        target.verify_from(0);
        source = target;
    }
}

/// Frees every other block, and takes one that fits none of the holes. The back end has to have
/// virtual memory, so that the pool maps the holes' granules anew and does not grow.
pub fn assert_granules_move(backend: &Arc<dyn Backend>) {
    let config = "vmm=on".parse().expect("a valid config");
    let (context, memory) = (context_with(backend, config), Memory::device(0));
    let pool = context.default_pool();
    // A hole of 5 MiB shares a granule with a neighbour, and has two of its own.
    let mut blocks =
        Vec::from_iter((0..5).map(|seed| Tracked::new(pool, memory, 5 * MIB, 0, seed)));
    drop([3, 1].map(|index| blocks.remove(index)));
    let before = pool.stats().of(memory);

    blocks.push(Tracked::new(pool, memory, 8 * MIB, 0, 9));
    let after = pool.stats().of(memory);
    assert_eq!((after.calls.create, after.reserved), (before.calls.create, before.reserved));
    assert!(after.calls.map > before.calls.map && after.calls.alloc == 0, "{after:?}");
    blocks.iter().for_each(|tracked| tracked.verify_from(0));

    blocks.push(Tracked::new(pool, memory, 5 * MIB, 0, 10));
    blocks.swap_remove(1);
    pool.trim(0).unwrap();
    blocks.iter().for_each(|tracked| tracked.verify_from(0));
}
