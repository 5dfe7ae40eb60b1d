//! Which configs to try next: first all over the space, then near the best, then simpler ones.

use std::collections::HashSet;

use usmpool::{Config, Defaults};

use super::front::{Member, ParetoFront};
use super::space::{Point, Space};

/// After this many draws that are known or invalid, the space counts as used up.
const MAX_DRAWS: usize = 2000;

pub(super) struct Candidate {
    pub(super) point: Point,
    pub(super) changes: usize,
    pub(super) string: String,
    pub(super) config: Config,
}

pub(super) struct Search<'a> {
    space: &'a Space,
    defaults: Defaults,
    lengths: Vec<usize>,
    budget: usize,
    proposed: usize,
    seen: HashSet<Point>,
    /// It starts the same each time, so that a search can be repeated.
    random_state: u64,
}

impl<'a> Search<'a> {
    pub(super) fn new(space: &'a Space, defaults: Defaults, budget: usize) -> Self {
        let (lengths, seen) = (space.lengths(), HashSet::new());
        Self { space, defaults, lengths, budget, proposed: 0, seen, random_state: 0 }
    }

    /// A config that is new and valid. The first is the defaults. `listed` has the members of the
    /// front that would be shown now, the most important first.
    pub(super) fn propose(&mut self, front: &ParetoFront, listed: &[&Member]) -> Option<Candidate> {
        if self.proposed == self.budget {
            return None;
        }
        let quarter = 4 * self.proposed / self.budget;
        let to_simplify = listed.iter().filter(|_| quarter == 3);
        let simpler = to_simplify.flat_map(|member| self.space.simplifications(&member.point));
        let mut planned = self.space.corners().into_iter().chain(simpler);

        let mut parents: Vec<_> = front.fitting().collect();
        parents.extend(front.smallest().filter(|_| parents.is_empty()));
        parents.extend(listed.first().into_iter().cycle().take(parents.len() / 2));
        // What is found at the very end could not be simplified any more.
        let draws = if 8 * self.proposed < 7 * self.budget { MAX_DRAWS } else { 0 };
        planned.find_map(|point| self.candidate(point)).or_else(|| {
            (0..draws).find_map(|draw| {
                let point = if quarter == 0 || parents.is_empty() || draw > MAX_DRAWS / 2 {
                    self.random_point()
                } else {
                    let parent = parents[self.random_below(parents.len())];
                    self.mutate(&parent.point)
                };
                self.candidate(point)
            })
        })
    }

    fn candidate(&mut self, point: Point) -> Option<Candidate> {
        self.seen.insert(point.clone()).then_some(())?;
        let string = self.space.config_string(&point);
        let config = Config::parse(&string, self.defaults).ok()?;
        self.proposed += 1;
        Some(Candidate { changes: self.space.changes(&point), point, string, config })
    }

    /// The defaults, with about half of the settings drawn afresh.
    fn random_point(&mut self) -> Point {
        let mut point = self.space.defaults();
        for (axis, index) in point.iter_mut().enumerate() {
            if self.random_below(2) == 0 {
                *index = self.random_below(self.lengths[axis]);
            }
        }
        point
    }

    /// `point` with one to three settings moved, mostly by a step or two.
    fn mutate(&mut self, point: &Point) -> Point {
        let mut point = point.clone();
        for _ in 0..(1 + self.random_below(3)).min(point.len()) {
            let axis = self.random_below(point.len());
            let (length, step) = (self.lengths[axis], 1 + self.random_below(2));
            point[axis] = match self.random_below(5) {
                0 => self.random_below(length),
                1 | 2 => point[axis].saturating_sub(step),
                _ => (point[axis] + step).min(length - 1),
            };
        }
        point
    }

    /// Knuth's linear congruential generator, of which only the high bits are any good.
    fn random_below(&mut self, bound: usize) -> usize {
        let state = self.random_state.wrapping_mul(6_364_136_223_846_793_005);
        self.random_state = state.wrapping_add(1_442_695_040_888_963_407);
        ((self.random_state >> 32) as usize * bound) >> 32
    }
}
