//! Pools, and their config strings.

use std::ffi::{CString, c_char, c_void};

use usmpool::{Config, Defaults, Error, PoolDescriptor, UsmPool};

use crate::argument::{Growable, UserData, output, read_optional_struct, string};
use crate::context::usmpool_context;
use crate::handle::{self, Retained, get, object};
use crate::limit::usmpool_limit;
use crate::result::{Failure, Result, boundary, usmpool_result};
use crate::sharing::subscription::usmpool_subscription;

/// The settings on top of which a config string is applied: a USMPOOL_DEFAULTS_* constant.
pub type usmpool_defaults = u32;

/// Pools device and host memory of any size.
pub const USMPOOL_DEFAULTS_TUNED: usmpool_defaults = 0;
/// Behaves as Unified Runtime does.
pub const USMPOOL_DEFAULTS_UR: usmpool_defaults = 1;

/// Serves host memory, and the device and shared memory of each device of a context.
pub struct usmpool_pool {
    pub(crate) inner: UsmPool,
    pub(crate) context: Retained<usmpool_context>,
    config: CString,
}
object!(usmpool_pool, 0xc3);

/// The options of usmpool_pool_create. All are optional.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct usmpool_pool_desc {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// A config string, such as "1;2G;device:limit=80%". With NULL, the environment gives it:
    /// USMPOOL_CONFIG, or else Unified Runtime's variable, each on its own defaults.
    pub config: *const c_char,
    /// What `config` is applied on top of.
    pub defaults: usmpool_defaults,
    /// Nonzero fills every block with zeros, as USMPOOL_FLAG_ZERO does. An exportable pool does that
    /// anyway, unless `keep_contents` is set.
    pub zero_blocks: u32,
    /// A limit shared with other pools. The limits in the config hold too.
    pub limit: *mut usmpool_limit,
    /// Passed to the callbacks.
    pub user_data: *mut c_void,
    /// The last step before an allocation of `size` bytes fails. It may free memory, and returns
    /// whether to try again. `retries` counts how often it has said so for this allocation.
    pub on_out_of_memory:
        Option<unsafe extern "C" fn(user_data: *mut c_void, size: usize, retries: usize) -> bool>,
    /// Runs if blocks are still live when the last reference goes.
    pub on_leak: Option<unsafe extern "C" fn(user_data: *mut c_void, blocks: usize, bytes: usize)>,
    /// Nonzero asks the driver for memory that usmpool_export_create and usmpool_dma_buf_create can
    /// export. A forked child must not use such a pool.
    pub exportable: u64,
    /// Is told of all the memory behind the pool's blocks.
    pub subscription: *mut usmpool_subscription,
    /// Nonzero lets an exportable pool hand out blocks with their earlier contents.
    pub keep_contents: u64,
}

// SAFETY: it starts with its size, its two 32-bit fields are neighbours, and zero is valid in all.
unsafe impl Growable for usmpool_pool_desc {}

fn defaults_from_c(defaults: usmpool_defaults) -> Result<Defaults> {
    match defaults {
        USMPOOL_DEFAULTS_TUNED => Ok(Defaults::Tuned),
        USMPOOL_DEFAULTS_UR => Ok(Defaults::Ur),
        _ => Err(Failure::invalid(format_args!("{defaults} is not a usmpool_defaults"))),
    }
}

fn parse(config: &str, defaults: Defaults) -> Result<Config> {
    Ok(Config::parse(config, defaults).map_err(Error::from)?)
}

/// # Safety
///
/// The fields keep the crate's contract, and the callbacks work while the pool lives.
unsafe fn descriptor_from_c(desc: &usmpool_pool_desc) -> Result<PoolDescriptor> {
    let mut descriptor = PoolDescriptor::new().exportable(desc.exportable != 0);
    if desc.zero_blocks != 0 || desc.keep_contents != 0 {
        descriptor = descriptor.zero_initialise(desc.zero_blocks != 0);
    }
    let (defaults, user_data) = (defaults_from_c(desc.defaults)?, UserData::new(desc.user_data));
    // SAFETY: the caller's promise is the same.
    unsafe {
        if !desc.config.is_null() {
            descriptor = descriptor.config(parse(string(desc.config, "config")?, defaults)?);
        }
        if !desc.limit.is_null() {
            descriptor = descriptor.limit(get(desc.limit)?.0.clone());
        }
        if !desc.subscription.is_null() {
            descriptor = descriptor.subscribe(&get(desc.subscription)?.0);
        }
        if let Some(callback) = desc.on_out_of_memory {
            descriptor = descriptor
                .on_out_of_memory(move |it| callback(user_data.get(), it.requested, it.retries));
        }
        if let Some(callback) = desc.on_leak {
            descriptor = descriptor.on_leak(move |leaks| {
                let blocks = leaks.iter().map(|leak| leak.blocks).sum();
                callback(user_data.get(), blocks, leaks.iter().map(|leak| leak.bytes).sum());
            });
        }
    }
    Ok(descriptor)
}

