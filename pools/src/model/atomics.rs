//! Atomics that loom sees, with the layout and the `const` constructors of the real ones.
//!
//! Each holds only its first value. On first use in an execution, it is paired with one of loom's,
//! which keeps the difference from that value. Statics thus start afresh in every execution.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::Location;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed};

pub(crate) use loom::thread::{yield_now, yield_now as spin_loop};

use super::Site;

/// loom counts an atomic's creation as a write, so all are made before the threads start.
const WORDS: usize = 192;

type Word = Rc<loom::sync::atomic::AtomicU64>;

#[derive(Default)]
struct Execution {
    unused: Vec<Word>,
    by_address: HashMap<usize, Word>,
    weakened: Option<Site>,
}

thread_local! {
    // All of loom's threads run on the test's own.
    static EXECUTION: RefCell<Execution> = RefCell::default();
}

pub(super) fn begin_execution(weakened: Option<Site>) {
    let unused = (0..WORDS).map(|_| Word::default()).collect();
    EXECUTION.set(Execution { unused, by_address: HashMap::new(), weakened });
}

fn word_of<T>(atomic: &T) -> Word {
    EXECUTION.with_borrow_mut(|Execution { unused, by_address, .. }| {
        let address = std::ptr::from_ref(atomic).addr();
        by_address.entry(address).or_insert_with(|| unused.pop().expect("too few words")).clone()
    })
}

#[track_caller]
fn unless_weakened(order: Ordering) -> Ordering {
    let caller = Location::caller();
    let is_weakened = EXECUTION.with_borrow(|it| it.weakened.is_some_and(|site| site.is(caller)));
    if is_weakened { Relaxed } else { order }
}

#[track_caller]
pub(crate) fn fence(order: Ordering) {
    if unless_weakened(order) != Relaxed {
        loom::sync::atomic::fence(order);
    }
}

/// Together with a barrier on all threads, it acts as a fence.
#[track_caller]
pub(crate) fn compiler_fence(order: Ordering) {
    fence(order);
}

/// A value of at most 64 bits.
pub(crate) trait Bits: Copy {
    fn to_bits(self) -> u64;
    fn from_bits(bits: u64) -> Self;
}

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Atomic<T>(T);

// SAFETY: the value is only copied.
unsafe impl<T> Send for Atomic<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Atomic<T> {}

impl<T: Bits> Atomic<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(value)
    }

    fn encode(&self, value: T) -> u64 {
        value.to_bits() ^ self.0.to_bits()
    }

    fn decode(&self, bits: u64) -> T {
        T::from_bits(bits ^ self.0.to_bits())
    }

    #[track_caller]
    pub(crate) fn load(&self, order: Ordering) -> T {
        self.decode(word_of(self).load(unless_weakened(order)))
    }

    #[track_caller]
    pub(crate) fn store(&self, value: T, order: Ordering) {
        // Guards unlock while a failed model unwinds, and loom would then panic again.
        if !std::thread::panicking() {
            word_of(self).store(self.encode(value), unless_weakened(order));
        }
    }

    #[track_caller]
    pub(crate) fn compare_exchange(
        &self,
        from: T,
        to: T,
        success: Ordering,
        failure: Ordering,
    ) -> Result<T, T> {
        let (from, to, success) = (self.encode(from), self.encode(to), unless_weakened(success));
        let outcome = word_of(self).compare_exchange(from, to, success, failure);
        outcome.map(|bits| self.decode(bits)).map_err(|bits| self.decode(bits))
    }
}

macro_rules! atomics {
    ($($name:ident: $type:ty,)*) => {$(
        pub(crate) type $name = Atomic<$type>;

        impl Bits for $type {
            fn to_bits(self) -> u64 {
                self as u64
            }

            fn from_bits(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}

atomics! { AtomicU8: u8, AtomicU16: u16, AtomicU32: u32, AtomicU64: u64, AtomicUsize: usize, }

pub(crate) type AtomicBool = Atomic<bool>;

impl Bits for bool {
    fn to_bits(self) -> u64 {
        self.into()
    }

    fn from_bits(bits: u64) -> Self {
        bits != 0
    }
}

pub(crate) type AtomicPtr<T> = Atomic<*mut T>;

impl<T> Bits for *mut T {
    fn to_bits(self) -> u64 {
        self.expose_provenance() as u64
    }

    fn from_bits(bits: u64) -> Self {
        std::ptr::with_exposed_provenance_mut(bits as usize)
    }
}
