//! The steps that capture graphs, with a scope or without, and launch them.

use std::ops::Range;

use usmpool::{Event, GraphScope, Stream, StreamOrder};

use super::Graph;
use super::program::Program;

const MOST_GRAPHS: usize = 2;

struct Captured {
    graph: Graph,
    device: usize,
    ranges: Vec<Range<usize>>,
    /// The end of its last launch. The schedule never asks whether it has been reached.
    last_launch: Option<Event>,
    _scope: Option<GraphScope>,
}

#[derive(Default)]
pub(super) struct Graphs {
    live: Vec<Captured>,
    pub(super) launches: usize,
}

impl Graphs {
    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.live.iter().flat_map(|it| it.ranges.clone())
    }
}

impl Program<'_> {
    pub(super) fn step_graphs(&mut self, stream: &Stream) {
        if stream.order() != StreamOrder::InOrder {
            return;
        }
        self.watch.rig.stop_failing();
        let at = self.random.usize(..MOST_GRAPHS);
        let Some(captured) = self.graphs.live.get_mut(at) else { return self.capture(stream) };
        if captured.device == stream.device() {
            let handle = stream.native_handle().unwrap();
            captured.last_launch.iter().for_each(|end| stream.wait(end).unwrap());
            (captured.graph)(handle);
            self.watch.launch(handle, &captured.ranges);
            captured.last_launch = Some(stream.record().unwrap());
            self.graphs.launches += 1;
        }
        if self.random.bool() {
            let Captured { last_launch, _scope: scope, .. } = self.graphs.live.swap_remove(at);
            // The checker cannot see the driver say that an unscoped graph's launches have ended.
            if let (Some(end), None) = (last_launch, scope) {
                end.synchronize().unwrap();
            }
        }
    }

    fn capture(&mut self, stream: &Stream) {
        let sizes = [self.any_size().min(1 << 20), 1000];
        let mut scope = self.random.bool().then(|| GraphScope::begin([stream]).unwrap());
        let mut work = || {
            *self.watch.captured.lock().unwrap() = Some(Vec::new());
            for size in sizes {
                if let Some(ptr) = self.take(Some(stream), self.schedule.memory, size, 0) {
                    self.kernel(stream, ptr, 0..size);
                    self.free_on(stream, ptr);
                }
            }
        };
        let (device, handle) = (stream.device(), stream.native_handle().unwrap());
        let graph = self.watch.rig.capture(device, handle, &mut work);
        scope.iter_mut().for_each(GraphScope::end_capture);
        if let Some((graph, ranges)) = graph.zip(self.watch.captured.lock().unwrap().take()) {
            self.graphs.live.push(Captured {
                graph,
                device,
                ranges,
                last_launch: None,
                _scope: scope,
            });
        }
    }
}
