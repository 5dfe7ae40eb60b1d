//! Random schedules under the happens-before checker.

use usmpool::providers::{Backend, DriverStream, open_backend};
use usmpool_tests::schedule::{Flaw, Graph, Rig, Schedule, assert_no_races};
use usmpool_tests::{Control, Native};

use crate::*;

struct SimRig(Sim, Mutex<Vec<usize>>);

impl Rig for SimRig {
    fn stall(&self, stream: &dyn DriverStream) {
        self.0.stall(stream.native_handle()).unwrap();
        self.1.lock().unwrap().push(stream.native_handle());
    }

    fn resume_all(&self) {
        self.1.lock().unwrap().drain(..).for_each(|stream| self.0.resume(stream).unwrap());
    }

    fn advance(&self, stream: usize, count: usize) {
        self.0.advance(stream, count).unwrap();
    }

    fn finish(&self) {
        self.0.finish_all();
    }

    fn inject(&self, nth: usize) {
        self.0.clear_faults();
        self.0.inject(Fault::nth(nth as u64, ErrorKind::Driver));
    }

    fn stop_failing(&self) {
        self.0.clear_faults();
    }

    fn capture(&self, _: usize, stream: usize, work: &mut dyn FnMut()) -> Option<Graph> {
        self.0.begin_capture(stream).unwrap();
        work();
        let (sim, graph) = (self.0.clone(), self.0.end_capture(stream).unwrap());
        // A flaw may have given its memory back, and sim then refuses it.
        Some(Box::new(move |stream| drop(unsafe { sim.launch(&graph, stream) })))
    }
}

fn two_devices(seed: u64) -> Sim {
    Sim::with_options(SimOptions::default().seed(seed).devices(2)).unwrap()
}

fn rigged(sim: &Sim) -> (Arc<dyn Backend>, Arc<dyn Rig>) {
    (Arc::new(sim.clone()), Arc::new(SimRig(sim.clone(), Mutex::default())))
}

#[test]
fn no_two_unordered_uses_share_a_byte_on_sim() {
    let mut sims = Vec::new();
    assert_no_races(0..48, 1500, |seed| {
        sims.push(two_devices(seed));
        rigged(&sims[seed as usize])
    });
    sims.iter().for_each(assert_all_returned);
    assert!(sims.iter().all(|sim| sim.calls()[Call::Launch] > 0));
}

#[test]
fn the_checker_catches_a_pool_that_ignores_fences() {
    for flaw in [Flaw::FreesAtOnce, Flaw::ForgetsUses, Flaw::SkipsWaits, Flaw::IgnoresPolls] {
        // One for each strategy that pools.
        for seed in 0..3 {
            let (backend, rig) = rigged(&Sim::new());
            let schedule = Schedule { flaw: Some(flaw), ..Schedule::numbered(seed, 1500) };
            assert!(!schedule.run(backend, rig).races.is_empty(), "{flaw:?} in schedule {seed}");
        }
    }
}

#[test]
fn the_checker_catches_a_pool_that_ignores_work_which_it_cannot_see() {
    use Flaw::*;
    for flaw in [ForgetsLoans, WaitsForOneDevice, ForgetsHostSide, IgnoresCaptures, ForgetsLaunches]
    {
        for seed in 0..3 {
            let (backend, rig) = rigged(&two_devices(seed));
            let schedule = Schedule { flaw: Some(flaw), ..Schedule::numbered(seed, 6000) };
            assert!(!schedule.run(backend, rig).races.is_empty(), "{flaw:?} in schedule {seed}");
        }
    }
}

#[test]
fn the_checker_catches_two_live_blocks_on_one_granule() {
    let (backend, rig) = rigged(&Sim::new());
    let schedule = Schedule { flaw: Some(Flaw::SharesGranules), ..Schedule::numbered(0, 1500) };
    let races = schedule.run(backend, rig).races;
    assert!(races.iter().any(|it| it.contains("shares memory with the live")), "{races:?}");
}

/// Destroys an executable graph.
struct Executable(Vendor, usize);

impl Drop for Executable {
    fn drop(&mut self) {
        Native::new(self.0).destroy_graph(self.1);
    }
}

struct VendorRig(Vendor, Control);

impl Rig for VendorRig {
    fn stall(&self, stream: &dyn DriverStream) {
        self.1.stall(stream.native_handle());
    }

    fn resume_all(&self) {
        self.1.resume_all();
    }

    /// HIP's frees wait for the whole device.
    fn before_free(&self) {
        if self.0 == Vendor::Hip {
            self.1.resume_all();
        }
    }

    /// On CUDA and HIP, one between two host blocks waits for its stream.
    fn before_copy(&self, dst: usize, src: usize) {
        let is_on_host = |at| self.1.block_at(at).is_none_or(|it| it.kind == "host");
        if self.0 != Vendor::LevelZero && is_on_host(dst) && is_on_host(src) {
            self.1.resume_all();
        }
    }

    fn finish(&self) {
        self.1.drain();
    }

    fn inject(&self, nth: usize) {
        let (functions, code) = match self.0 {
            Vendor::Cuda => {
                ("cuEventRecord|cuEventQuery|cuStreamWaitEvent|cuMemCreate|cuMemMap", 999)
            }
            Vendor::Hip => ("hipEventRecord|hipEventQuery|hipStreamWaitEvent|hipMemCreate", 999),
            _ => ("zeCommandListAppendBarrier|zePhysicalMemCreate|zeVirtualMemMap", 0x7fff_fffe),
        };
        self.1.stop_failing();
        self.1.fail_nth(functions, nth, code);
    }

    fn stop_failing(&self) {
        self.1.stop_failing();
    }

    fn capture(&self, device: usize, stream: usize, work: &mut dyn FnMut()) -> Option<Graph> {
        let native = (self.0 != Vendor::LevelZero).then(|| Native::new(self.0))?;
        native.select_device(device);
        native.begin_capture(stream);
        work();
        let graph = Executable(self.0, native.end_capture(stream).expect("the capture is valid"));
        Some(Box::new(move |stream| {
            let Executable(_, handle) = &graph;
            native.select_device(device);
            unsafe { native.launch_graph(*handle, stream) };
        }))
    }
}

fn assert_no_races_on(vendor: Vendor) {
    vendor.driver().devices(2).lazy().run(|&control| {
        let backend = open_backend(vendor.name()).unwrap();
        assert_no_races(0..16, 500, |_| (backend.clone(), Arc::new(VendorRig(vendor, control))));
        assert_eq!(control.outstanding_bytes(), 0);
    });
}

#[test]
fn no_two_unordered_uses_share_a_byte_on_cuda() {
    assert_no_races_on(Vendor::Cuda);
}

#[test]
fn no_two_unordered_uses_share_a_byte_on_hip() {
    assert_no_races_on(Vendor::Hip);
}

#[test]
fn no_two_unordered_uses_share_a_byte_on_level_zero() {
    assert_no_races_on(Vendor::LevelZero);
}
