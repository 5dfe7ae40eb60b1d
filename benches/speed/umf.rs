//! UMF's disjoint pool, from the library that `UMF_LIBRARY` names.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::LazyLock;
use std::{env, process, ptr};

use anyhow::anyhow;
use libloading::Library;
use usmpool::config::PoolKind;
use usmpool::{Config, Defaults};

use crate::allocators::Allocator;
use crate::provider::{self, PAGE};

type Handle = *mut c_void;
type Status = c_int;

const SUCCESS: Status = 0;
const OUT_OF_HOST_MEMORY: Status = 1;
const INVALID_ARGUMENT: Status = 3;

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let load = |path| {
        // SAFETY: the user vouches that the path is UMF's.
        unsafe { Library::new(&path) }.map_err(|error| {
            format!("cannot load UMF_LIBRARY={}: {:#}", Path::new(&path).display(), anyhow!(error))
        })
    };
    let path = env::var_os("UMF_LIBRARY").ok_or_else(|| "UMF_LIBRARY is not set".to_owned());
    path.and_then(load).unwrap_or_else(|why| {
        eprintln!(
            "\nerror: {why}\nSet it to the path of libumf.so.1, or run `make -C benches speed`."
        );
        process::exit(1)
    })
});

/// Looks up a function of the given parameters and result.
macro_rules! function {
    ($name:literal($($parameter:ty),*) -> $result:ty) => {
        *LIBRARY.get::<unsafe extern "C" fn($($parameter),*) -> $result>($name).expect($name)
    };
}

/// Calls a function that returns a status, which has to be success.
macro_rules! call {
    ($name:literal($($argument:expr => $parameter:ty),*)) => {
        assert_eq!(function!($name($($parameter),*) -> Status)($($argument),*), SUCCESS, $name)
    };
}

pub(crate) struct Umf {
    provider: Handle,
    pool: Handle,
    malloc: unsafe extern "C" fn(Handle, usize) -> *mut c_void,
    pool_free: unsafe extern "C" fn(Handle, *mut c_void) -> Status,
    free: unsafe extern "C" fn(*mut c_void) -> Status,
}

// SAFETY: a disjoint pool may be used from any thread.
unsafe impl Sync for Umf {}

impl Umf {
    /// Whether `UMF_LIBRARY` is set. If not, criterion leaves UMF out.
    pub(crate) fn is_wanted() -> bool {
        env::var_os("UMF_LIBRARY").is_some()
    }

    /// A pool with the parameters that the `ur` defaults give device memory.
    pub(crate) fn new() -> Self {
        let ur = Config::new(Defaults::Ur).params(PoolKind::Device);
        let [mut provider, mut params, mut pool] = [ptr::null_mut(); 3];
        // SAFETY: the signatures are those of UMF 1.x, and each handle is made before it is used.
        unsafe {
            call!("umfMemoryProviderCreate"(
                &OPS => &ProviderOps, ptr::null_mut() => Handle, &mut provider => &mut Handle
            ));
            call!("umfDisjointPoolParamsCreate"(&mut params => &mut Handle));
            call!("umfDisjointPoolParamsSetSlabMinSize"(params => Handle, ur.slab_min_size => usize));
            call!("umfDisjointPoolParamsSetCapacity"(params => Handle, ur.capacity => usize));
            call!("umfDisjointPoolParamsSetMinBucketSize"(
                params => Handle, ur.min_bucket_size => usize
            ));
            call!("umfDisjointPoolParamsSetMaxPoolableSize"(
                params => Handle, ur.max_poolable_size => usize
            ));
            let ops = function!("umfDisjointPoolOps"() -> Handle)();
            call!("umfPoolCreate"(
                ops => Handle, provider => Handle, params => Handle, 0 => u32,
                &mut pool => &mut Handle
            ));
            call!("umfDisjointPoolParamsDestroy"(params => Handle));
            Self {
                provider,
                pool,
                malloc: function!("umfPoolMalloc"(Handle, usize) -> *mut c_void),
                pool_free: function!("umfPoolFree"(Handle, *mut c_void) -> Status),
                free: function!("umfFree"(*mut c_void) -> Status),
            }
        }
    }
}

