//! Several GPUs in one context.

use std::sync::Arc;

use usmpool::providers::ErrorKind;
use usmpool::providers::sim::{Sim, SimOptions};
use usmpool::{StreamOrder, UsmBlock};
use usmpool_tests::Native;

use crate::*;

const LEN: usize = 5 * MIB;

/// Runs `body` on three devices of each vendor, with granules and with plain allocations.
fn on_each(body: impl Fn(Vendor, &Context, &Control)) {
    for vendor in [Vendor::Cuda, Vendor::Hip] {
        for config in ["vmm=on", "vmm=off"] {
            on(vendor.driver().devices(3), |control| {
                body(vendor, &open(vendor, config.parse().unwrap()), control);
                control.drain();
            });
        }
    }
}

fn block_on(context: &Context, device: usize) -> UsmBlock {
    let block = UsmBlock::new(context.default_pool(), Memory::device(device), LEN, 0).unwrap();
    unsafe { context.write(block.untracked_ptr(), &sample(LEN, device as u8)) }.unwrap();
    block
}

fn contents(context: &Context, block: &UsmBlock) -> Vec<u8> {
    let mut bytes = vec![0; LEN];
    unsafe { context.read(&mut bytes, block.untracked_ptr()) }.unwrap();
    bytes
}

#[test]
fn each_device_copies_and_fills_the_memory_of_the_other_whichever_came_first() {
    on_each(|_, context, control| {
        let blocks = [0, 1].map(|device| block_on(context, device));
        for device in [0, 1] {
            let stream = context.create_stream(device, StreamOrder::InOrder).unwrap();
            let [own, other] = [device, 1 - device].map(|it| blocks[it].untracked_ptr());
            unsafe { stream.fill(other, LEN, &[device as u8]).and(stream.copy(own, other, LEN)) }
                .unwrap();
            assert!(contents(context, &blocks[device]) == vec![device as u8; LEN]);
        }
        assert_eq!(control.tally("access:2"), 0);
    });
}

#[test]
fn a_lent_block_waits_for_a_peer_that_only_the_program_uses() {
    on_each(|vendor, context, _| unsafe {
        let native = Native::new(vendor);
        native.select_device(1);
        let stream = native.get("cuStreamCreate/hipStreamCreateWithFlags", &[1]);
        let lent = block_on(context, 0);
        native.call("cuMemsetD8Async/hipMemsetD8Async", &[lent.ptr().address(), 9, LEN, stream]);
        drop(lent);
        let next: Vec<_> = (0..3).map(|_| block_on(context, 0)).collect();
        native.call("cuStreamSynchronize/hipStreamSynchronize", &[stream]);
        assert!(next.iter().all(|block| contents(context, block) == sample(LEN, 0)));
    });
}

#[test]
fn a_process_that_uses_one_gpu_touches_no_other() {
    on(Vendor::Cuda.driver().devices(3), |control| {
        let context = open(Vendor::Cuda, Config::default());
        let _block = block_on(&context, 1);
        let pinned = UsmBlock::new(context.default_pool(), Memory::host(), 100, 0).unwrap();
        assert_eq!(control.block_at(pinned.untracked_ptr().address()).unwrap().device, 1);
        assert_eq!(["contexts", "access:0", "access:2"].map(|it| control.tally(it)), [1, 0, 0]);
    });
}

fn assert_only_blocking_copies_work(context: &Context) {
    let blocks = [0, 1].map(|device| block_on(context, device));
    let [from, to] = blocks.each_ref().map(UsmBlock::untracked_ptr);
    let stream = context.create_stream(1, StreamOrder::InOrder).unwrap();
    let error = unsafe { stream.copy(to, from, LEN) }.unwrap_err();
    assert_eq!(error.provider_error().map(|it| it.kind()), Some(ErrorKind::Unsupported));
    unsafe { context.copy(to, from, LEN) }.unwrap();
    assert!(contents(context, &blocks[1]) == sample(LEN, 0));
}

#[test]
fn granules_that_are_out_of_reach_go_through_the_host_or_are_refused() {
    let config = || "vmm=on".parse().unwrap();
    let sim = Sim::with_options(SimOptions::default().devices(2).peer_access(false)).unwrap();
    assert_only_blocking_copies_work(&context_with(&(Arc::new(sim) as _), config()));
    for vendor in [Vendor::Cuda, Vendor::Hip, Vendor::LevelZero] {
        on(vendor.driver().devices(2).set("peers", 0), |control| {
            let context = open(vendor, config());
            assert_only_blocking_copies_work(&context);
            control.drain();
        });
    }
}
