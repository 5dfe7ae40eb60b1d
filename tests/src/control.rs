//! Steering and inspecting a loaded driver.

use std::ffi::{CString, OsString, c_char, c_void};
use std::fmt::Debug;
use std::str::FromStr;

use libloading::Library;

type Reply = unsafe extern "C" fn(*mut c_void, *const u8, usize);
type Command = unsafe extern "C" fn(*const c_char, Reply, *mut c_void) -> bool;

/// What a driver knows of an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// `device`, `host` or `shared`.
    pub kind: String,
    /// The driver's number of the device.
    pub device: usize,
    /// The start of the allocation or mapping.
    pub address: usize,
    /// Its length.
    pub len: usize,
}

/// The controls of a simulated driver.
///
/// `functions` is always a list of exported names parted by `|`, each of which may end in `*`.
#[derive(Clone, Copy, Debug)]
pub struct Control {
    library: &'static Library,
}

impl Control {
    pub(crate) fn load(path: OsString) -> Self {
        // SAFETY: a simulated driver runs no code when it is loaded.
        let library = unsafe { Library::new(&path) }.expect("the simulated driver loads");
        Self { library: Box::leak(Box::new(library)) }
    }

    /// An exported function, to call as another user of the driver would.
    ///
    /// # Safety
    ///
    /// `F` is the function's pointer type.
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        *unsafe { self.library.get(name) }.expect("the symbol is exported")
    }

    /// Runs a command of `simdrv_core::Driver::command`.
    pub fn command(&self, line: &str) -> String {
        unsafe extern "C" fn keep(answer: *mut c_void, text: *const u8, len: usize) {
            // SAFETY: the driver passes `answer` below, and a text of that length.
            unsafe { *answer.cast::<Vec<u8>>() = std::slice::from_raw_parts(text, len).to_vec() };
        }
        let (text, mut answer) = (CString::new(line).expect("no NUL"), Vec::<u8>::new());
        // SAFETY: this is the signature that `export_control!` gives the symbol.
        let known = unsafe {
            self.symbol::<Command>("simdrv_command")(text.as_ptr(), keep, (&raw mut answer).cast())
        };
        assert!(known, "the driver refused the command {line:?}");
        String::from_utf8(answer).expect("the answer is text")
    }

    fn number<T: FromStr<Err: Debug>>(&self, line: &str) -> T {
        self.command(line).parse().expect("the answer is a number")
    }

    /// Changes a setting of the core or of the vendor.
    pub fn set(&self, key: &str, value: usize) {
        self.command(&format!("set {key} {value}"));
    }

    /// Fails the next call of `functions` with the vendor's status `code`.
    pub fn fail_next(&self, functions: &str, code: i64) {
        self.fail_nth(functions, 1, code);
    }

    /// Fails the `nth` next call, counting from 1.
    pub fn fail_nth(&self, functions: &str, nth: usize, code: i64) {
        self.command(&format!("fail {functions} {nth} 1 {code}"));
    }

    /// Fails every call until [`stop_failing`](Self::stop_failing).
    pub fn fail_always(&self, functions: &str, code: i64) {
        self.command(&format!("fail {functions} 1 {} {code}", u64::MAX));
    }

    /// Calls off the failures that are still to come, and says whether there were any.
    pub fn stop_failing(&self) -> bool {
        self.number::<usize>("stop-failing") != 0
    }

    /// Holds the work of the stream with this native handle.
    pub fn stall(&self, stream: usize) {
        self.command(&format!("stall {stream}"));
    }

    /// Lets a stream that still exists go on.
    pub fn resume(&self, stream: usize) {
        self.command(&format!("resume {stream}"));
    }

    /// Holds the work of all streams, future ones too.
    pub fn stall_all(&self) {
        self.command("stall all");
    }

    /// Lets all streams go on, destroyed ones too.
    pub fn resume_all(&self) {
        self.command("resume all");
    }

    /// Runs all work and callbacks that no stall holds back.
    pub fn drain(&self) {
        self.command("drain");
    }

    /// Loses a device for good.
    pub fn lose_device(&self, device: usize) {
        self.command(&format!("lose {device}"));
    }

    /// Makes every later call fail, as during process exit.
    pub fn shut_down(&self) {
        self.command("shut-down");
    }

    /// How often `functions` have been called.
    pub fn calls(&self, functions: &str) -> usize {
        self.number(&format!("calls {functions}"))
    }

    /// One of the vendor's counters, such as its live `events`.
    pub fn tally(&self, name: &str) -> i64 {
        self.number(&format!("tally {name}"))
    }

    /// The allocated `device`, `host` or `shared` bytes, or the `reserved` addresses.
    pub fn bytes(&self, kind: &str) -> usize {
        self.number(&format!("bytes {kind}"))
    }

    /// The allocated bytes of all three kinds.
    pub fn outstanding_bytes(&self) -> usize {
        ["device", "host", "shared"].iter().map(|kind| self.bytes(kind)).sum()
    }

    /// The number of queued operations that have not finished.
    pub fn pending(&self) -> usize {
        self.number("pending")
    }

    /// The allocation or mapping that holds `address`.
    pub fn block_at(&self, address: usize) -> Option<Block> {
        let answer = self.command(&format!("block {address}"));
        let (kind, numbers) = answer.split_once(' ')?;
        let mut numbers = numbers.split(' ').map(|word| word.parse().expect("a number"));
        let (device, address, len) = (numbers.next()?, numbers.next()?, numbers.next()?);
        Some(Block { kind: kind.to_owned(), device, address, len })
    }

    /// From now on a violation does not fail the test.
    pub fn expect_violations(&self) {
        self.command("expect-violations");
    }

    /// Takes the violations so far.
    pub fn violations(&self) -> Vec<String> {
        self.command("violations").lines().map(str::to_owned).collect()
    }
}
