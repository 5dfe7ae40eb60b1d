//! A fixed step that repeats finds its memory and its views again.

use fastrand::Rng;

use crate::support::*;

/// What a step finds alive when it starts.
#[derive(Clone, Copy, PartialEq)]
enum Survivors {
    None,
    /// Blocks from before the first step, like a model's weights.
    Earlier,
    /// Blocks that only the first step allocates, like an optimiser's state.
    OfTheFirstStep,
    /// One block of the step before, like its loss, freed once its successor exists.
    Carried,
}

/// The provider calls of each of ten runs of a random step.
fn calls_by_run(seed: u64, survivors: Survivors) -> [u64; 10] {
    let (sim, pool) = pool_on(sim(), TUNED);
    let setup = &mut Rng::with_seed(!seed);
    let (length, max_size) = (setup.usize(10..300), MIB << setup.u32(..8));
    let (carried_at, mut carried) = (setup.usize(..length), None);
    if survivors == Survivors::Earlier {
        (0..20).for_each(|_| _ = pool.alloc(random_size(setup, max_size), 0).unwrap());
    }
    std::array::from_fn(|run| {
        let (before, is_first) = (sim.calls(), run == 0);
        let (rng, mut live) = (&mut Rng::with_seed(seed), Vec::new());
        for at in 0..length {
            let size =
                if rng.bool() { rng.usize(1..=max_size) } else { random_size(rng, max_size) };
            if survivors == Survivors::OfTheFirstStep && is_first && at % 10 == 5 {
                pool.alloc(size, 0).unwrap();
            }
            if survivors == Survivors::Carried && at == carried_at {
                free_all(&pool, carried.replace(pool.alloc(size, 0).unwrap()));
            }
            live.push(pool.alloc(size, 0).unwrap());
            while !live.is_empty() && rng.u8(..100) < 42 {
                free(&pool, live.swap_remove(rng.usize(..live.len())));
            }
        }
        free_all(&pool, live);
        sim.calls().since(&before).total()
    })
}

/// A later run finds more memory than the first did, and so can place its blocks otherwise.
fn assert_settles(survivors: Survivors) {
    let steps: Vec<_> = (0..scaled(100)).map(|seed| calls_by_run(seed, survivors)).collect();
    let calls: [u64; 10] = std::array::from_fn(|run| steps.iter().map(|calls| calls[run]).sum());
    let restless = steps.iter().filter(|calls| calls[9] > 0).count();
    println!("calls of {} steps, by run: {calls:?}; {restless} make one in the last", steps.len());
    assert!(calls[2..].iter().all(|later| later * 25 < calls[0]) && calls[9] * 100 < calls[0]);
    assert!(restless * if survivors == Survivors::Carried { 5 } else { 20 } <= steps.len());
}

#[test]
fn a_step_that_frees_everything() {
    assert_settles(Survivors::None);
}

#[test]
fn a_step_beside_earlier_blocks() {
    assert_settles(Survivors::Earlier);
}

#[test]
fn a_step_whose_first_run_leaves_blocks() {
    assert_settles(Survivors::OfTheFirstStep);
}

#[test]
fn a_step_that_hands_a_block_on() {
    assert_settles(Survivors::Carried);
}
