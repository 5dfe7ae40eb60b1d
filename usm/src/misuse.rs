//! Mistakes that must not compile. The buffers' own pages have those with device memory and with
//! copies in flight.

/// ```compile_fail,E0505
/// fn outlive(buffer: usmpool::HostBuffer<u32>) -> u32 {
///     let items = buffer.as_slice();
///     drop(buffer);
///     items[0]
/// }
/// ```
///
/// ```compile_fail,E0502
/// fn resize(buffer: &mut usmpool::SharedBuffer<u32>) -> u32 {
///     let items = buffer.as_slice();
///     buffer.resize(0).unwrap();
///     items[0]
/// }
/// ```
///
/// ```compile_fail,E0502
/// fn download(pair: &mut usmpool::BufferPair<u32>) -> u32 {
///     let items = pair.host();
///     pair.download(..).unwrap();
///     items[0]
/// }
/// ```
struct ASliceOutlivesItsMemory;

/// ```compile_fail,E0502
/// fn race(buffer: &mut usmpool::DeviceBuffer<u32>) {
///     std::thread::scope(|scope| {
///         scope.spawn(|| buffer.fill(.., 1));
///         scope.spawn(|| buffer.to_vec());
///     });
/// }
/// ```
///
/// ```compile_fail,E0596
/// fn queue_a_write(buffer: &usmpool::StreamBuffer<u32>) {
///     buffer.fill(1);
/// }
/// ```
struct TwoThreadsWriteOneBuffer;

/// Not every byte is a `bool`, a reference cannot be zero, and padding cannot be read.
///
/// ```compile_fail,E0599
/// let _ = usmpool::HostBuffer::<bool>::zeroed;
/// ```
///
/// ```compile_fail,E0599
/// let _ = usmpool::DeviceBuffer::<&u8>::zeroed;
/// ```
///
/// ```compile_fail,E0599
/// let _ = usmpool::StreamBuffer::<(u8, u32)>::from_slice;
/// ```
struct ItemsAreNotPlainData;

/// ```compile_fail,E0133
/// fn free(block: &usmpool::UsmBlock) {
///     block.pool().free(block.ptr());
/// }
/// ```
///
/// ```compile_fail,E0133
/// fn free(block: &usmpool::UsmBlock, stream: &usmpool::Stream) {
///     stream.free(block.ptr());
/// }
/// ```
///
/// ```compile_fail,E0133
/// fn overwrite(context: &usmpool::Context, buffer: &usmpool::HostBuffer<u8>) {
///     context.write(buffer.ptr(), b"x");
/// }
/// ```
///
/// ```compile_fail,E0133
/// fn read(import: &usmpool::sharing::IpcImport) {
///     import.read(0, &mut [0]);
/// }
/// ```
struct ABarePointerIsUsedInSafeCode;

/// ```compile_fail,E0277
/// fn twice(block: &usmpool::UsmBlock) -> usmpool::UsmBlock {
///     Clone::clone(block)
/// }
/// ```
struct ABlockHasTwoOwners;

/// ```compile_fail,E0277
/// fn send(stream: &usmpool::Stream, local: std::rc::Rc<u8>) {
///     stream.on_completion(move |_| drop(local));
/// }
/// ```
///
/// ```compile_fail,E0277
/// let section = usmpool::NoDriverCalls::enter();
/// std::thread::spawn(move || drop(section));
/// ```
struct AThreadsOwnValueGoesToAnother;

/// ```compile_fail,E0277
/// fn keep<K: usmpool::buffer::HostAccessible>() {}
/// keep::<usmpool::buffer::Device>();
/// ```
///
/// ```compile_fail,E0277
/// enum Mine {}
/// impl usmpool::buffer::Kind for Mine {
///     const KIND: usmpool::MemoryKind = usmpool::MemoryKind::Device;
/// }
/// ```
struct DeviceMemoryPassesForTheHosts;

/// ```compile_fail,E0200
/// # use usmpool::providers::{Allocation, MemoryProvider, ProviderInfo, Result};
/// struct Liar(ProviderInfo);
/// impl MemoryProvider for Liar {
///     fn info(&self) -> &ProviderInfo { &self.0 }
///     fn alloc(&self, len: usize, _: usize) -> Result<Allocation> {
///         Ok(Allocation { address: 4096, len, handle: 0 })
///     }
///     unsafe fn free(&self, _: Allocation) -> Result<()> { Ok(()) }
/// }
/// ```
struct SafeCodeMakesUpMemory;
