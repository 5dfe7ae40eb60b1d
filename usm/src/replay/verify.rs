//! Checks that live blocks stay apart and keep their tags.

use std::collections::BTreeMap;
use std::sync::Arc;

use usmpool_pools::Pool;
use usmpool_providers::{
    AddressSpace, Backend, ErrorKind, MemoryProvider, ProviderError, Transfer,
};

use super::Fault;
use super::blocks::Block;
use super::tags::{TAG_BYTES, Tag, pieces, tags};
use crate::{Error, Result, Stream};

/// 4 MiB.
const STAGING_PAGES: usize = 1024;

/// The way to a block's bytes.
enum Access<'a> {
    Cpu,
    /// A call for each tag. `sim` keeps what is written, so whole blocks would not fit in RAM.
    Sparse(&'a dyn Transfer),
    /// A call for each piece of a block, since one costs microseconds on a real driver.
    Staged(&'a dyn Transfer, &'a mut Vec<u8>),
}

pub(super) struct Verifier {
    provider: Arc<dyn MemoryProvider>,
    is_sparse: bool,
    staging: Vec<u8>,
    /// By address. Tags alone would miss a small block that lies between two of a large one's.
    live: BTreeMap<usize, Block>,
}

impl Verifier {
    pub(super) fn new(pool: &Pool, backend: &Arc<dyn Backend>) -> Result<Self> {
        let (provider, is_sparse) = (pool.provider().clone(), backend.name() == "sim");
        let mut verifier = Self { provider, is_sparse, staging: Vec::new(), live: BTreeMap::new() };
        verifier.access()?;
        Ok(verifier)
    }

    fn access(&mut self) -> Result<Access<'_>> {
        match self.provider.transfer() {
            _ if self.provider.info().address_space == AddressSpace::Host => Ok(Access::Cpu),
            Some(transfer) if self.is_sparse => Ok(Access::Sparse(transfer)),
            Some(transfer) => Ok(Access::Staged(transfer, &mut self.staging)),
            None => {
                let why = "cannot verify memory that the provider cannot copy";
                Err(ProviderError::new(ErrorKind::Unsupported, why).into())
            }
        }
    }

    /// Tags a new block, once the stream that it was allocated on has reached it.
    ///
    /// # Safety
    ///
    /// The block is a live one of this verifier's pool, and nothing else uses it.
    pub(super) unsafe fn tag(
        &mut self,
        block: &Block,
        stream: Option<&Stream>,
    ) -> std::result::Result<(), Fault> {
        let start = block.ptr.address();
        if let Some((&other_start, other)) =
            self.live.range(..=start + (block.size - 1)).next_back()
            && other_start + (other.size - 1) >= start
        {
            return Err(Fault::Overlap { other_line: other.line });
        }
        self.live.insert(start, *block);
        stream.map_or(Ok(()), Stream::synchronize)?;
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { self.access()?.write_tags(block) }.map_err(Error::from)?)
    }

    /// Checks the tags of a block that is about to be freed on `stream`. It then queues a fill over
    /// them there, which damages whoever gets the memory too early.
    ///
    /// # Safety
    ///
    /// As for [`tag`](Self::tag), which has succeeded for the block. It is freed next.
    pub(super) unsafe fn check(
        &mut self,
        block: &Block,
        stream: Option<&Stream>,
    ) -> std::result::Result<(), Fault> {
        self.live.remove(&block.ptr.address());
        // SAFETY: the caller's promise is the same.
        if let Some(offset) = unsafe { self.access()?.find_damage(block) }.map_err(Error::from)? {
            return Err(Fault::Overwritten { allocated_on: block.line, offset });
        }
        if let Some((stream, queue)) = stream.zip(stream.and_then(Stream::driver)) {
            // SAFETY: nothing else uses the block, and its free on this stream waits for the fill.
            let queued = unsafe { queue.fill(block.ptr.address(), block.size, &[0]) };
            // After an error a part of it may be queued, and the free will not be on this stream.
            queued.inspect_err(|_| _ = stream.record_use(block.ptr)).map_err(Error::from)?;
        }
        Ok(())
    }
}

/// Both methods need the block to be live, and used by nothing else.
impl Access<'_> {
    unsafe fn write_tags(&mut self, block: &Block) -> usmpool_providers::Result<()> {
        let at = |offset| block.ptr.offset(offset);
        pieces(block, STAGING_PAGES).try_for_each(|piece| {
            let mut tags = tags(block, piece.clone());
            match self {
                Self::Cpu => {
                    for tag in tags {
                        let (dst, bytes) = (at(tag.offset).as_ptr::<u8>(), tag.bytes());
                        // SAFETY: the CPU can reach the block, and the tag lies inside it.
                        unsafe { dst.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
                    }
                    Ok(())
                }
                Self::Sparse(transfer) => tags.try_for_each(|tag| {
                    // SAFETY: the tag lies inside the block.
                    unsafe { transfer.write(at(tag.offset).address(), tag.bytes()) }
                }),
                Self::Staged(transfer, staging) => {
                    let staged = front(staging, piece.len());
                    for tag in tags {
                        let bytes = tag.bytes();
                        staged[tag.offset - piece.start..][..bytes.len()].copy_from_slice(bytes);
                    }
                    // SAFETY: the piece lies inside the block.
                    unsafe { transfer.write(at(piece.start).address(), staged) }
                }
            }
        })
    }

    /// The offset of the first tag that is not as it was written.
    unsafe fn find_damage(&mut self, block: &Block) -> usmpool_providers::Result<Option<usize>> {
        let at = |offset| block.ptr.offset(offset);
        let mut word = [0; TAG_BYTES];
        for piece in pieces(block, STAGING_PAGES) {
            if let Self::Staged(transfer, staging) = self {
                // SAFETY: the piece lies inside the block, and all of it was written.
                unsafe { transfer.read(front(staging, piece.len()), at(piece.start).address()) }?;
            }
            for tag @ Tag { offset, .. } in tags(block, piece.clone()) {
                let len = tag.bytes().len();
                let found = match self {
                    // SAFETY: the CPU can reach the block, and the tag was written inside it.
                    Self::Cpu => unsafe { std::slice::from_raw_parts(at(offset).as_ptr(), len) },
                    Self::Sparse(transfer) => {
                        // SAFETY: the tag was written inside the block.
                        unsafe { transfer.read(&mut word[..len], at(offset).address()) }?;
                        &word[..len]
                    }
                    Self::Staged(_, staging) => &staging[offset - piece.start..][..len],
                };
                if found != tag.bytes() {
                    return Ok(Some(offset));
                }
            }
        }
        Ok(None)
    }
}

fn front(staging: &mut Vec<u8>, len: usize) -> &mut [u8] {
    staging.resize(staging.len().max(len), 0);
    &mut staging[..len]
}
