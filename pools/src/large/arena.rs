//! The large-block pool's state: placement, regions and idle bytes, kept in step. No provider call.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use slab::Slab;
use usmpool_providers::{Granule, ProviderError};

use super::best_fit::{BestFit, Fit, Node, State, Zone, start_within};
use super::granules::Eligible;
use super::locked::Newest;
use super::region::{Backing, Region, Starts};
use super::repeats::RepeatDetector;
use super::{NodeKey, Placed, Request};
use crate::map::Span;
use crate::util::Headroom;
use crate::{IdleLimit, PoolError, thread};

/// A slot of a region with virtual memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slot {
    pub(super) region: usize,
    pub(super) number: usize,
    pub(super) address: usize,
}

/// Wholly free memory that has been taken out of the arena.
pub(super) enum Idle {
    /// Still mapped in its slot.
    Granule(Granule, Slot),
    Region(Box<Region>),
}

#[derive(Default)]
pub(super) struct Arena {
    pub(super) best_fit: BestFit,
    pub(super) regions: Slab<Region>,
    pub(super) repeats: RepeatDetector,
    pub(super) newest: Option<Newest>,
    pub(super) live_blocks: usize,
    /// Written only under the arena's lock, and read without it.
    pub(super) live_bytes: Arc<AtomicUsize>,
    /// Wholly free granules and segments.
    pub(super) idle: usize,
    /// The part of `idle` that counts against the idle limit.
    pub(super) charged: usize,
    /// The slots that the provider is mapping or unmapping, each with the thread that has asked.
    in_transit: Vec<(Slot, u32)>,
}

impl Arena {
    /// Lets the repeat detector see a request, once.
    #[inline(always)]
    pub(super) fn observe(&mut self, request: Request) {
        self.repeats.observe(request.size, self.live_bytes.load(Relaxed));
    }

    /// The best fit, if it has memory behind it.
    #[inline]
    pub(super) fn backed_fit(&self, request: Request) -> Option<Fit> {
        let fit = self.best_fit.find(request.zone, request.size, request.align)?;
        self.region_of(fit.hole).is_backed(&(fit.start..fit.start + request.size)).then_some(fit)
    }

    /// Takes the best fit out of its hole, if it has memory behind it.
    #[inline(never)]
    pub(super) fn hold_backed_fit(&mut self, request: Request) -> Option<NodeKey> {
        let fit = self.best_fit.find(request.zone, request.size, request.align)?;
        let region = &mut self.regions[self.best_fit.nodes[fit.hole].region as usize];
        let block = fit.start..fit.start + request.size;
        self.idle -= region.claim_if_backed(&block, self.repeats.run())?;
        Some(self.best_fit.carve(fit, request.size))
    }

    #[inline]
    pub(super) fn region_of(&self, node: NodeKey) -> &Region {
        &self.regions[self.best_fit.nodes[node].region as usize]
    }

    /// Takes the range of a fit out of its hole, whether or not it is backed.
    #[inline]
    pub(super) fn hold(&mut self, fit: Fit, size: usize) -> NodeKey {
        let key = self.best_fit.carve(fit, size);
        let node = &self.best_fit.nodes[key];
        self.idle -= self.regions[node.region as usize].claim(&node.range(), self.repeats.run());
        key
    }

    /// Completes a request whose node is held and backed.
    #[inline(always)]
    pub(super) fn deliver(&mut self, key: NodeKey, is_block: bool) -> Placed {
        let node = &mut self.best_fit.nodes[key];
        if is_block {
            node.state = State::Live;
            self.regions[node.region as usize].starts.insert(node.start, key);
            self.live_blocks += 1;
            self.live_bytes.store(self.live_bytes.load(Relaxed) + node.len, Relaxed);
        }
        Placed { node: key, address: node.start, len: node.len }
    }

