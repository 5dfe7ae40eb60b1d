//! A user-defined provider that hands out addresses with no memory behind them.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};

use crate::c::{self, INVALID_ARGUMENT, INVALID_CTL_PATH, PROVIDER_SPECIFIC, Pool};

pub(crate) const NATIVE_CODE: i32 = 42;
pub(crate) const OPENED_AT: usize = 1 << 44;

#[derive(Default)]
pub(crate) struct State {
    pub(crate) live: BTreeMap<usize, usize>,
    pub(crate) allocations: usize,
    pub(crate) capacity: Option<usize>,
    /// Added to every address, whatever alignment is asked for.
    pub(crate) skew: usize,
    pub(crate) refuses_frees: bool,
    pub(crate) refuses_closes: bool,
    pub(crate) is_finalized: bool,
    /// Runs in each allocation and each opening, with the state locked.
    pub(crate) on_call: Option<fn()>,
    /// Takes its memory from this pool.
    pub(crate) upstream: Option<Pool>,
    /// The IPC handles that are out, and the allocations that are open.
    pub(crate) exported: Vec<usize>,
    pub(crate) opened: Vec<(usize, usize)>,
    /// The path, source and type of each ctl query.
    pub(crate) queries: Vec<(String, i32, i32)>,
}

pub(crate) struct Mock(Mutex<State>);

impl Mock {
    pub(crate) fn new() -> &'static Self {
        Box::leak(Box::new(Self(Mutex::default())))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub(crate) fn held(&self) -> usize {
        self.state().live.values().sum()
    }

    /// A provider with a table of version 1.0.
    pub(crate) fn provider(&'static self) -> usize {
        c::new_provider(table(0).as_ptr(), std::ptr::from_ref(self) as usize)
    }

    /// The same with IPC. An allocation opens [`OPENED_AT`] further on.
    pub(crate) fn sharing_provider(&'static self) -> usize {
        let entries: [*const (); 5] = [ipc_size as _, get as _, put as _, open as _, close as _];
        let mut table = table(0);
        table[13..18].copy_from_slice(&entries.map(|function| function as usize));
        c::new_provider(table.as_ptr(), std::ptr::from_ref(self) as usize)
    }
}

/// A table with rubbish after the end of its version.
pub(crate) fn table(minor: usize) -> [usize; 22] {
    let required: [*const (); 8] = [
        initialize as _,
        finalize as _,
        alloc as _,
        free as _,
        error as _,
        page as _,
        page as _,
        name as _,
    ];
    let mut table = [0; 22];
    table[0] = 1 << 16 | minor;
    table[1..9].copy_from_slice(&required.map(|function| function as usize));
    (table[18], table[21]) = (ctl as *const () as usize, cache_line as *const () as usize);
    table[[19, 21, 22][minor.min(2)]..].fill(1);
    table
}

extern "C" fn initialize(params: usize, out: &mut usize) -> i32 {
    *out = params;
    0
}

extern "C" fn finalize(mock: &Mock) -> i32 {
    mock.state().is_finalized = true;
    0
}

extern "C" fn alloc(mock: &Mock, size: usize, align: usize, out: &mut usize) -> i32 {
    static NEXT: AtomicUsize = AtomicUsize::new(0xff00 << 48);
    let mut state = mock.state();
    state.on_call.inspect(|call| call());
    if state.capacity.is_some_and(|it| size > it - state.live.values().sum::<usize>()) {
        return PROVIDER_SPECIFIC;
    }
    let align = align.max(4096);
    let fresh = || NEXT.fetch_add(size + 2 * align, Ordering::Relaxed).next_multiple_of(align);
    match state.upstream.map_or_else(|| Ok(fresh() + state.skew), |it| it.aligned(size, align)) {
        Ok(address) => *out = address,
        Err(status) => return status,
    }
    state.live.insert(*out, size);
    state.allocations += 1;
    0
}

extern "C" fn free(mock: &Mock, address: usize, size: usize) -> i32 {
    let mut state = mock.state();
    if state.refuses_frees {
        return PROVIDER_SPECIFIC;
    }
    if state.is_finalized
        || state.live.get(&address) != Some(&size)
        || state.exported.contains(&address)
    {
        return INVALID_ARGUMENT;
    }
    state.live.remove(&address);
    state.upstream.map_or(0, |pool| pool.free(address))
}

extern "C" fn ipc_size(_: &Mock, out: &mut usize) -> i32 {
    *out = size_of::<[usize; 2]>();
    0
}

extern "C" fn get(mock: &Mock, address: usize, size: usize, out: &mut [usize; 2]) -> i32 {
    let mut state = mock.state();
    assert_eq!(state.live.get(&address), Some(&size));
    state.exported.push(address);
    *out = [address, size];
    0
}

extern "C" fn put(mock: &Mock, &[address, _]: &[usize; 2]) -> i32 {
    assert_eq!(mock.state().exported.extract_if(.., |it| *it == address).count(), 1);
    0
}

extern "C" fn open(mock: &Mock, &[address, size]: &[usize; 2], out: &mut usize) -> i32 {
    *out = address + OPENED_AT;
    let mut state = mock.state();
    state.on_call.inspect(|call| call());
    state.opened.push((*out, size));
    0
}

extern "C" fn close(mock: &Mock, address: usize, size: usize) -> i32 {
    if mock.state().refuses_closes {
        return PROVIDER_SPECIFIC;
    }
    assert_eq!(mock.state().opened.extract_if(.., |it| *it == (address, size)).count(), 1);
    0
}

extern "C" fn error(_: &Mock, text: &mut *const c_char, code: &mut i32) -> i32 {
    (*text, *code) = (c"full".as_ptr(), NATIVE_CODE);
    0
}

extern "C" fn page(_: &Mock, _: usize, out: &mut usize) -> i32 {
    *out = 4096;
    0
}

extern "C" fn cache_line(_: &Mock, out: &mut usize) -> i32 {
    *out = 256;
    0
}

extern "C" fn name(_: usize, out: &mut *const c_char) -> i32 {
    *out = c"mock".as_ptr();
    0
}

extern "C" fn ctl(
    mock: &Mock,
    source: i32,
    path: *const c_char,
    _: usize,
    _: usize,
    kind: i32,
) -> i32 {
    let path = unsafe { CStr::from_ptr(path) }.to_string_lossy().into_owned();
    let status = if path == "own" { 0 } else { INVALID_CTL_PATH };
    mock.state().queries.push((path, source, kind));
    status
}
