//! Allocates and frees through the Rust API on `sim`, for `instructions.py` to count.
//!
//! `rust_pairs plain|owner|stream SIZE PAIRS`

use std::error::Error;
use std::hint::black_box;

use usmpool::{Context, Memory, Stream, StreamOrder, UsmBlock, UsmPool, UsmPtr};

/// One way to allocate and free. It is inlined, as in a program, and the loop is counted with it.
trait Api {
    type Block;

    fn alloc(&self, size: usize) -> Self::Block;

    /// # Safety
    ///
    /// `block` is a live one from [`alloc`](Self::alloc).
    unsafe fn free(&self, block: Self::Block);
}

struct Plain(UsmPool);

impl Api for Plain {
    type Block = UsmPtr;

    #[inline(always)]
    fn alloc(&self, size: usize) -> UsmPtr {
        self.0.alloc_device(0, size, 0).expect("usmpool allocates")
    }

    #[inline(always)]
    unsafe fn free(&self, block: UsmPtr) {
        // SAFETY: the block is live, and no work uses it.
        unsafe { self.0.free(block) }.expect("usmpool frees");
    }
}

struct Owner(UsmPool);

impl Api for Owner {
    type Block = UsmBlock;

    #[inline(always)]
    fn alloc(&self, size: usize) -> UsmBlock {
        UsmBlock::new(&self.0, Memory::device(0), size, 0).expect("usmpool allocates")
    }

    #[inline(always)]
    unsafe fn free(&self, block: UsmBlock) {
        drop(block);
    }
}

struct OnStream(UsmPool, Stream);

impl Api for OnStream {
    type Block = UsmPtr;

    #[inline(always)]
    fn alloc(&self, size: usize) -> UsmPtr {
        self.0.alloc_on(&self.1, Memory::device(0), size, 0).expect("usmpool allocates")
    }

    #[inline(always)]
    unsafe fn free(&self, block: UsmPtr) {
        // SAFETY: the block is live, and no work uses it.
        unsafe { self.0.free_on(&self.1, block) }.expect("usmpool frees");
    }
}

#[inline(never)]
fn counted_pairs(api: &impl Api, size: usize, pairs: usize) {
    pairs_loop(api, size, pairs);
    // Not a tail call, so that the profile shows it.
    black_box(());
}

#[inline(never)]
fn pairs_loop(api: &impl Api, size: usize, pairs: usize) {
    for _ in 0..pairs {
        let block = api.alloc(black_box(size));
        // SAFETY: the block is new.
        unsafe { api.free(black_box(block)) };
    }
}

/// The first round warms the pool up.
fn run(api: &impl Api, size: usize, pairs: usize) {
    (0..2).for_each(|_| counted_pairs(api, size, pairs));
}

fn main() -> Result<(), Box<dyn Error>> {
    const USAGE: &str = "usage: rust_pairs plain|owner|stream SIZE PAIRS";
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [api, size, pairs] = &arguments[..] else { return Err(USAGE.into()) };
    let (size, pairs) = (size.parse()?, pairs.parse()?);
    let context = Context::open("sim")?;
    let pool = context.default_pool().clone();
    match api.as_str() {
        "plain" => run(&Plain(pool), size, pairs),
        "owner" => run(&Owner(pool), size, pairs),
        "stream" => {
            run(&OnStream(pool, context.create_stream(0, StreamOrder::InOrder)?), size, pairs);
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}
