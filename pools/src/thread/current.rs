//! The thread-local pointer to a [`Thread`](super::Thread), which is quick to read from a shared library.
//!
//! There, Rust reaches a thread-local on x86-64 by calling `__tls_get_addr`, which spills every
//! live register. A TLS descriptor keeps them, and unlike the initial-exec model it cannot make
//! `dlopen` fail. It is not even called where the loader has found static room. Executables, and
//! other CPUs, get code as good from the compiler.

pub(super) use word::{get, set};

#[cfg(all(feature = "shared-library", target_arch = "x86_64"))]
mod word {
    use std::arch::{asm, global_asm};
    use std::sync::atomic::AtomicIsize;
    use std::sync::atomic::Ordering::Relaxed;

    use crate::thread::{Thread, UNREGISTERED};

    macro_rules! symbol {
        () => {
            versioned!("usmpool_thread_word")
        };
    }

    global_asm!(
        ".pushsection .tdata.usmpool_thread_word, \"awT\", @progbits",
        ".p2align 3",
        concat!(".globl ", symbol!()),
        concat!(".hidden ", symbol!()),
        concat!(".type ", symbol!(), ", @object"),
        concat!(".size ", symbol!(), ", 8"),
        concat!(symbol!(), ": .quad {unregistered}"),
        ".popsection",
        ".hidden {offset}",
        unregistered = sym UNREGISTERED,
        offset = sym OFFSET,
    );

    /// The word's distance from the thread pointer, if all threads have the same. Until that is
    /// known, and where the loader has put the word in dynamic storage, it is 0.
    static OFFSET: AtomicIsize = AtomicIsize::new(0);

    /// Runs instructions that may call the word's descriptor.
    macro_rules! with_descriptor {
        ([$($instruction:expr),* $(,)?], $($operands:tt)*) => {
            asm!(
                $($instruction,)*
                $($operands)*,
                // Before 2.40, glibc could lose these on a thread's first call.
                out("zmm0") _, out("zmm1") _, out("zmm2") _, out("zmm3") _,
                out("zmm4") _, out("zmm5") _, out("zmm6") _, out("zmm7") _,
                out("zmm8") _, out("zmm9") _, out("zmm10") _, out("zmm11") _,
                out("zmm12") _, out("zmm13") _, out("zmm14") _, out("zmm15") _,
                out("zmm16") _, out("zmm17") _, out("zmm18") _, out("zmm19") _,
                out("zmm20") _, out("zmm21") _, out("zmm22") _, out("zmm23") _,
                out("zmm24") _, out("zmm25") _, out("zmm26") _, out("zmm27") _,
                out("zmm28") _, out("zmm29") _, out("zmm30") _, out("zmm31") _,
                out("k0") _, out("k1") _, out("k2") _, out("k3") _,
                out("k4") _, out("k5") _, out("k6") _, out("k7") _,
            )
        };
    }

    #[inline(always)]
    pub(crate) fn get() -> &'static Thread {
        let value: *const Thread;
        // SAFETY: this reads the word at its known offset, or after the ABI's sequence for finding
        // it. That changes only the flags and the registers named, and the call is made on an
        // aligned stack below the red zone. The word always holds a `&'static Thread`.
        unsafe {
            with_descriptor!(
                [
                    "movq {offset}(%rip), {value}",
                    "testq {value}, {value}",
                    "jz 3f",
                    "2: movq %fs:({value}), {value}",
                    ".subsection 1",
                    "3: xchgq {value}, %rax",
                    "leaq -128(%rsp), %rsp",
                    "pushq %rbp",
                    "movq %rsp, %rbp",
                    "andq $-16, %rsp",
                    concat!("leaq ", symbol!(), "@tlsdesc(%rip), %rax"),
                    concat!("call *", symbol!(), "@tlscall(%rax)"),
                    "leave",
                    "leaq 128(%rsp), %rsp",
                    "xchgq {value}, %rax",
                    "jmp 2b",
                    ".previous",
                ],
                offset = sym OFFSET,
                value = out(reg) value,
                options(att_syntax, nostack)
            );
            value.as_ref().unwrap_unchecked()
        }
    }

    pub(crate) fn set(value: &'static Thread) {
        let (descriptor, offset): (*const isize, isize);
        // SAFETY: as in `get`, and the word is this thread's own.
        unsafe {
            with_descriptor!(
                [
                    concat!("leaq ", symbol!(), "@tlsdesc(%rip), %rax"),
                    "movq %rax, {descriptor}",
                    concat!("call *", symbol!(), "@tlscall(%rax)"),
                    "movq {value}, %fs:(%rax)",
                ],
                descriptor = out(reg) descriptor,
                value = in(reg) value,
                out("rax") offset,
                options(att_syntax)
            );
        }
        // In an executable, the linker has replaced the descriptor by the offset. Otherwise its
        // second word is the offset exactly if the storage is static, and else a pointer.
        // SAFETY: a descriptor has two words.
        let is_static =
            descriptor as isize == offset || unsafe { descriptor.add(1).read() } == offset;
        if is_static && offset < 0 {
            OFFSET.store(offset, Relaxed);
        }
    }
}

#[cfg(not(all(feature = "shared-library", target_arch = "x86_64")))]
mod word {
    use std::cell::Cell;

    use crate::thread::{Thread, UNREGISTERED};

    thread_local! {
        static WORD: Cell<&'static Thread> = const { Cell::new(&UNREGISTERED) };
    }

    #[inline(always)]
    pub(crate) fn get() -> &'static Thread {
        WORD.get()
    }

    pub(crate) fn set(value: &'static Thread) {
        WORD.set(value);
    }
}
