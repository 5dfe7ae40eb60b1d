//! The models.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use usmpool_providers::{MemoryKind, ProviderInfo};

use super::{check, spawn};
use crate::map::{self, NOT_LIVE, Owner, Role, SLOW, Span, SpanLayout};
use crate::thread::{self, Stopped};
use crate::{Pool, PoolParams};

const BASE: usize = 1 << 20;
/// Off the grid of the index, so that slabs keep their own words.
const SIZE: usize = 384;

/// Memory that loom reports a race on.
#[derive(Default)]
struct Data(UnsafeCell<u32>);

// SAFETY: loom checks every access.
unsafe impl Sync for Data {}

impl Data {
    fn add_one(&self) -> u32 {
        // SAFETY: as above.
        self.0.with_mut(|count| unsafe { (*count += 1, *count).1 })
    }
}

fn slab(pool: usize, base: usize, chunk_size: usize) -> &'static Span {
    let owner = Owner { pool, scope: pool as u64 };
    map::register(owner, SpanLayout { role: Role::Slab(0), base, chunk_size, chunks: 2 }).unwrap()
}

fn claim(found: Option<map::Candidate>) -> bool {
    found.is_some_and(|it| it.swap(SLOW, NOT_LIVE))
}

#[test]
fn of_two_frees_one_wins_and_gets_the_chunk_whole() {
    let model = || {
        let (span, contents) = (slab(1, BASE, SIZE), Arc::new(Data::default()));
        let found = span.candidate(BASE, 1).unwrap();
        let racers = [contents.clone(), contents.clone()]
            .map(|contents| spawn(move || claim(Some(found)).then(|| contents.add_one())));
        contents.add_one();
        found.chunk.activate(SLOW);
        let wins = racers.into_iter().filter_map(|racer| racer.join().unwrap()).count();
        assert_eq!(wins + usize::from(found.state() == SLOW), 1);
    };
    check(model, &[("map/chunk.rs", "activate", "Release")]);
}

#[test]
fn of_the_owner_threads_free_and_another_threads_one_wins() {
    let model = || {
        let info = ProviderInfo::new("model", MemoryKind::Device, 4096);
        // SAFETY: nothing touches the range. A model that fails cannot run the pool's destructor.
        let pool = unsafe { Pool::over_range(BASE, 1 << 17, info, PoolParams::TUNED) }.unwrap();
        let pool = Arc::new(ManuallyDrop::new(pool));
        let (block, theirs) = (pool.alloc(16 << 10, 0).unwrap(), pool.clone());
        // SAFETY: nothing uses the block.
        let other = spawn(move || unsafe { theirs.free(block) }.is_ok());
        // SAFETY: likewise.
        let has_won = unsafe { pool.id().free_cached(block) };
        assert_ne!(has_won, other.join().unwrap());
        drop(Arc::into_inner(pool).map(ManuallyDrop::into_inner));
    };
    let file = "thread/mod.rs";
    check(model, &[(file, "begin", "compiler_fence"), (file, "all", "on_all_threads")]);
}

#[test]
fn a_cache_has_one_user_while_its_thread_is_stopped() {
    let model = || {
        let (owner, cache) = (thread::registered(), Arc::new(Data::default()));
        let theirs = cache.clone();
        let drainer = spawn(move || (Stopped::all([owner].into_iter()), theirs.add_one()).1);
        (0..2).for_each(|_| _ = thread::exclusively(|_| cache.add_one()));
        drainer.join().unwrap();
        assert_eq!(cache.add_one(), 4);
    };
    let file = "thread/mod.rs";
    let needed = [
        (file, "begin", "compiler_fence"),
        (file, "begin", "key.load(Acquire)"),
        (file, "drop", "is_busy.store(false, Release)"),
        (file, "all", "on_all_threads"),
        (file, "resume", "Release"),
        (file, "wait_until_idle", "Acquire"),
    ];
    check(model, &needed);
}

#[test]
fn a_span_is_found_whole_or_not_at_all_and_its_neighbour_always() {
    let model = || {
        slab(1, BASE - SIZE, SIZE);
        let reader = spawn(move || {
            let pool_at = |address| map::find(address, |_| true).map(|(_, it)| (it.pool, it.scope));
            assert!(matches!(pool_at(BASE + 4 * SIZE), None | Some((2, 2))));
            assert_eq!(pool_at(BASE), Some((1, 1)));
        });
        slab(2, BASE + 4 * SIZE, SIZE);
        reader.join().unwrap();
    };
    check(model, &[]);
}

/// Runs `reader` on a slab while it is retired, and its descriptor and its words pass to one at `next`.
fn reuse_beside(chunk_size: usize, next: usize, reader: fn(&'static Span)) {
    let span = slab(1, BASE, chunk_size);
    let (first, reader) = (span.chunk(0).unwrap(), spawn(move || reader(span)));
    map::unregister(span);
    assert!(std::ptr::eq(slab(2, next, chunk_size), span));
    let second = span.chunk(0).unwrap();
    assert!(std::ptr::eq(first.word, second.word));
    second.activate(SLOW);
    reader.join().unwrap();
    assert!(claim(span.candidate(next, 2)));
}

#[test]
fn a_lookup_never_mixes_two_uses_of_a_descriptor() {
    let model = || {
        reuse_beside(SIZE, BASE + 2 * SIZE, |span| {
            let owner = span.owner_of(BASE).map(|owner| (owner.pool, owner.scope));
            assert!(matches!(owner, None | Some((1, 1))), "{owner:?}");
        });
    };
    let file = "map/span.rs";
    check(model, &[(file, "describe", "fence(Release)"), (file, "owner_of", "fence(Acquire)")]);
}

#[test]
fn a_stale_free_never_takes_a_chunk_of_a_descriptors_next_use() {
    let model =
        || reuse_beside(SIZE, BASE + 2 * SIZE, |span| assert!(!claim(span.candidate(BASE, 1))));
    check(model, &[]);
}

#[test]
fn a_stale_free_never_takes_a_chunk_of_a_leafs_next_use() {
    let model = || reuse_beside(512, BASE + (1 << 40), |_| assert!(!claim(map::lookup(BASE))));
    check(model, &[]);
}