    /// Turns a live block into a held node.
    #[inline(always)]
    pub(super) fn retire(&mut self, key: NodeKey) -> Placed {
        let node = &mut self.best_fit.nodes[key];
        node.state = State::Held;
        self.regions[node.region as usize].starts.remove(node.start);
        self.live_blocks -= 1;
        self.live_bytes.store(self.live_bytes.load(Relaxed) - node.len, Relaxed);
        Placed { node: key, address: node.start, len: node.len }
    }

    /// Frees a held node, and returns the hole that it becomes part of.
    #[inline(never)]
    pub(super) fn release(&mut self, key: NodeKey) -> NodeKey {
        let node = &self.best_fit.nodes[key];
        let (block, region) = (node.range(), &mut self.regions[node.region as usize]);
        let hole = self.best_fit.release(key);
        self.idle += region.vacate(&block, &self.best_fit.nodes[hole].range());
        hole
    }

    /// The block that a free of `address` means, and its state.
    #[inline(always)]
    pub(super) fn block_starting_at(
        &self,
        span: &Span,
        address: usize,
    ) -> Result<(NodeKey, State), PoolError> {
        let guess = self.regions.get(span.record()).and_then(|it| it.starts.guess(address));
        if let Some(key) = guess
            && self
                .best_fit
                .nodes
                .get(key)
                .is_some_and(|it| it.start == address && it.state == State::Live)
        {
            return Ok((key, State::Live));
        }
        self.search_block(span, address)
    }

    #[cold]
    fn search_block(&self, span: &Span, address: usize) -> Result<(NodeKey, State), PoolError> {
        match self.live_block(span, address) {
            Some((key, node)) if node.start == address => Ok((key, node.state)),
            other => Err(PoolError::bad_free(address, other.map(|(_, node)| node.start))),
        }
    }

    /// The live block that holds `address`, in the region that `span` described a moment ago.
    #[inline]
    pub(super) fn live_block(&self, span: &Span, address: usize) -> Option<(NodeKey, &Node)> {
        let region = self.regions.get(span.record()).filter(|it| it.range.contains(&address))?;
        let mut key = region.starts.at_or_before(address)?;
        if self.best_fit.nodes[key].start > address {
            key = region.starts.before(address)?;
        }
        Some((key, &self.best_fit.nodes[key])).filter(|(_, node)| node.range().contains(&address))
    }

    /// Brings the idle limit's charge in line with `idle`. Returns whether the limit allows that.
    #[inline(always)]
    pub(super) fn charge(&mut self, limit: &IdleLimit) -> bool {
        match self.idle.checked_sub(self.charged) {
            Some(0) => {}
            Some(more) if !limit.try_charge(more) => return false,
            Some(_) => {}
            None => limit.refund(self.charged - self.idle),
        }
        self.charged = self.idle;
        true
    }

    /// Adds a region, and returns the hole that it is. Blocks are at least `cell` bytes long.
    pub(super) fn add_region(
        &mut self,
        span: &'static Span,
        backing: Backing,
        zone: Zone,
        cell: usize,
    ) -> NodeKey {
        let range = span.range();
        if let Backing::Segment(segment) = &backing {
            self.idle += segment.extent.reserved();
        }
        let entry = self.regions.vacant_entry();
        span.set_record(entry.key());
        let lowest_node = self.best_fit.add_region(entry.key(), zone, range.clone());
        let starts = Starts::new(range.start, cell);
        entry.insert(Region { span, range, backing, lowest_node, starts });
        lowest_node
    }

    /// Takes out a granule of `width` if there is one, else a segment, else any granule.
    pub(super) fn take_idle(&mut self, which: Eligible, width: Option<usize>) -> Option<Idle> {
        let is_idle_segment = |region: &Region| matches!(&region.backing, Backing::Segment(it) if it.is_eligible(which));
        width
            .and_then(|_| self.take_granule(which, width))
            .or_else(|| self.take_region(is_idle_segment))
            .or_else(|| self.take_granule(which, None))
    }