/// Gives a new pool its handle.
pub(crate) fn create_handle(
    context: &Retained<usmpool_context>,
    pool: UsmPool,
) -> Result<*mut usmpool_pool> {
    let config = CString::new(pool.config().to_string()).unwrap_or_default();
    let (owner, inner) = (context.get()?, pool.clone());
    let context = Retained::new(context.handle())?;
    let handle = handle::create(usmpool_pool { inner, context, config })?;
    owner.pools.write().push((pool, handle.addr()));
    Ok(handle)
}

impl usmpool_context {
    /// The handle of one of its pools, unless that has been released.
    pub(crate) fn handle_of(&self, pool: &UsmPool) -> Option<*mut usmpool_pool> {
        let pools = self.pools.read();
        let &(_, handle) = pools.iter().find(|(it, _)| it == pool)?;
        Some(std::ptr::without_provenance_mut(handle))
    }
}

impl Drop for usmpool_pool {
    fn drop(&mut self) {
        // `inner` outlives the list's clone, so no callback runs under the lock.
        if let Ok(context) = self.context.get() {
            context.pools.write().retain(|(pool, _)| *pool != self.inner);
        }
    }
}

/// Checks a config string. After USMPOOL_ERROR_INVALID_CONFIG, the last error says where it is wrong.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_config_check(
    config: *const c_char,
    defaults: usmpool_defaults,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    boundary(|| parse(unsafe { string(config, "config") }?, defaults_from_c(defaults)?).map(drop))
}

/// Makes a pool. `desc` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_pool_create(
    context: *mut usmpool_context,
    desc: *const usmpool_pool_desc,
    out: *mut *mut usmpool_pool,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    unsafe {
        output(out, || {
            let context = Retained::new(context)?;
            let descriptor = descriptor_from_c(&read_optional_struct(desc, "desc")?)?;
            let pool = UsmPool::new(&context.get()?.inner, descriptor)?;
            create_handle(&context, pool)
        })
    }
}

/// Adds a reference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_pool_retain(pool: *mut usmpool_pool) -> usmpool_result {
    handle::retain(pool)
}

/// Drops a reference. With the last, all of the pool's memory goes back, live blocks included.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_pool_release(pool: *mut usmpool_pool) -> usmpool_result {
    handle::release(pool)
}

/// Gives the pool's context, without adding a reference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_pool_get_context(
    pool: *mut usmpool_pool,
    out: *mut *mut usmpool_context,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    unsafe { output(out, || Ok(get(pool)?.context.handle())) }
}

/// Gives the config in force, as a string for USMPOOL_DEFAULTS_TUNED. It lives as long as the pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_pool_get_config(
    pool: *mut usmpool_pool,
    out: *mut *const c_char,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    unsafe { output(out, || Ok(get(pool)?.config.as_ptr())) }
}

/// Empties every thread's cache, and gives idle memory back until at most `keep_bytes` are left.
/// If a released graph scope has left blocks pending, it first waits for the devices, unless one
/// of the context's streams is still busy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_pool_trim(
    pool: *mut usmpool_pool,
    keep_bytes: usize,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    boundary(|| Ok(unsafe { get(pool) }?.inner.trim(keep_bytes)?))
}

/// Gives back the memory whose `decay` is due. Only a program that goes quiet needs to call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_pool_decay(pool: *mut usmpool_pool) -> usmpool_result {
    // SAFETY: the crate's contract.
    boundary(|| unsafe { get(pool) }.map(|pool| pool.inner.decay()))
}
