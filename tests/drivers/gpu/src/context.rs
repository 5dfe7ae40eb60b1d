//! Devices, and the context that is current on each thread. HIP has one context for each device,
//! and one of them is always current.

use std::cell::RefCell;

use crate::call::free_handle;
use crate::{Call, Out, Outcome, Status};

pub(crate) struct Context {
    pub(crate) device: usize,
    references: usize,
}

thread_local! {
    static STACK: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

fn primary_context(device: usize) -> usize {
    0x10_0000 + device * 16
}

/// A device attribute that a test can turn off with the setting of its name.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Attribute {
    Managed,
    ConcurrentManaged,
    Pools,
    VirtualMemory,
    Descriptors,
    DmaBuf,
    HostDmaBuf,
    Peers,
    Rdma,
    Fabric,
}

#[allow(missing_docs)]
impl Call {
    pub fn init(&mut self, flags: u32) -> Outcome {
        self.require(flags == 0, "with flags")?;
        self.state.initialized = self.machine.device_count() != 0;
        match self.state.initialized {
            true => Ok(()),
            false if self.is_hip() && self.version() == 5 => Err(Status::INVALID_DEVICE),
            false => Err(Status::NO_DEVICE),
        }
    }

    pub fn device(&self, ordinal: i32) -> Outcome<usize> {
        let device = usize::try_from(ordinal).ok();
        device.filter(|&it| it < self.machine.device_count()).ok_or(Status::INVALID_DEVICE)
    }

    pub fn device_count(&mut self, count: Out<i32>) -> Outcome {
        count.set(self.machine.device_count() as i32)?;
        self.device(0).map(drop).map_err(|_| Status::NO_DEVICE)
    }

    pub fn device_handle(&mut self, handle: Out<i32>, ordinal: i32) -> Outcome {
        handle.set(self.device(ordinal)? as i32)
    }

    pub fn device_name(&mut self, name: Out<u8>, room: i32, device: i32) -> Outcome {
        self.require(room > 0, "with no room")?;
        let vendor = if self.is_hip() { "HIP" } else { "CUDA" };
        let text = format!("Simulated {vendor} device {}", self.device(device)?);
        let mut bytes = text.bytes().take(room as usize - 1).chain([0]).enumerate();
        bytes.try_for_each(|(at, byte)| Out(name.0.wrapping_add(at)).set(byte))
    }

    pub(crate) fn has(&self, attribute: Attribute) -> bool {
        let key = match attribute {
            Attribute::Managed => "managed",
            Attribute::ConcurrentManaged => "concurrent-managed",
            Attribute::Pools => "pools",
            Attribute::VirtualMemory => "virtual-memory",
            Attribute::Descriptors => "descriptors",
            Attribute::DmaBuf => "dma-buf",
            Attribute::HostDmaBuf => "host-dma-buf",
            Attribute::Peers => "peers",
            Attribute::Rdma => "rdma",
            Attribute::Fabric => "fabric",
        };
        self.machine.setting(key, 1) != 0
    }

    pub fn attribute(&mut self, value: Out<i32>, which: Option<Attribute>, device: i32) -> Outcome {
        self.device(device)?;
        value.set(self.has(which.ok_or(Status::INVALID_VALUE)?).into())
    }

    pub fn total_memory(&mut self, bytes: Out<usize>, device: i32) -> Outcome {
        self.device(device)?;
        bytes.set(self.machine.capacity())
    }

    pub fn device_of(&self, context: usize) -> Outcome<usize> {
        if self.is_hip() {
            return Ok((context - primary_context(0)) / 16);
        }
        self.state.contexts.get(&context).map(|it| it.device).ok_or(Status::CONTEXT_DESTROYED)
    }

    fn top(&self) -> Option<usize> {
        let top = STACK.with_borrow(|stack| stack.last().copied());
        top.or(self.is_hip().then_some(primary_context(0)))
    }

    /// The current context and its device. A lost device's error is sticky.
    pub fn current(&mut self) -> Outcome<(usize, usize)> {
        let Some(context) = self.top() else {
            return Err(self.violation(Status::INVALID_CONTEXT, "with no context current"));
        };
        let device = self.device_of(context)?;
        self.machine.check_device(device)?;
        Ok((context, device))
    }

