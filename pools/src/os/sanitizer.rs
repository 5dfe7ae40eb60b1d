//! Telling AddressSanitizer and Valgrind's Memcheck which bytes a program may touch.

use std::arch::{asm, global_asm};
use std::ptr;
use std::sync::OnceLock;

/// AddressSanitizer's entries, which are null in a process without it.
#[repr(C)]
struct Asan {
    poison: Option<unsafe extern "C" fn(usize, usize)>,
    unpoison: Option<unsafe extern "C" fn(usize, usize)>,
    is_poisoned: Option<unsafe extern "C" fn(usize) -> i32>,
}

// Weak references reach a runtime that is linked statically, which `dlsym` does not.
global_asm!(
    ".pushsection .data.rel.ro.usmpool_asan, \"aw\"",
    ".weak __asan_poison_memory_region, __asan_unpoison_memory_region, __asan_address_is_poisoned",
    ".p2align 3",
    concat!(".globl ", versioned!("usmpool_asan")),
    concat!(".hidden ", versioned!("usmpool_asan")),
    concat!(versioned!("usmpool_asan"), ":"),
    ".quad __asan_poison_memory_region, __asan_unpoison_memory_region, __asan_address_is_poisoned",
    ".popsection",
);

unsafe extern "C" {
    #[link_name = versioned!("usmpool_asan")]
    safe static ASAN: Asan;
}

const MEMCHECK_NO_ACCESS: usize = 0x4d43_0000;
const MEMCHECK_DEFINED: usize = 0x4d43_0002;

/// Whether a tool is listening. Valgrind's profilers are not, nor is AddressSanitizer with
/// `allow_user_poisoning=0`.
pub(crate) fn is_present() -> bool {
    static IS_PRESENT: OnceLock<bool> = OnceLock::new();
    *IS_PRESENT.get_or_init(|| {
        let probe = Box::new(0_u64);
        let address = ptr::from_ref(&*probe).addr();
        forbid(address, 8);
        // SAFETY: it only reads the tool's own records.
        let is_asan = ASAN.is_poisoned.is_some_and(|ask| unsafe { ask(address) } != 0);
        allow(address, 8);
        is_asan || ask_valgrind(MEMCHECK_DEFINED, address, 8) != 0
    })
}

/// Makes any access to a range of host memory an error.
pub(crate) fn forbid(address: usize, len: usize) {
    if let Some(poison) = ASAN.poison {
        // SAFETY: it only writes the tool's own records.
        unsafe { poison(address, len) };
    }
    ask_valgrind(MEMCHECK_NO_ACCESS, address, len);
}

/// Undoes [`forbid`]. The bytes count as initialised, since no tool sees what a device writes.
pub(crate) fn allow(address: usize, len: usize) {
    if let Some(unpoison) = ASAN.unpoison {
        // SAFETY: it only writes the tool's own records.
        unsafe { unpoison(address, len) };
    }
    ask_valgrind(MEMCHECK_DEFINED, address, len);
}

/// Makes a client request. The answer is 0 where no tool knows it.
fn ask_valgrind(request: usize, address: usize, len: usize) -> usize {
    let words = [request, address, len, 0, 0, 0];
    let mut answer = 0;
    // SAFETY: the rotations add up to whole turns, so a real CPU changes only the flags.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") words.as_ptr(), inout("rdx") answer, options(nostack),
        );
    }
    // SAFETY: likewise.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") words.as_ptr(), inout("x3") answer, options(nostack),
        );
    }
    answer
}
