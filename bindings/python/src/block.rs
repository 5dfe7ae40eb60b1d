//! A buffer's memory, which its exports share. It holds no Python object, so any thread may drop it.
//!
//! Python code can race on the bytes, as it can with any buffer. They are only ever copied.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use usmpool::{Error, Memory, Result, Stream, UsmAllocator, UsmBlock, UsmPtr};

use crate::source::SharedSource;

pub(crate) struct Block {
    block: UsmBlock,
    pub(crate) source: SharedSource,
    pub(crate) is_on_host: bool,
    len: usize,
    /// Whether a CUDA or HIP consumer has had its address.
    is_lent: AtomicBool,
}

impl Block {
    pub(crate) fn new(
        source: &SharedSource,
        memory: Memory,
        len: usize,
        align: usize,
    ) -> Result<Arc<Self>> {
        let block = UsmBlock::new(source.pool(), memory, len.max(1), align)?;
        let is_on_host = UsmAllocator::new(source.pool(), memory).is_ok();
        Ok(Arc::new(Self { block, source: source.clone(), is_on_host, len, is_lent: false.into() }))
    }

    pub(crate) fn ptr(&self) -> UsmPtr {
        self.block.ptr()
    }

    pub(crate) fn memory(&self) -> Memory {
        self.block.memory()
    }

    /// Makes its reuse wait for the default stream, and for `stream` if that is known to last.
    pub(crate) fn lend_to_gpu(&self, stream: Option<usize>) -> Result<()> {
        self.default_stream()?.record_use(self.ptr())?;
        self.is_lent.store(true, Relaxed);
        let known = stream.map(|handle| self.source.known_streams(handle)).unwrap_or_default();
        known.iter().try_for_each(|stream| stream.record_use(self.ptr()))
    }

    fn default_stream(&self) -> Result<Stream> {
        self.source.default_stream(self.memory().device_number().unwrap_or(0))
    }

    /// The start of a range, once the kernels that the default stream covers are done with it.
    fn settled(&self, offset: usize, len: usize) -> Result<UsmPtr> {
        self.check_range(offset, len)?;
        if self.is_lent.load(Relaxed) {
            self.default_stream()?.synchronize()?;
        }
        // An empty range may start at the end, which is in no block.
        Ok(if len == 0 { self.ptr() } else { self.ptr().offset(offset) })
    }

    pub(crate) fn check_range(&self, offset: usize, len: usize) -> Result<()> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len => Ok(()),
            _ => Err(Error::OutOfRange { offset, len, size: self.len }),
        }
    }

    pub(crate) fn zero(&self) -> Result<()> {
        // SAFETY: the range is this block's.
        unsafe { self.source.context.fill(self.settled(0, self.len)?, self.len, &[0]) }
    }

    pub(crate) fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let (start, from) = (self.settled(offset, data.len())?, data.as_ptr().addr());
        let overlaps = start.address().abs_diff(from) < data.len();
        let detached = overlaps.then(|| data.to_vec());
        // SAFETY: the range is this block's, and apart from the source.
        unsafe { self.source.context.write(start, detached.as_deref().unwrap_or(data)) }
    }

    pub(crate) fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        // SAFETY: the range is this block's.
        unsafe { self.source.context.read(into, self.settled(offset, into.len())?) }
    }

    pub(crate) fn copy_to(&self, memory: Memory) -> Result<Arc<Self>> {
        let copy = Self::new(&self.source, memory, self.len, 0)?;
        // SAFETY: the ranges are the two blocks'.
        unsafe { self.source.context.copy(copy.ptr(), self.settled(0, self.len)?, self.len) }?;
        Ok(copy)
    }
}
