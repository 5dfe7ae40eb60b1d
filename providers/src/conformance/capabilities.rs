//! Purge, split and merge, virtual memory, and hints.

use super::subject::{Span, Subject};
use super::tally::{Step, Stop, ensure, offered};
use crate::traits::{Advice, Granule, Placement, PurgeMode, StreamOrder, Streams, VirtualMemory};

/// A whole number of the provider's pages and of any OS's, of which three fit in one allocation.
fn third(subject: &Subject<'_>) -> Step<usize> {
    let page = subject.info.min_page_size;
    let fitting = [page.max(64 << 10), page].into_iter();
    let mut fitting = fitting.filter(|len| *len <= subject.info.max_allocation / 3);
    fitting.next().ok_or_else(|| Stop::Skip("no allocation has three pages".to_owned()))
}

pub(super) fn purge(subject: &Subject<'_>) -> Step {
    let purge = offered(subject.provider.purge())?;
    let third = third(subject)?;
    let (span, mut model) = subject.alloc_noise(3 * third, 0)?;
    let middle = span.part(third, third);
    for (seed, mode) in [(1, PurgeMode::Forced), (2, PurgeMode::Lazy)] {
        // SAFETY: the pages lie inside the span.
        unsafe { purge.purge(middle.address, middle.len, mode) }?;
        model[third..2 * third].copy_from_slice(&subject.scribble(middle, seed)?);
        subject.expect(span, &model, "after purging and rewriting the middle")?;
    }
    Ok(())
}

pub(super) fn split_merge(subject: &Subject<'_>) -> Step {
    let cutter = offered(subject.provider.split_merge())?;
    let third = third(subject)?;
    let whole = subject.alloc(3 * third, 0)?;
    let model = subject.scribble(Span::from(whole), 0)?;
    let split = |block, first_len| -> Step<_> {
        // SAFETY: only live allocations are passed.
        let (low, high) = unsafe { cutter.split(block, first_len) }?;
        subject.forget(block);
        let found = [low, high].map(|part| (part.address, part.len));
        let expected =
            [(block.address, first_len), (block.address + first_len, block.len - first_len)];
        ensure!(found == expected, "split gave {found:x?}, not {expected:x?}");
        Ok((subject.accept(low, 0, 0)?, subject.accept(high, 0, 0)?))
    };

    for first_len in [0, whole.len] {
        // SAFETY: the allocation is live.
        if unsafe { cutter.split(whole, first_len) }.is_ok() {
            subject.forget(whole);
            return Err(Stop::Fail(format!("{} bytes were split at {first_len}", whole.len)));
        }
    }
    let (first, rest) = split(whole, third)?;
    let (second, last) = split(rest, third)?;
    for (low, high) in [(first, last), (second, first)] {
        // SAFETY: both are live.
        if unsafe { cutter.merge(low, high) }.is_ok() {
            subject.abandon_all();
            return Err(Stop::Fail("merged two allocations that do not adjoin".to_owned()));
        }
    }
    // SAFETY: both are live.
    let merged = unsafe { cutter.merge(first, second) }?;
    subject.forget(first);
    subject.forget(second);
    ensure!((merged.address, merged.len) == (whole.address, 2 * third), "merge gave {merged:x?}");
    subject.accept(merged, 0, 0)?;
    subject.expect(Span::from(merged), &model[..2 * third], "after splitting and merging")?;
    subject.free(merged)?;
    subject.expect(Span::from(last), &model[2 * third..], "after freeing the other part")
}

/// A reservation and its granules, each with the address where it is mapped.
struct Reservation<'a> {
    memory: &'a dyn VirtualMemory,
    reservation: Span,
    granules: Vec<(Granule, Option<usize>)>,
    /// The index of each one's granule, and its address.
    aliases: Vec<(usize, usize)>,
}

impl Reservation<'_> {
    /// Maps a mapped granule at a free offset too.
    fn alias(&mut self, index: usize, offset: usize) -> Step {
        let address = self.reservation.address + offset;
        // SAFETY: the range is reserved and free, and `unalias` comes before the granule's unmapping.
        unsafe { offered(self.memory.aliasing())?.map_alias(&self.granules[index].0, address) }?;
        self.aliases.push((index, address));
        Ok(())
    }

    fn unalias(&mut self) -> Step {
        while let Some((index, address)) = self.aliases.pop() {
            let aliasing = offered(self.memory.aliasing())?;
            // SAFETY: it is mapped there, and no work is queued.
            unsafe { aliasing.unmap_alias(&self.granules[index].0, address) }?;
        }
        Ok(())
    }

    fn create(&mut self, len: usize) -> Step<usize> {
        let granule = self.memory.create(len)?;
        let given = granule.len;
        self.granules.push((granule, None));
        ensure!(given == len, "asked for a granule of {len} bytes and got {given}");
        Ok(self.granules.len() - 1)
    }

    /// Moves a granule to a free offset, or out of the reservation.
    fn place(&mut self, index: usize, offset: Option<usize>) -> Step {
        let (granule, mapped_at) = &mut self.granules[index];
        if let Some(address) = *mapped_at {
            // SAFETY: it is mapped there, and no work is queued.
            unsafe { self.memory.unmap(granule, address) }?;
            *mapped_at = None;
        }
        if let Some(address) = offset.map(|offset| self.reservation.address + offset) {
            // SAFETY: it is unmapped, and the range is reserved and free.
            unsafe { self.memory.map(granule, address) }?;
            *mapped_at = Some(address);
        }
        Ok(())
    }

    fn dismantle(mut self) -> Step {
        self.unalias()?;
        for index in 0..self.granules.len() {
            self.place(index, None)?;
            // SAFETY: it is unmapped, and not used again.
            unsafe { self.memory.release(&self.granules[index].0) }?;
        }
        // SAFETY: nothing is mapped in the reservation any more.
        Ok(unsafe { self.memory.unreserve(self.reservation.address, self.reservation.len) }?)
    }
}

