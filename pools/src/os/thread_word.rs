//! A thread-local word that is quick to read from a shared library.
//!
//! There, Rust reaches a thread-local on x86-64 by calling `__tls_get_addr`, which spills every
//! live register. A TLS descriptor keeps them, and unlike the initial-exec model it cannot make
//! `dlopen` fail. Executables, and other CPUs, get code as good from the compiler.

pub(crate) use word::{get, set};

#[cfg(all(feature = "shared-library", target_arch = "x86_64"))]
mod word {
    use std::arch::{asm, global_asm};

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
        concat!(symbol!(), ": .quad -1"),
        ".popsection",
    );

    /// Runs an instruction on the word, which is at `%fs:(%rax)`.
    macro_rules! with_word {
        ($instruction:literal, $($operands:tt)*) => {
            asm!(
                concat!("leaq ", symbol!(), "@tlsdesc(%rip), %rax"),
                concat!("call *", symbol!(), "@tlscall(%rax)"),
                $instruction,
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
                options(att_syntax),
            )
        };
    }

    #[inline(always)]
    pub(crate) fn get() -> usize {
        let value;
        // SAFETY: this is the ABI's sequence for the symbol above. It changes only the flags and
        // the registers named.
        unsafe { with_word!("movq %fs:(%rax), %rax", out("rax") value) };
        value
    }

    pub(crate) fn set(value: usize) {
        // SAFETY: as in `get`, and the word is this thread's own.
        unsafe { with_word!("movq {}, %fs:(%rax)", in(reg) value, out("rax") _) };
    }
}

#[cfg(not(all(feature = "shared-library", target_arch = "x86_64")))]
mod word {
    use std::cell::Cell;

    thread_local! {
        static WORD: Cell<usize> = const { Cell::new(usize::MAX) };
    }

    #[inline(always)]
    pub(crate) fn get() -> usize {
        WORD.get()
    }

    pub(crate) fn set(value: usize) {
        WORD.set(value);
    }
}