    /// Makes room for a held node in its region's index of blocks, or else releases it.
    #[inline(always)]
    pub(super) fn index_or_release(&mut self, key: NodeKey) -> Result<(), ProviderError> {
        let node = &self.best_fit.nodes[key];
        let outcome = self.regions[node.region as usize].starts.make_room(node.start);
        outcome.inspect_err(|_| {
            std::hint::cold_path();
            self.release(key);
        })
    }

    /// Takes out an address range with no block and no granule.
    pub(super) fn take_bare_range(&mut self) -> Option<Idle> {
        let is_bare = |it: &Region| matches!(&it.backing, Backing::Granules(it) if it.is_bare());
        self.take_region(is_bare)
    }

    fn take_granule(&mut self, which: Eligible, width: Option<usize>) -> Option<Idle> {
        let (granule, slot) = self.regions.iter_mut().rev().find_map(|(region, it)| {
            let granules = it.granules_mut()?;
            let (number, granule) = granules.take_idle(which, width)?;
            Some((granule, Slot { region, number, address: granules.addresses(number).start }))
        })?;
        self.idle -= granule.len;
        self.begin_transit(slot);
        Some(Idle::Granule(granule, slot))
    }

    fn take_region(&mut self, is_wanted: impl Fn(&Region) -> bool) -> Option<Idle> {
        let (key, _) = self.regions.iter().rfind(|&(key, region)| {
            let node = &self.best_fit.nodes[region.lowest_node];
            let is_settled = self.in_transit.iter().all(|(slot, _)| slot.region != key);
            node.state == State::Hole
                && node.range() == region.range
                && is_settled
                && is_wanted(region)
        })?;
        let region = self.regions.remove(key);
        self.best_fit.remove_region(region.lowest_node);
        if let Backing::Segment(segment) = &region.backing {
            self.idle -= segment.extent.reserved();
        }
        Some(Idle::Region(Box::new(region)))
    }

    /// The thread for which the provider is mapping or unmapping `slot`.
    pub(super) fn mover_of(&self, slot: Slot) -> Option<u32> {
        self.in_transit.iter().find(|(known, _)| *known == slot).map(|(_, thread)| *thread)
    }

    pub(super) fn begin_transit(&mut self, slot: Slot) {
        Headroom::push(&mut self.in_transit, (slot, thread::current().index));
    }

    /// `mapped` is what the slot holds now.
    pub(super) fn end_transit(&mut self, slot: Slot, mapped: Option<Granule>) {
        self.in_transit.retain(|(known, _)| *known != slot);
        if let (Some(granules), Some(granule)) = (self.regions[slot.region].granules_mut(), mapped)
        {
            self.idle += granules.install(slot.number, granule);
        }
    }

    /// Searches every hole of every zone for room that has memory behind it.
    pub(super) fn find_backed(&self, request: Request) -> Option<Fit> {
        let fits = self.backed_runs().filter_map(|(hole, run)| {
            let len = run.len();
            start_within(run, request.size, request.align).map(|start| (len, Fit { hole, start }))
        });
        fits.min_by_key(|(len, _)| *len).map(|(_, fit)| fit)
    }

    pub(super) fn largest_free_block(&self) -> usize {
        self.backed_runs().map(|(_, run)| run.len()).max().unwrap_or(0)
    }

    fn backed_runs(&self) -> impl Iterator<Item = (NodeKey, Range<usize>)> {
        self.best_fit.holes().flat_map(|(key, hole)| {
            self.region_of(key).backed_runs(hole.range()).into_iter().map(move |run| (key, run))
        })
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let regions: usize = self.regions.iter().map(|(_, region)| region.heap_bytes()).sum();
        let table = self.regions.capacity() * size_of::<Region>();
        self.best_fit.heap_bytes() + self.repeats.heap_bytes() + regions + table
    }
}
