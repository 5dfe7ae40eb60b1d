//! Calling the simulated CUDA or HIP driver directly, as another library in the process would.

use crate::{Control, Vendor};

/// The CUDA or HIP driver of a sandbox. A function is named as `cudaName/hipName`, and all of its
/// arguments are integers.
#[derive(Clone, Copy, Debug)]
pub struct Native {
    vendor: Vendor,
    control: Control,
}

impl Native {
    /// The driver of [`Vendor::Cuda`] or [`Vendor::Hip`].
    pub fn new(vendor: Vendor) -> Self {
        Self { vendor, control: vendor.control() }
    }

    /// This vendor's half of `cudaName/hipName`.
    pub fn name<'a>(&self, names: &'a str) -> &'a str {
        let (cuda, hip) = names.split_once('/').unwrap_or((names, names));
        if self.vendor == Vendor::Cuda { cuda } else { hip }
    }

    /// Calls a function and returns its status.
    ///
    /// # Safety
    ///
    /// The arguments are the function's, and those that are pointers are valid.
    pub unsafe fn status(&self, names: &str, arguments: &[usize]) -> i32 {
        let mut all = [0; 6];
        all[..arguments.len()].copy_from_slice(arguments);
        let [a, b, c, d, e, f] = all;
        // SAFETY: integers travel in registers, so a function ignores those that it does not take.
        let function: extern "C" fn(usize, usize, usize, usize, usize, usize) -> i32 =
            unsafe { self.control.symbol(self.name(names)) };
        function(a, b, c, d, e, f)
    }

    /// Calls a function that has to succeed.
    ///
    /// # Safety
    ///
    /// As for [`status`](Self::status).
    pub unsafe fn call(&self, names: &str, arguments: &[usize]) {
        // SAFETY: the caller's promise is the same.
        assert_eq!(unsafe { self.status(names, arguments) }, 0, "{}", self.name(names));
    }

    /// Calls a function whose first argument takes its result, and which has to succeed.
    ///
    /// # Safety
    ///
    /// As for [`status`](Self::status), with `rest` being the other arguments.
    pub unsafe fn get(&self, names: &str, rest: &[usize]) -> usize {
        let mut result = 0usize;
        // SAFETY: the result fits, and the caller vouches for the rest.
        unsafe { self.call(names, &[&[(&raw mut result).expose_provenance()], rest].concat()) };
        result
    }

    /// Makes a device current on this thread. On CUDA that retains its primary context for good.
    pub fn select_device(&self, device: usize) {
        // SAFETY: these are the functions' arguments.
        unsafe {
            self.call("cuInit/hipInit", &[0]);
            let target = match self.vendor {
                Vendor::Cuda => self.get("cuDevicePrimaryCtxRetain", &[device]),
                _ => device,
            };
            self.call("cuCtxSetCurrent/hipSetDevice", &[target]);
        }
    }

    /// This thread's current context (0 for none), or on HIP its device.
    pub fn current(&self) -> usize {
        // SAFETY: each takes only the result.
        unsafe { self.get("cuCtxGetCurrent/hipGetDevice", &[]) }
    }

    /// Starts to capture a stream of the current device, in the strictest mode.
    pub fn begin_capture(&self, stream: usize) {
        // SAFETY: these are the function's arguments.
        unsafe { self.call("cuStreamBeginCapture_v2/hipStreamBeginCapture", &[stream, 0]) };
    }

    /// Ends a capture, and returns its executable graph unless it was invalidated.
    pub fn end_capture(&self, stream: usize) -> Option<usize> {
        let mut graph = 0usize;
        let arguments = [stream, (&raw mut graph).expose_provenance()];
        // SAFETY: these are the functions' arguments.
        unsafe {
            (self.status("cuStreamEndCapture/hipStreamEndCapture", &arguments) == 0).then(|| {
                let names = "cuGraphInstantiateWithFlags/hipGraphInstantiateWithFlags";
                let executable = self.get(names, &[graph, 0]);
                self.call("cuGraphDestroy/hipGraphDestroy", &[graph]);
                executable
            })
        }
    }

    /// Destroys an executable graph. Its queued launches go on.
    pub fn destroy_graph(&self, graph: usize) {
        // SAFETY: this is the function's argument.
        unsafe { self.call("cuGraphExecDestroy/hipGraphExecDestroy", &[graph]) };
    }

    /// Queues a graph's work.
    ///
    /// # Safety
    ///
    /// The plain host memory that the graph uses is valid until its work has finished.
    pub unsafe fn launch_graph(&self, graph: usize, stream: usize) {
        // SAFETY: these are the function's arguments.
        unsafe { self.call("cuGraphLaunch/hipGraphLaunch", &[graph, stream]) };
    }
}