    /// Fails unless `owner` is current, and returns its device.
    pub(crate) fn require_current(&mut self, owner: usize) -> Outcome<usize> {
        match self.current()? {
            (context, device) if context == owner => Ok(device),
            _ => Err(self.violation(Status::INVALID_CONTEXT, "with another context current")),
        }
    }

    fn reference(&mut self, context: usize, device: i32) -> Outcome<usize> {
        let device = self.device(device)?;
        let entry = self.state.contexts.entry(context).or_insert_with(|| {
            self.machine.tally("contexts", 1);
            Context { device, references: 0 }
        });
        entry.references += 1;
        Ok(context)
    }

    pub fn retain_primary(&mut self, context: Out<usize>, device: i32) -> Outcome {
        context.set(self.reference(primary_context(self.device(device)?), device)?)
    }

    /// HIP counts a device as active once it has a stream. ROCm 5 says that none is.
    pub fn primary_state(&mut self, device: i32, flags: Out<u32>, is_active: Out<i32>) -> Outcome {
        let context = primary_context(self.device(device)?);
        let has_stream = self.state.streams.values().any(|it| it.context == context);
        flags.set(0)?;
        is_active.set(i32::from(match self.is_hip() {
            true => has_stream && self.version() > 5,
            false => self.state.contexts.contains_key(&context),
        }))
    }

    pub fn release_primary(&mut self, device: i32) -> Outcome {
        self.release_context(primary_context(self.device(device)?))
    }

    /// Creates a context and makes it current.
    pub fn create_context(&mut self, context: Out<usize>, device: i32) -> Outcome {
        let handle = self.reference(free_handle(&self.state.contexts, 0x20_0000), device)?;
        self.push_context(handle)?;
        context.set(handle)
    }

    pub fn destroy_context(&mut self, context: usize) -> Outcome {
        self.require(context >= 0x20_0000, "of a primary context")?;
        STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == context));
        self.release_context(context)
    }

    /// The last reference takes the context's allocations with it.
    fn release_context(&mut self, handle: usize) -> Outcome {
        let Some(context) = self.state.contexts.get_mut(&handle) else {
            return Err(self.violation(Status::INVALID_CONTEXT, "without a reference"));
        };
        context.references -= 1;
        if context.references == 0 {
            self.state.contexts.remove(&handle);
            self.machine.tally("contexts", -1);
            for (address, _) in self.state.owners.extract_if(.., |_, it| it.context == handle) {
                self.machine.tally("allocations-lost-with-context", 1);
                self.machine.free(address)?;
            }
        }
        Ok(())
    }

    pub fn push_context(&mut self, context: usize) -> Outcome {
        self.require(context != 0, "of null")?;
        self.device_of(context)?;
        STACK.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    }

    pub fn pop_context(&mut self, context: Out<usize>) -> Outcome {
        let popped = STACK.with_borrow_mut(Vec::pop).ok_or(Status::INVALID_CONTEXT)?;
        context.set(popped).or(Ok(()))
    }

    pub fn get_context(&mut self, context: Out<usize>) -> Outcome {
        context.set(self.top().unwrap_or(0))
    }

    pub fn set_context(&mut self, context: usize) -> Outcome {
        STACK.with_borrow_mut(Vec::pop);
        if context == 0 { Ok(()) } else { self.push_context(context) }
    }

    pub fn get_device(&mut self, device: Out<i32>) -> Outcome {
        device.set(self.device_of(self.top().ok_or(Status::INVALID_CONTEXT)?)? as i32)
    }

    pub fn set_device(&mut self, device: i32) -> Outcome {
        self.set_context(primary_context(self.device(device)?))
    }

    pub fn synchronize_device(&mut self) -> Outcome {
        let (context, device) = self.current()?;
        // No capture mode allows this.
        let mut streams = self.state.streams.values().filter(|it| it.context == context);
        if let Some(capture) = streams.find_map(|it| it.capture) {
            return Err(self.ruin(capture, Status::CAPTURE_UNSUPPORTED, "during a capture"));
        }
        self.check_unsafe_call()?;
        self.wait(device, &self.machine.jobs_on(device))
    }
}
