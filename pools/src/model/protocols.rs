//! The models.

use std::sync::Arc;

use loom::cell::UnsafeCell;

use super::os::thread_word;
use super::{check, spawn};
use crate::cache::PerThread;
use crate::map::{self, Fate, Keeper, Owner, Role, Span};

const BASE: usize = 1 << 20;
const SIZE: usize = 512;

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
    map::register(owner, Role::Slab(0), base, chunk_size, 2).unwrap()
}

/// A cache for thread 0, which is the calling one.
fn own_cache() -> Arc<PerThread<Data>> {
    thread_word::set(0);
    let caches = Arc::new(PerThread::new());
    caches.with(|_| Data::default(), |_| ());
    caches
}

#[test]
fn of_two_frees_one_wins_and_gets_the_chunk_whole() {
    let model = || {
        let (span, contents) = (slab(1, BASE, SIZE), Arc::new(Data::default()));
        let racers = [contents.clone(), contents.clone()].map(|contents| {
            spawn(move || span.candidate(BASE).unwrap().claim().map(|_| contents.add_one()))
        });
        contents.add_one();
        span.chunk(0).activate();
        let wins = racers.into_iter().filter_map(|racer| racer.join().unwrap()).count();
        let is_live = span.candidate(BASE).unwrap().is_live();
        assert_eq!(wins + usize::from(is_live), 1);
    };
    check(model, &[("map/chunk.rs", "set", "Release"), ("map/chunk.rs", "swap", "AcqRel")]);
}

#[test]
fn of_a_keepers_free_and_another_threads_one_wins() {
    let model = || {
        let (span, caches) = (slab(1, BASE, SIZE), own_cache());
        span.set_keeper(Keeper::thread(0));
        span.chunk(0).activate();
        let (candidate, theirs) = (span.candidate(BASE).unwrap(), caches.clone());
        let other = spawn(move || {
            theirs.with_other(0, |_| span.set_keeper(Keeper::SHARED));
            candidate.claim().is_some()
        });
        let claim =
            |_: &mut Data, thread| candidate.claim_from_cache(Keeper::thread(thread), Fate::Free);
        // SAFETY: the closure touches only the chunk.
        let has_won = unsafe { caches.try_with(claim) }.is_some();
        let wins = usize::from(has_won) + usize::from(other.join().unwrap());
        assert_eq!(wins, 1);
    };
    let file = "cache/per_thread.rs";
    check(model, &[(file, "try_with", "compiler_fence"), (file, "with_other", "on_all_threads")]);
}

#[test]
fn a_cache_has_one_user_while_it_is_drained() {
    let model = || {
        let caches = own_cache();
        let theirs = caches.clone();
        let drainer =
            spawn(move || theirs.with_all(|all| all.iter().for_each(|it| _ = it.add_one())));
        for _ in 0..2 {
            // SAFETY: the closure touches only the value that it is given.
            let quickly = unsafe { caches.try_with(|it, _| Some(it.add_one())) };
            quickly.or_else(|| caches.with(|_| unreachable!(), |it| it.add_one())).unwrap();
        }
        drainer.join().unwrap();
        assert_eq!(caches.with(|_| unreachable!(), |it| it.add_one()), Some(4));
    };
    let file = "cache/per_thread.rs";
    let needed = [
        (file, "try_with", "compiler_fence"),
        (file, "try_with", "stop.load(Acquire)"),
        (file, "try_with", "busy.store(false, Release)"),
        (file, "with_all", "on_all_threads"),
        (file, "with_all", "Release"),
        (file, "wait_until_idle", "Acquire"),
    ];
    check(model, &needed);
}

#[test]
fn a_span_is_found_whole_or_not_at_all_and_its_neighbour_always() {
    let model = || {
        let neighbour = slab(1, BASE - SIZE, SIZE);
        let reader = spawn(move || {
            let seen = map::probe(BASE + 4 * SIZE)
                .filter(|it| it.is_entry() && !std::ptr::eq(*it, neighbour));
            if let Some(span) = seen {
                assert_eq!(span.owner_of(BASE + 4 * SIZE).map(|owner| owner.pool), Some(2));
            }
            assert_eq!(map::find(BASE, |_| true).map(|(_, owner)| owner.pool), Some(1));
        });
        slab(2, BASE + 4 * SIZE, SIZE);
        reader.join().unwrap();
    };
    let file = "map/static_ref.rs";
    check(model, &[(file, "store", "Release"), (file, "load", "Acquire")]);
}

/// Runs `reader` on a descriptor while it is retired and used again, for other addresses.
fn reuse_beside(reader: fn(&'static Span)) -> &'static Span {
    let span = slab(1, BASE, SIZE);
    let reader = spawn(move || reader(span));
    map::unregister(span);
    assert!(std::ptr::eq(slab(2, BASE + 2 * SIZE, 2 * SIZE), span));
    span.chunk(0).activate();
    reader.join().unwrap();
    span
}

#[test]
fn a_lookup_never_mixes_two_uses_of_a_descriptor() {
    let model = || {
        reuse_beside(|span| {
            let owner = span.owner_of(BASE).map(|owner| (owner.pool, owner.scope));
            assert!(matches!(owner, None | Some((1, 1))), "{owner:?}");
        });
    };
    let file = "map/span.rs";
    check(model, &[(file, "describe", "fence(Release)"), (file, "owner_of", "fence(Acquire)")]);
}

#[test]
fn a_stale_free_never_takes_a_chunk_of_a_descriptors_next_use() {
    let model = || {
        let span =
            reuse_beside(|span| assert!(span.candidate(BASE).and_then(|it| it.claim()).is_none()));
        assert!(span.candidate(BASE + 2 * SIZE).unwrap().is_live());
    };
    let file = "map/span.rs";
    check(model, &[(file, "next_generation", "Release"), (file, "candidate", "Acquire")]);
}
