//! Stands in for the parts of the operating system that the protocols use.

pub(crate) mod barrier {
    pub(crate) fn is_available() -> bool {
        true
    }

    #[track_caller]
    pub(crate) fn on_all_threads() -> bool {
        crate::sync::fence(std::sync::atomic::Ordering::SeqCst);
        true
    }
}

pub(crate) mod current {
    use std::cell::Cell;

    use crate::thread::{Thread, UNREGISTERED};

    loom::thread_local! {
        static WORD: Cell<&'static Thread> = Cell::new(&UNREGISTERED);
    }

    pub(crate) fn get() -> &'static Thread {
        WORD.with(Cell::get)
    }

    pub(crate) fn set(value: &'static Thread) {
        WORD.with(|word| word.set(value));
    }
}
