//! Registration hooks.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};

use usmpool::providers::ErrorKind;
use usmpool::sharing::{Backing, Subscriber, Subscription};
use usmpool::{Error, ProviderError};

use crate::argument::{
    Growable, UserData, is_null, output_handle, output_struct, pointer, read_struct,
};
use crate::handle::{self, get, object};
use crate::memory::{address, kind_to_c, usmpool_kind};
use crate::result::{call_user, usmpool_result};

/// Is told of the memory behind the blocks of any number of pools, and keeps a value for each range.
pub struct usmpool_subscription(pub(crate) Subscription<Callbacks>);
object!(usmpool_subscription, 0xca);

/// One allocation of the driver, or one granule.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct usmpool_backing {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// Its first byte.
    pub base: *mut c_void,
    /// Its length.
    pub size: usize,
    /// A number that no other range of this process ever has, whatever its address.
    pub id: u64,
    /// Its device, or 0 for host memory.
    pub device: usize,
    /// Its kind.
    pub kind: usmpool_kind,
    /// With `wants_dma_bufs`, a dma-buf that holds all of it, borrowed until `removing` returns.
    /// Otherwise, and for memory that has none, -1.
    pub dma_buf: c_int,
    /// Where it starts in that dma-buf.
    pub dma_buf_offset: u64,
}

/// The options of usmpool_subscription_create. The callbacks run on whichever thread grows, trims or
/// releases a pool, perhaps on several at once. They must not allocate from that pool, free to it or
/// trim it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct usmpool_subscription_desc {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// Passed to the callbacks.
    pub user_data: *mut c_void,
    /// Required. A range has appeared, and no block is in it yet. An error gives the range back,
    /// and is that of the allocation that needed it. After USMPOOL_ERROR_OUT_OF_MEMORY, the pool
    /// first gives back idle ranges and tries again.
    pub added: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            range: *const usmpool_backing,
            value: *mut *mut c_void,
        ) -> usmpool_result,
    >,
    /// A range is about to go or move. Its memory is still there.
    pub removing: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            range: *const usmpool_backing,
            value: *mut c_void,
        ),
    >,
    /// Nonzero asks the driver for each range's dma-buf. Most give one only in an `exportable` pool.
    pub wants_dma_bufs: u64,
}

/// A range, and what `added` made of it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct usmpool_registration {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// The range's first byte.
    pub base: *mut c_void,
    /// Its length.
    pub size: usize,
    /// Its value.
    pub value: *mut c_void,
}

// SAFETY: it starts with its size, and has only 64-bit fields in which zero is valid.
unsafe impl Growable for usmpool_subscription_desc {}
// SAFETY: as above.
unsafe impl Growable for usmpool_registration {}

pub(crate) struct Callbacks {
    user_data: UserData,
    added: unsafe extern "C" fn(*mut c_void, *const usmpool_backing, *mut *mut c_void) -> u32,
    removing: Option<unsafe extern "C" fn(*mut c_void, *const usmpool_backing, *mut c_void)>,
    wants_dma_bufs: bool,
}

/// A range's descriptor, which its cache keeps open, and its offset.
type DmaBufOffset = (c_int, u64);
const NO_DMA_BUF: DmaBufOffset = (-1, 0);

fn describe(range: &Backing<'_>, (dma_buf, dma_buf_offset): DmaBufOffset) -> usmpool_backing {
    usmpool_backing {
        struct_size: size_of::<usmpool_backing>(),
        base: pointer(range.addresses().start),
        size: range.addresses().len(),
        id: range.id(),
        device: range.memory().device_number().unwrap_or(0),
        kind: kind_to_c(range.memory().kind()),
        dma_buf,
        dma_buf_offset,
    }
}

impl Subscriber for Callbacks {
    type Value = (UserData, DmaBufOffset);

    fn added(&self, range: &Backing<'_>) -> Result<Self::Value, ProviderError> {
        let dma_buf = match self.wants_dma_bufs.then(|| range.dma_buf()) {
            Some(Ok(segment)) => (segment.as_fd().as_raw_fd(), segment.offset()),
            Some(Err(error)) if error.kind() != ErrorKind::Unsupported => return Err(error),
            _ => NO_DMA_BUF,
        };
        let (range, mut value) = (describe(range, dma_buf), std::ptr::null_mut());
        // SAFETY: whoever made the subscription has vouched for the callback.
        let call = || unsafe { (self.added)(self.user_data.get(), &range, &mut value) };
        call_user("added of a subscription", call).map(|()| (UserData::new(value), dma_buf))
    }

    fn removing(&self, range: &Backing<'_>, (value, dma_buf): Self::Value) {
        if let Some(removing) = self.removing {
            // SAFETY: as above.
            unsafe { removing(self.user_data.get(), &describe(range, dma_buf), value.get()) };
        }
    }
}

/// Makes a subscription, for usmpool_pool_desc. The callbacks have to work while its pools live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_subscription_create(
    desc: *const usmpool_subscription_desc,
    out: *mut *mut usmpool_subscription,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    unsafe {
        output_handle(out, || {
            let desc = read_struct(desc, "desc")?;
            Ok(usmpool_subscription(Subscription::new(Callbacks {
                user_data: UserData::new(desc.user_data),
                added: desc.added.ok_or_else(|| is_null("added"))?,
                removing: desc.removing,
                wants_dma_bufs: desc.wants_dma_bufs != 0,
            })))
        })
    }
}

/// Finds the range that holds `ptr`, or else gives USMPOOL_ERROR_INVALID_POINTER. The range stays
/// while a block in it is live. A block may go on in the next range, unless its pool has "vmm=off".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_subscription_find(
    subscription: *mut usmpool_subscription,
    ptr: *const c_void,
    out: *mut usmpool_registration,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    unsafe {
        output_struct(out, || {
            let found = get(subscription)?.0.find(address(ptr));
            let found = found.ok_or(Error::UnknownPointer(ptr.addr()))?;
            let (base, size) = (pointer(found.addresses.start), found.addresses.len());
            Ok(usmpool_registration { struct_size: 0, base, size, value: found.value.0.get() })
        })
    }
}

/// Adds a reference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_subscription_retain(
    subscription: *mut usmpool_subscription,
) -> usmpool_result {
    handle::retain(subscription)
}

/// Drops a reference. Its pools go on calling the callbacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_subscription_release(
    subscription: *mut usmpool_subscription,
) -> usmpool_result {
    handle::release(subscription)
}
