//! A back end that tells the checker of all that anyone, the pool included, asks of its streams.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use usmpool_providers::{
    Aliasing, AllocFlags, Allocation, Backend, Callback, DeviceInfo, DeviceWait, DriverEvent,
    DriverStream, Granule, GraphCapture, MemoryKind, MemoryProvider, MemoryUsage, ProviderInfo,
    Result, StreamOrder, Streams, VirtualMemory,
};

use super::order::{Clock, Order};
use super::{Flaw, Rig};

/// So many fruitless polls in one step of a schedule mean that the host is waiting.
const PATIENCE: usize = 300;

type NumberedStream = (Weak<dyn DriverStream>, usize);

pub(super) struct Watch {
    pub(super) rig: Arc<dyn Rig>,
    flaw: Option<Flaw>,
    order: Mutex<Order>,
    /// The driver's own streams by handle, each with its number in `order`.
    unwatched: Mutex<HashMap<usize, NumberedStream>>,
    /// During a capture, what its graph uses.
    pub(super) captured: Mutex<Option<Vec<Range<usize>>>>,
    /// Set while the pool allocates, so that its waits can be told from the schedule's.
    pub(super) is_in_pool: AtomicBool,
    pub(super) inserted_waits: AtomicUsize,
    pub(super) fruitless_polls: AtomicUsize,
}

impl Watch {
    pub(super) fn new(rig: Arc<dyn Rig>, flaw: Option<Flaw>) -> Arc<Self> {
        Arc::new(Self {
            rig,
            flaw,
            order: Mutex::default(),
            unwatched: Mutex::default(),
            captured: Mutex::default(),
            is_in_pool: AtomicBool::new(false),
            inserted_waits: AtomicUsize::new(0),
            fruitless_polls: AtomicUsize::new(0),
        })
    }

    pub(super) fn order(&self) -> MutexGuard<'_, Order> {
        self.order.lock().unwrap()
    }

    pub(super) fn stall(&self, handle: usize) {
        let stream = self.unwatched.lock().unwrap()[&handle].0.upgrade();
        self.rig.stall(&*stream.expect("the stream is live"));
    }

    pub(super) fn launch(&self, handle: usize, ranges: &[Range<usize>]) {
        let (_, number) = self.unwatched.lock().unwrap()[&handle];
        ranges.iter().for_each(|range| self.order().use_on(number, range.clone()));
    }

    fn use_on(&self, stream: usize, range: Range<usize>) {
        match &mut *self.captured.lock().unwrap() {
            Some(ranges) => ranges.push(range),
            None => self.order().use_on(stream, range),
        }
    }

    fn shows(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw) && self.is_in_pool.load(Relaxed)
    }

    /// Runs a call that blocks until `clock`. No other thread would end a stall.
    fn block_on(&self, clock: &Clock, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        self.rig.resume_all();
        wait().inspect(|()| self.order().host_saw(clock))
    }
}

pub(super) struct Watched(pub(super) Arc<dyn Backend>, pub(super) Arc<Watch>);

// SAFETY: the providers are the inner back end's.
unsafe impl Backend for Watched {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn devices(&self) -> &[DeviceInfo] {
        self.0.devices()
    }

    fn memory_usage(&self, device: usize) -> Result<MemoryUsage> {
        self.0.memory_usage(device)
    }

    fn provider(
        &self,
        kind: MemoryKind,
        device: usize,
        flags: AllocFlags,
    ) -> Result<Arc<dyn MemoryProvider>> {
        Ok(Arc::new(Provider(
            self.0.provider(kind, device, flags)?,
            self.1.clone(),
            Mutex::default(),
        )))
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }
}

impl Streams for Watched {
    fn create_stream(&self, device: usize, order: StreamOrder) -> Result<Arc<dyn DriverStream>> {
        let inner = self.0.streams().expect("there are streams").create_stream(device, order)?;
        let number = self.1.order().add_stream(inner.order(), device);
        self.1
            .unwatched
            .lock()
            .unwrap()
            .insert(inner.native_handle(), (Arc::downgrade(&inner), number));
        Ok(Arc::new(Stream { inner, number, watch: self.1.clone() }))
    }