pub(super) fn virtual_memory(subject: &Subject<'_>) -> Step {
    with_reservation(subject, |reserved, unit| move_granules(subject, reserved, unit))
}

pub(super) fn aliasing(subject: &Subject<'_>, streams: Option<(&dyn Streams, usize)>) -> Step {
    offered(offered(subject.provider.virtual_memory())?.aliasing())?;
    with_reservation(subject, |reserved, unit| {
        // Two granules, and then both again in the other order.
        let range = reserved.reservation;
        for index in 0..2 {
            reserved.create(unit)?;
            reserved.place(index, Some(index * unit))?;
            reserved.alias(index, (3 - index) * unit)?;
        }
        let (homes, view) = (range.part(0, 2 * unit), range.part(2 * unit, 2 * unit));
        let mut model = subject.scribble(homes, 1)?;
        model.rotate_left(unit);
        subject.expect(view, &model, "through second mappings")?;
        model = subject.scribble(view, 2)?;
        model.rotate_left(unit);
        subject.expect(homes, &model, "after a write through second mappings")?;

        if let Some((streams, device)) = streams {
            let (stream, half) = (streams.create_stream(device, StreamOrder::InOrder)?, unit / 2);
            // SAFETY: the ranges are mapped, and the two of the copy are in different granules.
            let queued = unsafe {
                let filled = stream.fill(homes.address, half, &[0x5a]);
                filled.and_then(|()| stream.copy(view.address, view.address + unit, half))
            };
            stream.synchronize().and(queued)?;
            [0, unit].into_iter().for_each(|at| model[at..at + half].fill(0x5a));
            subject.expect(homes, &model, "after a fill and a copy in stream order")?;
        }
        reserved.unalias()?;
        subject.expect(homes, &model, "after unmapping the second mappings")
    })
}

/// Runs `step` with an empty reservation and the granularity.
fn with_reservation(
    subject: &Subject<'_>,
    step: impl FnOnce(&mut Reservation<'_>, usize) -> Step,
) -> Step {
    let memory = offered(subject.provider.virtual_memory())?;
    let unit = memory.granularity();
    ensure!(unit.is_power_of_two(), "the granularity {unit} is not a power of two");
    if unit > subject.info.max_allocation {
        return Err(Stop::Skip("a granule is more than the largest allocation".to_owned()));
    }
    let len = unit.saturating_mul(64);
    let reservation = Span { address: memory.reserve(len)?, len };
    let mut reserved =
        Reservation { memory, reservation, granules: Vec::new(), aliases: Vec::new() };
    let result = step(&mut reserved, unit);
    reserved.dismantle().and(result)
}

fn move_granules(subject: &Subject<'_>, reserved: &mut Reservation<'_>, unit: usize) -> Step {
    let range = reserved.reservation;
    ensure!(range.address.is_multiple_of(unit), "{:#x} is not aligned to {unit}", range.address);
    ensure!(reserved.memory.reserve(0).is_err(), "0 addresses were reserved");
    ensure!(reserved.memory.create(0).is_err(), "a granule of 0 bytes was created");

    let fixed_len = if subject.info.max_allocation / 2 >= unit { 2 * unit } else { unit };
    let (moving, fixed) = (reserved.create(unit)?, reserved.create(fixed_len)?);
    reserved.place(moving, Some(0))?;
    reserved.place(fixed, Some(unit))?;
    let both = range.part(0, unit + fixed_len);
    let before = subject.scribble(both, 1)?;
    subject.expect(both, &before, "in two adjacent granules")?;

    reserved.place(moving, Some(unit + fixed_len))?;
    let moved = subject.scribble(range.part(unit + fixed_len, unit), 2)?;
    let after = [&before[unit..], &moved].concat();
    subject.expect(range.part(unit, after.len()), &after, "after moving a granule")?;

    let fresh = reserved.create(unit)?;
    reserved.place(fresh, Some(0))?;
    let all = [subject.scribble(range.part(0, unit), 3)?, after].concat();
    subject.expect(range.part(0, all.len()), &all, "after mapping where a granule had been")
}

pub(super) fn hints(subject: &Subject<'_>) -> Step {
    let hints = offered(subject.provider.hints())?;
    let (span, model) = subject.alloc_noise(256 << 10, 0)?;
    let Span { address, len } = span.part(span.len / 4 + 1, span.len / 2);
    let mut supported = false;
    for to in [Placement::Device, Placement::Host] {
        // SAFETY: the range lies inside the span.
        let result = unsafe { hints.prefetch(address, len, to) };
        supported |= subject.optional(&format!("prefetch to {to:?}"), result)?.is_some();
        subject.expect(span, &model, "after a prefetch")?;
    }
    for advice in [
        Advice::ReadMostly,
        Advice::ClearReadMostly,
        Advice::PreferDevice,
        Advice::PreferHost,
        Advice::ClearPreference,
        Advice::AccessedByDevice,
        Advice::ClearAccessedByDevice,
    ] {
        // SAFETY: the range lies inside the span.
        let result = unsafe { hints.advise(address, len, advice) };
        supported |= subject.optional(&format!("{advice:?}"), result)?.is_some();
        subject.expect(span, &model, "after advice")?;
    }
    if supported { Ok(()) } else { Err(Stop::Skip("no hint is supported".to_owned())) }
}