impl Drop for Umf {
    fn drop(&mut self) {
        // SAFETY: both handles are live, and the pool goes before its provider.
        unsafe {
            call!("umfPoolDestroy"(self.pool => Handle));
            call!("umfMemoryProviderDestroy"(self.provider => Handle));
        }
    }
}

impl Allocator for Umf {
    #[inline(always)]
    fn alloc(&self, size: usize) -> usize {
        // SAFETY: the pool is live.
        let block = unsafe { (self.malloc)(self.pool, size) };
        assert!(!block.is_null(), "UMF cannot allocate {size} bytes");
        block.addr()
    }

    #[inline(always)]
    unsafe fn free(&self, address: usize) {
        // SAFETY: the caller's promise.
        let status = unsafe { (self.pool_free)(self.pool, ptr::without_provenance_mut(address)) };
        assert_eq!(status, SUCCESS, "umfPoolFree");
    }

    #[inline(always)]
    unsafe fn free_by_pointer(&self, address: usize) {
        // SAFETY: the caller's promise.
        let status = unsafe { (self.free)(ptr::without_provenance_mut(address)) };
        assert_eq!(status, SUCCESS, "umfFree");
    }
}

/// Version 1.0 of `umf_memory_provider_ops_t`.
#[repr(C)]
struct ProviderOps {
    version: u32,
    initialize: extern "C" fn(Handle, &mut MaybeUninit<Handle>) -> Status,
    finalize: extern "C" fn(Handle) -> Status,
    alloc: extern "C" fn(Handle, usize, usize, &mut MaybeUninit<usize>) -> Status,
    free: unsafe extern "C" fn(Handle, usize, usize) -> Status,
    get_last_native_error:
        extern "C" fn(Handle, &mut MaybeUninit<*const c_char>, &mut MaybeUninit<i32>) -> Status,
    get_recommended_page_size: extern "C" fn(Handle, usize, &mut MaybeUninit<usize>) -> Status,
    get_min_page_size: extern "C" fn(Handle, usize, &mut MaybeUninit<usize>) -> Status,
    get_name: extern "C" fn(Handle, &mut MaybeUninit<*const c_char>) -> Status,
    /// Null: the optional functions, those of later versions included.
    extensions: [usize; 24],
}

static OPS: ProviderOps = ProviderOps {
    version: 1 << 16,
    initialize,
    finalize,
    alloc,
    free,
    get_last_native_error,
    get_recommended_page_size: get_page_size,
    get_min_page_size: get_page_size,
    get_name,
    extensions: [0; 24],
};

fn answer<T>(out: &mut MaybeUninit<T>, value: T) -> Status {
    out.write(value);
    SUCCESS
}

extern "C" fn initialize(_params: Handle, state: &mut MaybeUninit<Handle>) -> Status {
    answer(state, ptr::dangling_mut())
}

extern "C" fn finalize(_: Handle) -> Status {
    SUCCESS
}

extern "C" fn alloc(_: Handle, size: usize, align: usize, out: &mut MaybeUninit<usize>) -> Status {
    provider::map(size, align).map_or(OUT_OF_HOST_MEMORY, |address| answer(out, address))
}

unsafe extern "C" fn free(_: Handle, address: usize, size: usize) -> Status {
    // SAFETY: UMF gives back what `alloc` gave it.
    unsafe { provider::unmap(address, size) }.map_or(INVALID_ARGUMENT, |()| SUCCESS)
}

extern "C" fn get_last_native_error(
    _: Handle,
    text: &mut MaybeUninit<*const c_char>,
    code: &mut MaybeUninit<i32>,
) -> Status {
    code.write(0);
    answer(text, c"".as_ptr())
}

extern "C" fn get_page_size(_: Handle, _about: usize, size: &mut MaybeUninit<usize>) -> Status {
    answer(size, PAGE)
}

extern "C" fn get_name(_: Handle, name: &mut MaybeUninit<*const c_char>) -> Status {
    answer(name, c"untouchable".as_ptr())
}
