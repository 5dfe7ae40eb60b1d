//! Size classes: which class a request falls in, and how that class behaves.

#![forbid(unsafe_code)]

use std::sync::OnceLock;

use usmpool_providers::ProviderInfo;

use super::slabs::Slabs;
use crate::PoolParams;
use crate::map::{Role, SpanLayout};
use crate::params::MAX_SIZE;
use crate::util::{Headroom, LogBins, SpinLock, align_up};

/// A magazine holds at most this many bytes, and at most this many chunks.
const MAGAZINE_BYTES: usize = 256 << 10;
const MAGAZINE_CHUNKS: usize = 256;

/// The smallest sizes, in units of the smallest class, find their class in a table.
const TABLE_LEN: usize = 512;
/// The classes below this number can have magazines.
const NO_MAGAZINE: u8 = u8::MAX;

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
    /// Whether its slabs may come from the large-block pool.
    pub(super) is_carved: bool,
    pub(super) slabs: SpinLock<Slabs>,
}

impl Class {
    pub(super) fn layout(&self, base: usize) -> SpanLayout {
        SpanLayout {
            role: Role::Slab(self.number),
            base,
            chunk_size: self.size,
            chunks: self.chunks_per_slab,
        }
    }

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
/// per alignment, made on first use. The sets are numbered one after the other.
pub(crate) struct Classes {
    table: [u8; TABLE_LEN],
    unit_shift: u32,
    /// The alignment that every block has.
    pub(crate) alignment: usize,
    /// The largest request that classes serve.
    pub(crate) max_size: usize,
    plain: Box<[Class]>,
    /// Each for twice the alignment of the one before.
    aligned: [OnceLock<Box<[Class]>>; usize::BITS as usize],
    shape: Shape,
}

/// What decides the classes of a pool.
#[derive(Clone, Copy)]
struct Shape {
    bins: LogBins,
    count: usize,
    slab_min_size: usize,
    /// The most that the provider gives at once.
    longest: usize,
    slab_align: usize,
    capacity: usize,
    is_carved: bool,
    has_magazines: bool,
}

impl Classes {
    pub(crate) fn new(params: &PoolParams, info: &ProviderInfo, has_magazines: bool) -> Self {
        let unit = params.smallest_class(info);
        let padding = if info.cache_line > info.max_alignment { info.cache_line } else { 0 };
        let longest =
            info.max_allocation.min(MAX_SIZE).saturating_sub(padding) & !(info.min_page_size - 1);
        // The provider would round a slab up to whole pages, so all of them may as well hold chunks.
        let slab_min_size = align_up(params.slab_min_size.min(longest), info.min_page_size);
        // UMF's classes are powers of two and their midpoints. Finer ones waste at most a ninth.
        let (bins, reach, free_alignment) = match params.large_blocks {
            true => (LogBins::new(unit, 3), slab_min_size / 4, info.alignment.min(4096)),
            false => (LogBins::new(unit, 1), longest, info.alignment),
        };
        let max_size = params.max_poolable_size.min(bins.start(bins.bin(reach)));
        let shape = Shape {
            bins,
            count: max_size.checked_sub(1).map_or(0, |last| bins.bin(last) + 1),
            slab_min_size,
            longest,
            slab_align: free_alignment.max(info.cache_line),
            capacity: params.capacity,
            is_carved: params.large_blocks,
            has_magazines,
        };
        let plain = shape.classes(0);
        let class_of = |index: usize| match u8::try_from(bins.bin(index.saturating_mul(unit))) {
            Ok(class) if index < max_size / unit => class,
            _ => NO_MAGAZINE,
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

    /// The class number of a small request, or one that has no magazine.
    #[inline(always)]
    pub(super) fn quick_number(&self, size: usize, align: usize) -> Option<u8> {
        let is_aligned = align <= self.alignment && align & align.wrapping_sub(1) == 0;
        self.table.get(size.wrapping_sub(1) >> self.unit_shift).filter(|_| is_aligned).copied()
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
            let set = (align / self.shape.slab_align).ilog2();
            self.aligned[set as usize - 1].get_or_init(|| self.shape.classes(set))
        };
        set.get(self.shape.bins.bin(size - 1))
    }

    #[inline]
    pub(crate) fn by_number(&self, number: u32) -> Option<&Class> {
        let (number, count) = (number as usize, self.shape.count);
        self.plain.get(number).or_else(|| {
            self.aligned.get(number.checked_div(count)?.checked_sub(1)?)?.get()?.get(number % count)
        })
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

    fn classes(&self, set: u32) -> Box<[Class]> {
        Headroom::insist(2 * self.count * size_of::<Class>());
        let slab_align = self.slab_align << set;
        let room = self.longest.saturating_sub(if set == 0 { 0 } else { slab_align });
        let class = |index: usize| {
            let size = self.bins.start(index + 1);
            let slab_len = size.max(self.slab_min_size.min(room));
            let slab_len = self.fitted(slab_len, size).filter(|&it| it <= room).unwrap_or(slab_len);
            let chunks_per_slab = u32::try_from(slab_len / size).unwrap_or(u32::MAX);
            let is_chunked = chunks_per_slab > 1;
            // A cached one-chunk slab is an empty slab, and one thread's could not serve another.
            let number = set as usize * self.count + index;
            let is_cached = is_chunked && self.has_magazines && number < NO_MAGAZINE.into();
            let max_cached = (MAGAZINE_BYTES / size).clamp(2, MAGAZINE_CHUNKS);
            Class {
                number: number as u32,
                size,
                slab_len,
                slab_align,
                chunks_per_slab,
                keep: if is_chunked { 1 } else { self.capacity },
                max_cached: if is_cached { max_cached } else { 0 },
                is_carved: self.is_carved,
                slabs: SpinLock::default(),
            }
        };
        (0..self.count).map(class).take_while(|class| class.slab_len <= room).collect()
    }
}
