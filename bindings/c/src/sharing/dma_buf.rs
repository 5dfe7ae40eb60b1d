//! Exporting ranges of blocks to other devices.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};

use usmpool::sharing::{DmaBufExport, DmaBufSegment};

use crate::argument::{Growable, output, output_handle, output_struct, pointer};
use crate::handle::{self, Retained, get, object};
use crate::memory::address;
use crate::pool::usmpool_pool;
use crate::result::{Failure, usmpool_result};

/// A range of a block, as dma-bufs.
pub struct usmpool_dma_buf {
    inner: DmaBufExport,
    _pool: Retained<usmpool_pool>,
}
object!(usmpool_dma_buf, 0xc9);

/// Addresses that lie one after the other in a dma-buf.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct usmpool_dma_buf_segment {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// The first address.
    pub ptr: *mut c_void,
    /// How many there are.
    pub size: usize,
    /// Where the first is in the dma-buf.
    pub offset: u64,
    /// The dma-buf. It is borrowed: duplicate it for anything that would close it.
    pub descriptor: c_int,
    /// Always 0.
    pub reserved: u32,
}

// SAFETY: it starts with its size, its two 32-bit fields are neighbours, and zero is valid in all.
unsafe impl Growable for usmpool_dma_buf_segment {}

impl From<&DmaBufSegment> for usmpool_dma_buf_segment {
    fn from(segment: &DmaBufSegment) -> Self {
        Self {
            struct_size: 0,
            ptr: pointer(segment.addresses().start),
            size: segment.addresses().len(),
            offset: segment.offset(),
            descriptor: segment.as_fd().as_raw_fd(),
            reserved: 0,
        }
    }
}

/// Exports `size` bytes of a live block of an `exportable` pool. While the result lives, the
/// block's memory is not reused, moved or given back, even if the block is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_dma_buf_create(
    pool: *mut usmpool_pool,
    ptr: *const c_void,
    size: usize,
    out: *mut *mut usmpool_dma_buf,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    unsafe {
        output_handle(out, || {
            let pool = Retained::new(pool)?;
            let inner = pool.get()?.inner.export_dma_buf(address(ptr), size)?;
            Ok(usmpool_dma_buf { inner, _pool: pool })
        })
    }
}

/// Gives the number of segments. It is 1, unless the range spans granules on HIP.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_dma_buf_get_segment_count(
    dma_buf: *mut usmpool_dma_buf,
    out: *mut usize,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    unsafe { output(out, || Ok(get(dma_buf)?.inner.segments().len())) }
}

/// Describes a segment. They are in the order of their addresses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_dma_buf_get_segment(
    dma_buf: *mut usmpool_dma_buf,
    index: usize,
    out: *mut usmpool_dma_buf_segment,
) -> usmpool_result {
    let missing = || Failure::invalid(format_args!("there is no segment {index}"));
    // SAFETY: the crate's contract.
    unsafe {
        output_struct(out, || {
            get(dma_buf)?.inner.segments().get(index).map(Into::into).ok_or_else(missing)
        })
    }
}

/// Adds a reference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_dma_buf_retain(dma_buf: *mut usmpool_dma_buf) -> usmpool_result {
    handle::retain(dma_buf)
}

/// Drops a reference. Drop the last when the other device has finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_dma_buf_release(dma_buf: *mut usmpool_dma_buf) -> usmpool_result {
    handle::release(dma_buf)
}
