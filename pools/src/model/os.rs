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

pub(crate) mod thread_word {
    use std::cell::Cell;

    loom::thread_local! {
        static WORD: Cell<usize> = Cell::new(usize::MAX);
    }

    pub(crate) fn get() -> usize {
        WORD.with(Cell::get)
    }

    pub(crate) fn set(value: usize) {
        WORD.with(|word| word.set(value));
    }
}
