//! The blocks that a graph has both allocated and freed, which its capture reuses in stream order.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::fence::Fence;
use super::hold::HoldState;
use super::uses::Waits;
use crate::heaps::{BlockKey, Heaps, Request, Retired};
use crate::large::Work;
use crate::util::Headroom;

/// How many of the newest direct blocks are looked at for a request.
const SCAN: usize = 256;

/// By the number of their class, if they are small.
pub(super) type Blocks = BTreeMap<Option<u32>, Vec<Retired>>;

/// To the large-block pool, a graph is a stream with one batch.
pub(super) fn id_of(memory: &Arc<HoldState>) -> usize {
    Arc::as_ptr(memory).addr()
}

struct Graph {
    /// Keeps its id from being given to another.
    _memory: Arc<HoldState>,
    /// Those that are not the large-block pool's.
    blocks: Blocks,
    waits: Waits,
}

/// By id.
#[derive(Default)]
pub(super) struct GraphMemory(Mutex<BTreeMap<usize, Graph>>);

impl GraphMemory {
    /// Keeps a block until `memory` has ended, and also `fences` if the capture may have ended unseen.
    pub(super) fn keep(
        &self,
        heaps: &Heaps,
        memory: &Arc<HoldState>,
        block: Retired,
        fences: Vec<Fence>,
    ) {
        let mut graphs = self.0.lock();
        let graph = graphs.entry(id_of(memory)).or_insert_with(|| {
            let waits = Waits { fences: Vec::new(), holds: vec![memory.clone()] };
            Graph { _memory: memory.clone(), blocks: Blocks::new(), waits }
        });
        // A stream stays in one batch throughout a capture.
        if !fences.is_empty() {
            graph.waits.fences = fences;
        }
        match (block.key, &heaps.large) {
            (BlockKey::Large(node), Some(large)) => {
                large.release(node, Some(Work { stream: id_of(memory), batch: 1 }))
            }
            _ => Headroom::push(
                graph.blocks.entry(block.as_small().map(|it| it.0)).or_default(),
                block,
            ),
        }
    }

    /// Takes out a small or direct block that suits a request.
    pub(super) fn take(&self, id: usize, request: Request<'_>) -> Option<Retired> {
        let mut graphs = self.0.lock();
        let class = if let Request::Small(class) = request { Some(class.number) } else { None };
        let blocks = graphs.get_mut(&id)?.blocks.get_mut(&class)?;
        let back = blocks.iter().rev().take(SCAN).position(|block| block.suits(request))?;
        Some(blocks.remove(blocks.len() - 1 - back))
    }

    /// Frees the memory of the graphs that have ended. `has_passed` asks about a fence.
    pub(super) fn collect(&self, heaps: &Heaps, has_passed: impl Fn(&Fence) -> bool) {
        let is_unheld = |_: &usize, graph: &mut Graph| {
            (graph.waits.forget_ended(), graph.waits.holds.is_empty()).1
        };
        let unheld: Vec<_> = self.0.lock().extract_if(.., is_unheld).collect();
        for (stream, graph) in unheld {
            if !graph.waits.fences.iter().all(&has_passed) {
                self.0.lock().insert(stream, graph);
                continue;
            }
            graph.blocks.into_values().flatten().for_each(|block| heaps.release(block));
            heaps
                .large
                .iter()
                .for_each(|it| (it.finish(Work { stream, batch: 1 }), it.obey_idle_limit()).0);
        }
    }

    /// Shows `visit` each graph's id, blocks and waits.
    pub(super) fn for_each(&self, mut visit: impl FnMut(usize, &Blocks, &Waits)) {
        self.0.lock().iter().for_each(|(&id, graph)| visit(id, &graph.blocks, &graph.waits));
    }
}
