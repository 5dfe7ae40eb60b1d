//! Where a pool takes virtual memory without being told to, and what its subscribers can count on.

use usmpool::sharing::{Backing, Subscriber, Subscription};
use usmpool::{PoolDescriptor, ProviderError, UsmBlock, UsmPool};
use usmpool_tests::{Native, open_descriptors};

use crate::*;

/// Needs a context, as libfabric does when it registers CUDA memory.
struct Network(Native);

impl Subscriber for Network {
    type Value = usize;

    fn added(&self, _: &Backing<'_>) -> Result<usize, ProviderError> {
        Ok(self.0.current())
    }

    fn removing(&self, _: &Backing<'_>, context: usize) {
        // A panic would end here unseen. This call is a violation if no context is current.
        unsafe { self.0.call("cuCtxSynchronize", &[]) };
        assert_eq!(self.0.current(), context);
    }
}

fn takes_granules(pool: &UsmPool, control: &Control) -> bool {
    let before = control.bytes("reserved");
    let block = UsmBlock::new(pool, DEVICE, 5 * MIB, 0).unwrap();
    unsafe { pool.context().fill(block.untracked_ptr(), 5 * MIB, &[1]) }.unwrap();
    control.bytes("reserved") > before
}

#[test]
fn virtual_memory_is_the_default_only_where_it_is_known_to_work() {
    let [cuda, hip, level_zero, _] = Vendor::ALL.map(Vendor::driver);
    for (driver, expected) in [
        (cuda.devices(2), [true, true, true]),
        (hip, [false, false, true]),
        (Vendor::Hip.version(6).set("minor", 2), [false; 3]),
        (level_zero.clone(), [true, true, true]),
        (level_zero.devices(2), [false, false, true]),
    ] {
        let vendor = driver.vendor();
        on(driver, |control| {
            let with = |config: &str| {
                takes_granules(open(vendor, config.parse().unwrap()).default_pool(), control)
            };
            assert_eq!(["", "vmm=on;vmm=auto", "vmm=on"].map(with), expected);
        });
    }
}

#[test]
fn a_subscriber_on_cuda_gets_plain_allocations_and_a_current_context() {
    on(Vendor::Cuda.driver(), |control| {
        let (context, native) = (open(Vendor::Cuda, Config::default()), Native::new(Vendor::Cuda));
        let subscription = Subscription::new(Network(native));
        for (config, expected) in [("", false), ("vmm=on", true)] {
            let descriptor = PoolDescriptor::from(config.parse::<Config>().unwrap());
            let pool = UsmPool::new(&context, descriptor.subscribe(&subscription)).unwrap();
            assert_eq!(takes_granules(&pool, control), expected);
            let block = UsmBlock::new(&pool, DEVICE, 512, 0).unwrap();
            assert_ne!(subscription.find(block.untracked_ptr()).unwrap().value, 0);
            assert_eq!(native.current(), 0);
        }
    });
}

#[test]
fn a_pool_on_rocm_7_14_takes_descriptors_only_if_it_insists_on_granules() {
    on(Vendor::Hip.version(7).set("minor", 14), |_| {
        let taken = |config: &str| {
            let (context, before) =
                (open(Vendor::Hip, config.parse().unwrap()), open_descriptors());
            let _block = UsmBlock::new(context.default_pool(), DEVICE, 8 * MIB, 0).unwrap();
            open_descriptors() != before
        };
        assert_eq!(["", "vmm=on"].map(taken), [false, true]);
    });
}
