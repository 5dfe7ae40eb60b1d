//! Pools whose config comes from the environment.

use std::env;

use usmpool::{Defaults, Error, PoolDescriptor, UsmPool};
use usmpool_tests::Sandbox;

use crate::*;

const VARIABLES: [(&str, Defaults); 3] = [
    ("SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR", Defaults::Ur),
    ("UR_L0_USM_ALLOCATOR", Defaults::Ur),
    ("USMPOOL_CONFIG", Defaults::Tuned),
];

#[test]
fn each_variable_overrides_those_before_it_and_a_given_config_all_of_them() {
    Sandbox::new([]).run(|| {
        VARIABLES.iter().for_each(|(name, _)| unsafe { env::remove_var(name) });
        let first = Context::open("sim").unwrap();
        assert_eq!(*first.default_pool().config(), Config::default());

        for (limit, (name, defaults)) in (1..).zip(VARIABLES) {
            unsafe { env::set_var(name, "1;hots:1M") };
            let Err(Error::Config(error)) = Context::open("sim") else { panic!("{name}") };
            assert_eq!(error.variable(), Some(name));
            assert!(UsmPool::new(&first, PoolDescriptor::new()).is_err());
            let given = UsmPool::new(&first, Config::default()).unwrap();
            assert_eq!(*given.config(), Config::default());

            let text = format!("1;limit={limit}G");
            unsafe { env::set_var(name, &text) };
            let context = Context::open("sim").unwrap();
            let pool = context.default_pool();
            assert_eq!(*pool.config(), Config::parse(&text, defaults).unwrap());
            pool.alloc(DEVICE, limit << 30, 0).unwrap();
            assert!(pool.alloc(DEVICE, 1, 0).unwrap_err().is_out_of_memory());
        }
    });
}
