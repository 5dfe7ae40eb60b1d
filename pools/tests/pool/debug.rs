//! Guard zones, fill patterns and the quarantine.

use std::sync::Arc;

use usmpool_pools::{Block, Limit, Pool, PoolError, PoolOptions, PoolParams};

use crate::support::*;

const GUARD: usize = 48;
const SIZES: [usize; 4] = [1, 512, 100 * KIB + 1, 5 * MIB];

fn debugging(params: PoolParams) -> PoolParams {
    with(params, |it| (it.guard, it.fill, it.quarantine) = (GUARD, true, 16 * MIB))
}

/// Runs `test` for each design, on memory that the CPU cannot touch and on memory that it can.
fn on_each(params: fn(PoolParams) -> PoolParams, test: impl Fn(&Subject)) {
    for params in EVERY_DESIGN.map(params) {
        for subject in [Subject::on_sim(sim(), params), Subject::on_system(params)] {
            test(&subject);
            subject.assert_trims_to_nothing();
            subject.finish();
        }
    }
}

fn poke(subject: &Subject, address: usize) {
    // SAFETY: the tests aim at a block or a guard zone, which the pool holds.
    unsafe { subject.memory.transfer().unwrap().write(address, &[7]) }.unwrap();
}

fn peek(subject: &Subject, address: usize) -> u8 {
    let mut byte = [0];
    // SAFETY: as in `poke`.
    unsafe { subject.memory.transfer().unwrap().read(&mut byte, address) }.unwrap();
    byte[0]
}

#[test]
fn a_free_reports_a_write_on_either_side_and_still_frees() {
    on_each(debugging, |subject| {
        for size in SIZES {
            let (end, guard) = (size.cast_signed(), GUARD.cast_signed());
            for offset in [-guard, -1, end, end + guard - 1] {
                let address = subject.pool.alloc(size, 0).unwrap();
                poke(subject, address.wrapping_add_signed(offset));
                let Err(PoolError::Corrupted(fault)) = try_free(&subject.pool, address) else {
                    panic!("a write at {offset} of {size} went unnoticed");
                };
                assert_eq!((fault.address, fault.size, fault.offset), (address, size, offset));
            }
        }
        assert_eq!(subject.pool.stats().faults, 4 * SIZES.len());
    });
}

#[test]
fn blocks_are_aligned_exact_and_filled() {
    on_each(debugging, |subject| {
        for (size, align) in SIZES.into_iter().flat_map(|it| [(it, 0), (it, 4096), (it, 4 * MIB)]) {
            let base = subject.pool.alloc(size, align).unwrap();
            let last = base + size - 1;
            assert!(base.is_multiple_of(align.max(256)));
            assert_eq!(subject.pool.block_at(last), Some(Block { base, size }));
            assert!([base - 1, last + 1].iter().all(|&it| subject.pool.block_at(it).is_none()));
            assert_eq!([base, last].map(|it| peek(subject, it)), [0xcd; 2]);
            [base, last].into_iter().for_each(|it| poke(subject, it));
            free(&subject.pool, base);
            assert_eq!([base, last].map(|it| peek(subject, it)), [0xdd; 2]);
        }
        subject.pool.trim(0).unwrap();
        assert_eq!(subject.pool.stats().faults, 0);
    });
}

#[test]
fn a_stale_free_is_refused_while_its_size_is_in_demand() {
    on_each(
        |params| with(params, |it| it.quarantine = 64 * MIB),
        |subject| {
            for size in SIZES {
                let stale = subject.pool.alloc(size, 0).unwrap();
                free(&subject.pool, stale);
                burst(&subject.pool, 4, size);
                let others = alloc_many(&subject.pool, 4, size);
                assert_eq!(try_free(&subject.pool, stale), Err(PoolError::DoubleFree(stale)));
                free_all(&subject.pool, others);
            }
        },
    );
}

#[test]
fn a_write_after_the_free_shows_when_the_block_leaves_the_quarantine() {
    on_each(debugging, |subject| {
        let address = subject.pool.alloc(1000, 0).unwrap();
        free(&subject.pool, address);
        poke(subject, address + 999);
        assert_eq!(subject.pool.stats().faults, 0);
        (0..5).for_each(|_| burst(&subject.pool, 1, 4 * MIB));
        let stats = subject.pool.stats();
        assert!(stats.faults == 1 && stats.pending <= 16 * MIB && stats.used == 0, "{stats:?}");
    });
}

#[test]
fn a_write_after_the_free_shows_when_the_pool_is_dropped() {
    let program = || {
        let subject = Subject::on_sim(sim(), debugging(TUNED));
        let addresses = alloc_many(&subject.pool, 2, 1000);
        addresses.iter().for_each(|&address| free(&subject.pool, address));
        poke(&subject, addresses[0] + 999);
        subject.finish();
    };
    let Some(output) = run_alone(|_| (), program) else { return };
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.matches("at offset 999").count() == 1, "{text}");
}

#[test]
fn bad_input_gets_the_usual_errors() {
    on_each(debugging, |subject| {
        let pool = &subject.pool;
        let base = pool.alloc(1000, 0).unwrap();
        let address = base + 8;
        assert_eq!(try_free(pool, address), Err(PoolError::InteriorPointer { address, base }));
        assert!([256, 512].iter().all(|front| try_free(pool, base - front).is_err()));
        assert_eq!(pool.alloc(0, 0), Err(PoolError::ZeroSize));
        assert_eq!(pool.alloc(usize::MAX - 8, 0), Err(PoolError::SizeOverflow));
        assert_eq!(pool.alloc(8, 24), Err(PoolError::InvalidAlignment(24)));
        free(pool, base);
    });
}

#[test]
fn the_quarantine_gives_way_before_a_request_fails() {
    for params in EVERY_DESIGN.map(|it| with(it, |it| it.quarantine = usize::MAX)) {
        let (sim, pool) = pool_on(sim(), PoolOptions::new(params).limit(Limit::new(16 * MIB)));
        (0..10).for_each(|_| burst(&pool, 1, 6 * MIB));
        drop(pool);
        assert_clean(&sim);
    }
}

#[test]
fn memory_that_is_out_of_reach_still_has_a_quarantine() {
    let (sim, _) = pool_on(sim(), TUNED);
    let pool = Pool::new(Arc::new(Spy::new(device(&sim)).bare()), debugging(TUNED)).unwrap();
    let stale = pool.alloc(1000, 0).unwrap();
    free(&pool, stale);
    assert_ne!(pool.alloc(1000, 0), Ok(stale));
    assert_eq!(try_free(&pool, stale), Err(PoolError::DoubleFree(stale)));
}
