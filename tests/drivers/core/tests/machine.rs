//! The simulation itself is as strict and as late as the other tests assume.

use std::sync::mpsc;

use simdrv_core::{Driver, DriverError, Job, Kind, Order, Work};

const GRANULE: usize = 2 << 20;

fn driver() -> &'static Driver {
    let driver = Box::leak(Box::new(Driver::new("test")));
    driver.command("expect-violations").unwrap();
    driver.command("set latency-ms 3600000").unwrap();
    driver
}

fn fill(dst: usize, byte: u8) -> Work {
    Work::Fill { dst, len: 4, pattern: vec![byte] }
}

#[test]
fn work_runs_only_when_wanted_and_overtakes_where_it_may() {
    for (order, last) in [(Order::InOrder, 2), (Order::OutOfOrder, 1)] {
        let mut machine = driver().lock();
        let at = machine.allocate(Kind::Device, 0, 4, 256).unwrap();
        let queue = machine.create_queue(0, order, 1);
        let jobs = [1, 2].map(|byte| machine.submit(queue, fill(at, byte)).unwrap());
        assert_eq!(machine.memory().read(at, 4).unwrap(), [0xA5; 4]);
        machine.wait(0, &jobs).unwrap();
        assert_eq!(machine.memory().read(at, 4).unwrap(), [last; 4]);
    }
}

#[test]
fn a_signal_orders_two_queues() {
    let mut machine = driver().lock();
    let at = machine.allocate(Kind::Device, 0, 4, 256).unwrap();
    let [first, second] = [1, 2].map(|handle| machine.create_queue(0, Order::OutOfOrder, handle));
    let signal = machine.create_signal();
    machine.submit(first, Job { signal: Some(signal), ..fill(at, 1).into() }).unwrap();
    let job = machine.submit(second, Job { wait_for: vec![signal], ..fill(at, 2).into() }).unwrap();
    machine.wait(0, &[job]).unwrap();
    assert!(machine.is_set(signal));
    assert_eq!(machine.memory().read(at, 4).unwrap(), [2; 4]);
}

#[test]
fn freeing_memory_in_use_is_a_violation() {
    let driver = driver();
    let mut machine = driver.lock();
    let at = machine.allocate(Kind::Host, 0, 4, 64).unwrap();
    let queue = machine.create_queue(0, Order::InOrder, 1);
    machine.submit(queue, fill(at, 1)).unwrap();
    machine.free(at).unwrap();
    drop(machine);
    assert!(driver.command("violations").unwrap().contains("while queued work uses it"));
}

#[test]
fn a_callback_may_not_call_and_learns_of_a_lost_device() {
    let driver = driver();
    driver.command("stall all").unwrap();
    let (sender, receiver) = mpsc::channel();
    let callback = move |outcome| sender.send((outcome, driver.enter("f").err())).unwrap();
    let queue = driver.lock().create_queue(0, Order::InOrder, 1);
    driver.lock().submit(queue, Work::Callback(Box::new(callback))).unwrap();
    driver.command("drain").unwrap();
    assert!(receiver.try_recv().is_err());
    driver.command("lose 0").unwrap();
    assert_eq!(receiver.recv().unwrap(), (Err(DriverError::Lost), Some(DriverError::Forbidden)));
}

#[test]
fn physical_memory_needs_access_and_lives_until_unmapped() {
    let driver = driver();
    driver.command(&format!("set capacity {GRANULE}")).unwrap();
    let mut machine = driver.lock();
    let at = machine.reserve(2 * GRANULE, 0).unwrap();
    let physical = machine.create_physical(0, GRANULE).unwrap();
    machine.map(at, GRANULE, physical, 0).unwrap();
    assert!(!machine.memory().is_valid(at, 1));
    machine.set_access(at, GRANULE, true).unwrap();
    assert!(machine.memory().is_valid(at, GRANULE) && !machine.memory().is_valid(at, GRANULE + 1));
    machine.release_physical(physical).unwrap();
    assert_eq!(machine.create_physical(0, GRANULE), Err(DriverError::OutOfMemory));
    assert_eq!(machine.unreserve(at, 2 * GRANULE), Err(DriverError::Invalid));
    machine.unmap(at, GRANULE).unwrap();
    assert_eq!(machine.free_bytes(0), GRANULE);
}

#[test]
fn the_chosen_calls_fail() {
    let driver = driver();
    driver.command("fail alloc*|map 2 2 7").unwrap();
    let outcomes = ["allocA", "free", "map", "allocB", "map"].map(|f| driver.enter(f).err());
    assert_eq!(
        outcomes,
        [None, None, Some(DriverError::Code(7)), Some(DriverError::Code(7)), None]
    );
    assert_eq!(driver.command("calls alloc*").unwrap(), "2");
}
