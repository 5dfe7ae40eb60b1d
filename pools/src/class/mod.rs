//! Size classes: which class a request falls in, and how that class behaves.

mod slabs;

use std::sync::OnceLock;

use usmpool_providers::ProviderInfo;

pub(crate) use slabs::{SlabMemory, SlabRecord, Slabs};

use crate::PoolParams;
use crate::cache::CACHED_CLASSES;
use crate::util::{Ladder, SpinLock, align_up};

/// No size, alignment or sum of the two overflows below this.
pub(crate) const MAX_SIZE: usize = 1 << (usize::BITS - 2);

/// A magazine holds at most this many bytes, and at most this many chunks.
const MAGAZINE_BYTES: usize = 256 << 10;
const MAGAZINE_CHUNKS: usize = 256;

/// The smallest sizes, in units of the smallest class, find their class in a table.
const TABLE_LEN: usize = 512;
const NOT_IN_TABLE: u8 = u8::MAX;

/// Blocks of one size.
#[repr(align(128))]
pub(crate) struct Class {
    pub(crate) number: u32,
    pub(crate) size: usize,
    pub(crate) slab_len: usize,
    pub(crate) slab_align: usize,
    pub(crate) chunks_per_slab: u32,
    /// How many empty slabs it keeps.
    pub(crate) keep: usize,
    /// How many chunks a thread may cache. 0 for a class with no magazines.
    pub(crate) max_cached: usize,
    /// Its slabs are closed to the fast path.
    pub(crate) is_watched: bool,
    pub(crate) slabs: SpinLock<Slabs>,
}

impl Class {
    /// Whether a slab holds more than one chunk.
    #[inline]
    pub(crate) fn is_chunked(&self) -> bool {
        self.chunks_per_slab > 1
    }
}

/// All classes of a pool.
///
/// A class is a multiple of any alignment that its requests were rounded to, so its chunks are as
/// aligned as its slabs. Requests for more than slabs have anyway go to a further set of classes
/// per alignment, made on first use.
pub(crate) struct Classes {
    table: [u8; TABLE_LEN],
    unit_shift: u32,
    /// The alignment that every block has.
    pub(crate) alignment: usize,
    /// The largest request that classes serve.
    pub(crate) max_size: usize,
    plain: Box<[Class]>,
    /// By the logarithm of the alignment.
    aligned: [OnceLock<Box<[Class]>>; usize::BITS as usize],
    shape: Shape,
}

/// What decides the classes of a pool.
#[derive(Clone, Copy)]
struct Shape {
    ladder: Ladder,
    count: usize,
    slab_min_size: usize,
    /// The most that the provider gives at once.
    longest: usize,
    slab_align: usize,
    capacity: usize,
    is_carved: bool,
    is_watched: bool,
}

impl Classes {
    pub(crate) fn new(params: &PoolParams, info: &ProviderInfo, is_watched: bool) -> Self {
        let unit = smallest_class(params, info);
        let padding = if info.cache_line > info.max_alignment { info.cache_line } else { 0 };
        let longest =
            info.max_allocation.min(MAX_SIZE).saturating_sub(padding) & !(info.min_page_size - 1);
        // The provider would round a slab up to whole pages, so all of them may as well hold chunks.
        let slab_min_size = align_up(params.slab_min_size.min(longest), info.min_page_size);
        // UMF's classes are powers of two and their midpoints. Finer ones waste at most a ninth.
        let (ladder, reach, free_alignment) = match params.large_blocks {
            true => (Ladder::new(unit, 3), slab_min_size / 4, info.alignment.min(4096)),
            false => (Ladder::new(unit, 1), longest, info.alignment),
        };
        let max_size = params.max_poolable_size.min(ladder.start(ladder.rung(reach)));
        let shape = Shape {
            ladder,
            count: max_size.checked_sub(1).map_or(0, |last| ladder.rung(last) + 1),
            slab_min_size,
            longest,
            slab_align: free_alignment.max(info.cache_line),
            capacity: params.capacity,
            is_carved: params.large_blocks,
            is_watched,
        };
        let plain = shape.classes(0, shape.slab_align);
        let class_of = |index: usize| match u8::try_from(ladder.rung(index.saturating_mul(unit))) {
            Ok(class) if index < max_size / unit && !is_watched => class,
            _ => NOT_IN_TABLE,
        };
        Self {
            table: std::array::from_fn(class_of),
            unit_shift: unit.ilog2(),
            alignment: unit.min(shape.slab_align),
            max_size,
            plain,
            aligned: [const { OnceLock::new() }; usize::BITS as usize],
            shape,
        }
    }