    unsafe fn adopt_stream(
        &self,
        _: usize,
        _: usize,
        _: StreamOrder,
    ) -> Result<Arc<dyn DriverStream>> {
        panic!("the checker cannot see the work of an adopted stream")
    }

    unsafe fn adopt_event(&self, _: usize, _: usize) -> Result<Arc<dyn DriverEvent>> {
        panic!("the checker cannot see what an adopted event follows")
    }

    fn device_wait(&self) -> Option<&dyn DeviceWait> {
        self.0.streams()?.device_wait().and(Some(self))
    }
}

impl Watched {
    fn inner_wait(&self) -> &dyn DeviceWait {
        self.0.streams().and_then(|it| it.device_wait()).expect("it has been offered")
    }
}

impl DeviceWait for Watched {
    fn driver_id(&self) -> usize {
        self.inner_wait().driver_id()
    }

    /// The driver always waits, so that a flaw shows to the checker alone.
    fn synchronize_devices(&self) -> Result<()> {
        let is_seen = |device| match self.1.flaw {
            Some(Flaw::WaitsForOneDevice) => device == 0,
            flaw => flaw != Some(Flaw::ForgetsLaunches),
        };
        let clock = self.1.order().record_devices(is_seen);
        self.1.block_on(&clock, || self.inner_wait().synchronize_devices())
    }
}

/// Memory that goes back to the driver counts as used by the host.
struct Provider(Arc<dyn MemoryProvider>, Arc<Watch>, Mutex<Mapped>);

/// The mapped granules, by handle: the length of each, and its number in the order.
type Mapped = BTreeMap<usize, (usize, usize)>;

// SAFETY: each call is passed on.
unsafe impl MemoryProvider for Provider {
    fn info(&self) -> &ProviderInfo {
        self.0.info()
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        self.0.alloc(size, align)
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        self.1.order().use_on_host(allocation.address..allocation.address + allocation.len);
        self.1.rig.before_free();
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.free(allocation) }
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.0.virtual_memory().and(Some(self))
    }
}

impl Provider {
    fn memory(&self) -> &dyn VirtualMemory {
        self.0.virtual_memory().expect("it has been offered")
    }

    fn aliases(&self) -> &dyn Aliasing {
        self.memory().aliasing().expect("it has been offered")
    }
}

impl VirtualMemory for Provider {
    fn granularity(&self) -> usize {
        self.memory().granularity()
    }

    fn reserve(&self, len: usize) -> Result<usize> {
        self.memory().reserve(len)
    }

    unsafe fn unreserve(&self, address: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.memory().unreserve(address, len) }
    }

    fn create(&self, len: usize) -> Result<Granule> {
        self.memory().create(len)
    }

    unsafe fn map(&self, granule: &mut Granule, address: usize) -> Result<()> {
        let len = granule.len;
        let twin = self.2.lock().unwrap().iter().find(|(_, it)| it.0 == len).map(|(it, _)| *it);
        // SAFETY: the caller's promise is the same. The flaw is tried only on `sim`.
        unsafe {
            if let Some(handle) = twin.filter(|_| self.1.flaw == Some(Flaw::SharesGranules)) {
                return self.map_alias(&Granule { len, handle }, address);
            }
            self.memory().map(granule, address)?;
        }
        let number = self.1.order().map(address, len);
        self.2.lock().unwrap().insert(granule.handle, (len, number));
        Ok(())
    }

    unsafe fn unmap(&self, granule: &mut Granule, address: usize) -> Result<()> {
        let handle = granule.handle;
        self.1.order().use_on_host(address..address + granule.len);
        // SAFETY: the caller's promise is the same.
        unsafe { self.memory().unmap(granule, address) }?;
        self.2.lock().unwrap().remove(&handle);
        self.1.order().unmap(address);
        Ok(())
    }

    unsafe fn release(&self, granule: &Granule) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.memory().release(granule) }
    }

    fn aliasing(&self) -> Option<&dyn Aliasing> {
        self.memory().aliasing().and(Some(self))
    }
}

