//! Once a fixed step has run twice, repeating it makes no provider call.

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

fn assert_settles(survivors: Survivors) {
    // Where the first run differs from the others, it is not one of the two.
    let warm_up = if matches!(survivors, Survivors::None | Survivors::Earlier) { 2 } else { 3 };
    let steps: Vec<_> = (0..scaled(100)).map(|seed| calls_by_run(seed, survivors)).collect();
    let restless: [usize; 10] =
        std::array::from_fn(|run| steps.iter().filter(|calls| calls[run] > 0).count());
    let example =
        steps.iter().enumerate().find(|(_, calls)| calls[warm_up..].iter().any(|&it| it > 0));
    println!("steps of {} that made a call, by run: {restless:?}", steps.len());
    assert_eq!(example, None, "a seed, and its calls by run");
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

/// The carried block moves from run to run and displaces others, so a few such steps never settle.
#[test]
fn a_step_that_hands_a_block_on_makes_few_calls() {
    let steps: Vec<_> =
        (0..scaled(100)).map(|seed| calls_by_run(seed, Survivors::Carried)).collect();
    let calls: [u64; 10] = std::array::from_fn(|run| steps.iter().map(|calls| calls[run]).sum());
    println!("calls of {} steps, by run: {calls:?}", steps.len());
    assert!(calls[3..].iter().all(|later| later * 100 < calls[0]), "{calls:?}");
}