    /// The class number of a small size. For size 0 and for the rest, a number with no magazine.
    #[inline]
    pub(crate) fn quick_number(&self, size: usize) -> Option<usize> {
        self.table.get(size.wrapping_sub(1) >> self.unit_shift).map(|&class| usize::from(class))
    }

    /// The class for a valid request, unless it is too large for classes.
    #[inline]
    pub(crate) fn for_request(&self, size: usize, align: usize) -> Option<&Class> {
        let size = align_up(size, align);
        if size > self.max_size {
            return None;
        }
        let set = if align <= self.shape.slab_align {
            &self.plain
        } else {
            let set = align.ilog2();
            self.aligned[set as usize].get_or_init(|| self.shape.classes(set, align))
        };
        set.get(self.shape.ladder.rung(size - 1))
    }

    #[inline]
    pub(crate) fn by_number(&self, number: usize) -> Option<&Class> {
        let set = match number >> u16::BITS {
            0 => &self.plain,
            set => self.aligned.get(set)?.get()?,
        };
        set.get(usize::from(number as u16))
    }

    /// The plain classes in order, then the others.
    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = &Class> {
        self.plain.iter().chain(self.aligned.iter().filter_map(OnceLock::get).flatten())
    }
}

impl Shape {
    /// A carved slab can have any length, so it takes the first that leaves at most a 64th unused.
    fn fitted(&self, shortest: usize, size: usize) -> Option<usize> {
        let first = shortest.div_ceil(size);
        let longer = (first..first + 8).map(|chunks| align_up(chunks * size, self.slab_align));
        let mut lengths = std::iter::once(shortest).chain(longer);
        self.is_carved.then(|| lengths.find(|len| len % size <= len / 64))?
    }

    fn classes(&self, set: u32, slab_align: usize) -> Box<[Class]> {
        let room = self.longest.saturating_sub(if set == 0 { 0 } else { slab_align });
        let class = |index: usize| {
            let size = self.ladder.start(index + 1);
            let slab_len = size.max(self.slab_min_size.min(room));
            let slab_len = self.fitted(slab_len, size).filter(|&it| it <= room).unwrap_or(slab_len);
            let chunks_per_slab = u32::try_from(slab_len / size).unwrap_or(u32::MAX);
            let is_chunked = chunks_per_slab > 1;
            // A cached one-chunk slab is an empty slab, and one thread's could not serve another.
            let is_cached = is_chunked && set == 0 && index < CACHED_CLASSES;
            let max_cached = (MAGAZINE_BYTES / size).clamp(2, MAGAZINE_CHUNKS);
            Class {
                number: set << u16::BITS | index as u32,
                size,
                slab_len,
                slab_align,
                chunks_per_slab,
                keep: if is_chunked { 1 } else { self.capacity },
                max_cached: if is_cached { max_cached } else { 0 },
                is_watched: self.is_watched,
                slabs: SpinLock::default(),
            }
        };
        (0..self.count).map(class).take_while(|class| class.slab_len <= room).collect()
    }
}

/// The unit of all block sizes in a pool.
pub(crate) fn smallest_class(params: &PoolParams, info: &ProviderInfo) -> usize {
    params.min_bucket_size.max(info.cache_line).max(8)
}