impl Aliasing for Provider {
    unsafe fn map_alias(&self, granule: &Granule, address: usize) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.aliases().map_alias(granule, address) }?;
        let (len, number) = self.2.lock().unwrap()[&granule.handle];
        self.1.order().map_alias(number, address, len);
        Ok(())
    }

    unsafe fn unmap_alias(&self, granule: &Granule, address: usize) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.aliases().unmap_alias(granule, address) }
            .inspect(|()| self.1.order().unmap(address))
    }
}

struct Stream {
    inner: Arc<dyn DriverStream>,
    number: usize,
    watch: Arc<Watch>,
}

impl Stream {
    fn now(&self) -> Clock {
        self.watch.order().record(self.number)
    }
}

// SAFETY: each call is passed on. A flaw breaks that, on `sim` alone, which refuses what follows.
unsafe impl DriverStream for Stream {
    fn order(&self) -> StreamOrder {
        self.inner.order()
    }

    fn native_handle(&self) -> usize {
        self.inner.native_handle()
    }

    fn record(&self) -> Result<Arc<dyn DriverEvent>> {
        let clock = self.now();
        Ok(Arc::new(Event { inner: self.inner.record()?, clock, watch: self.watch.clone() }))
    }

    fn wait(&self, event: &Arc<dyn DriverEvent>) -> Result<()> {
        if self.watch.shows(Flaw::SkipsWaits) {
            return Ok(());
        }
        let event: &Event = (&**event as &dyn Any).downcast_ref().expect("a watched event");
        self.inner.wait(&event.inner)?;
        self.watch.order().wait(self.number, &event.clock);
        self.watch.inserted_waits.fetch_add(self.watch.is_in_pool.load(Relaxed).into(), Relaxed);
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        self.watch.block_on(&self.now(), || self.inner.synchronize())
    }

    unsafe fn copy(&self, dst: usize, src: usize, len: usize) -> Result<()> {
        self.watch.rig.before_copy(dst, src);
        // SAFETY: the caller's promise is the same.
        unsafe { self.inner.copy(dst, src, len) }?;
        [dst, src].into_iter().for_each(|at| self.watch.use_on(self.number, at..at + len));
        Ok(())
    }

    unsafe fn fill(&self, dst: usize, len: usize, pattern: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same. The driver gets the two ends, to save time.
        unsafe {
            self.inner.fill(dst, pattern.len(), pattern)?;
            self.inner.fill(dst + len - pattern.len(), pattern.len(), pattern)?;
        }
        self.watch.use_on(self.number, dst..dst + len);
        Ok(())
    }

    fn on_completion(&self, callback: Callback) -> Result<()> {
        let (clock, watch) = (self.now(), self.watch.clone());
        self.inner.on_completion(Box::new(move |outcome| {
            callback(outcome.inspect(|()| watch.order().host_saw(&clock)));
        }))
    }

    fn is_capturing(&self) -> Result<bool> {
        self.inner.is_capturing()
    }

    fn graph_capture(&self) -> Option<&dyn GraphCapture> {
        self.inner.graph_capture().filter(|_| self.watch.flaw != Some(Flaw::IgnoresCaptures))
    }
}

struct Event {
    inner: Arc<dyn DriverEvent>,
    clock: Clock,
    watch: Arc<Watch>,
}

// SAFETY: as for `Stream`.
unsafe impl DriverEvent for Event {
    fn native_handle(&self) -> usize {
        self.inner.native_handle()
    }

    fn is_complete(&self) -> Result<bool> {
        let is_complete = self.inner.is_complete()?;
        if is_complete {
            self.watch.order().host_saw(&self.clock);
        } else if self.watch.fruitless_polls.fetch_add(1, Relaxed) == PATIENCE {
            self.watch.rig.resume_all();
        }
        Ok(is_complete || self.watch.shows(Flaw::IgnoresPolls))
    }

    fn synchronize(&self) -> Result<()> {
        self.watch.block_on(&self.clock, || self.inner.synchronize())
    }
}
