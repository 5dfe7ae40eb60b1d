//! Graph capture.

use usmpool::GraphScope;
use usmpool::pools::ForkSafeLock;

use crate::argument::{array, output_handle};
use crate::handle::{self, get, object};
use crate::result::{Result, boundary, usmpool_result};
use crate::stream::usmpool_stream;

/// Keeps the blocks of a CUDA or HIP graph out of reuse.
pub struct usmpool_graph_scope(ForkSafeLock<GraphScope>);
object!(usmpool_graph_scope, 0xc6);

/// Begins a scope, before the driver's capture, on the streams that will take part. Until the
/// capture ends, the context's pools only grow. A block that is allocated, freed or used on the
/// streams in that time may be freed, but nothing else gets its memory while the scope lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_graph_scope_begin(
    streams: *const *mut usmpool_stream,
    count: usize,
    out: *mut *mut usmpool_graph_scope,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    unsafe {
        output_handle(out, || {
            let streams = array(streams, count, "streams")?.iter().map(|&it| Ok(&get(it)?.0));
            let scope = GraphScope::begin(streams.collect::<Result<Vec<_>>>()?)?;
            Ok(usmpool_graph_scope(ForkSafeLock::new(scope)))
        })
    }
}

/// Goes on to the capture of another graph, after the last one has ended. It may get the blocks that
/// the scope's earlier captures have freed, so no two of the graphs may run at the same time.
/// What one of them has written lasts only until another runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_graph_scope_begin_capture(
    scope: *mut usmpool_graph_scope,
    streams: *const *mut usmpool_stream,
    count: usize,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    boundary(|| unsafe {
        let streams = array(streams, count, "streams")?.iter().map(|&it| Ok(&get(it)?.0));
        let streams = streams.collect::<Result<Vec<_>>>()?;
        Ok(get(scope)?.0.write().begin_capture(streams)?)
    })
}

/// Says that the driver's capture has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_graph_scope_end_capture(
    scope: *mut usmpool_graph_scope,
) -> usmpool_result {
    boundary(|| {
        // SAFETY: the crate's contract.
        unsafe { get(scope) }?.0.write().end_capture();
        Ok(())
    })
}

/// Adds a reference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_graph_scope_retain(
    scope: *mut usmpool_graph_scope,
) -> usmpool_result {
    handle::retain(scope)
}

/// Drops a reference. Drop the last after the graph's last launch has been queued: its blocks then
/// wait for the devices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_graph_scope_release(
    scope: *mut usmpool_graph_scope,
) -> usmpool_result {
    handle::release(scope)
}
