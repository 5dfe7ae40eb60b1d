//! The checks that hand blocks to another process, and to other devices.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context as _, ensure};
use usmpool::sharing::{DmaBufSegment, IpcHandle};
use usmpool::{Config, Context, Memory, PoolDescriptor, UsmBlock, UsmPool};

use crate::options::Device;

/// Drivers share granules and plain allocations by different calls.
const CONFIGS: [&str; 2] = ["1", "vmm=off"];
/// Two chunks of a slab, a large block, and one that spans several granules.
const SIZES: [usize; 4] = [512, 512, 300 << 10, 5 << 20];
const BLOCKS: usize = CONFIGS.len() * SIZES.len();
const TIMEOUT: Duration = Duration::from_secs(60);

/// Bytes that differ from block to block, and show a wrong offset.
fn contents(number: usize) -> Vec<u8> {
    let cycle: Vec<_> = (0..251).map(|at| (at + number) as u8).collect();
    let size = SIZES[number % SIZES.len()];
    let mut bytes = cycle.repeat(size.div_ceil(cycle.len()));
    bytes.truncate(size);
    bytes
}

fn exportable_blocks(context: &Context, memory: Memory) -> anyhow::Result<Vec<UsmBlock>> {
    let mut blocks = Vec::new();
    for config in CONFIGS {
        let descriptor = PoolDescriptor::from(config.parse::<Config>()?).exportable(true);
        let pool = UsmPool::new(context, descriptor)?;
        for size in SIZES {
            blocks.push(UsmBlock::new(&pool, memory, size, 0)?);
        }
    }
    Ok(blocks)
}

/// Has a second process read each block, and answer in it.
pub(super) fn ipc(device: &Device, context: &Context, memory: Memory) -> anyhow::Result<()> {
    let (blocks, mut exports) = (exportable_blocks(context, memory)?, Vec::new());
    for (number, block) in blocks.iter().enumerate() {
        exports.push(block.pool().export_ipc(block.ptr())?);
        // SAFETY: the block is ours, and its handle has gone nowhere yet.
        unsafe { context.write(block.ptr(), &contents(number)) }?;
    }
    run_importer(device, exports.iter().map(|export| export.handle()))?;
    for (number, block) in blocks.iter().enumerate() {
        let mut found = vec![0; block.size()];
        // SAFETY: the importer has exited.
        unsafe { context.read(&mut found, block.ptr()) }?;
        let size = block.size();
        ensure!(found == contents(BLOCKS + number), "a block of {size} bytes lacks the answer");
    }
    Ok(())
}

/// Runs this program as [`import`], with a socket for the handles and for its errors.
fn run_importer<'a>(
    device: &Device,
    mut handles: impl Iterator<Item = &'a IpcHandle>,
) -> anyhow::Result<()> {
    let (mut socket, theirs) = UnixStream::pair()?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let mut importer = Command::new(std::env::current_exe()?)
        .args(["selftest", "--as-importer", "--backend", device.backend.name()])
        .args(["--device", &device.number.to_string()])
        .stdin(OwnedFd::from(theirs.try_clone()?))
        .stdout(Stdio::null())
        .stderr(OwnedFd::from(theirs))
        .spawn()
        .context("cannot start a second process")?;
    let sent = handles.try_for_each(|handle| handle.send(&socket, TIMEOUT));
    let mut stderr = Vec::new();
    let timed_out =
        socket.read_to_end(&mut stderr).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock);
    if timed_out {
        importer.kill()?;
    }
    let (status, stderr) = (importer.wait()?, String::from_utf8_lossy(&stderr));
    ensure!(!timed_out, "the second process did not finish in time");
    ensure!(status.success(), "the second process ended with {status}: {}", stderr.trim());
    Ok(sent?)
}

/// The second process of [`ipc`].
pub(super) fn import(device: &Device) -> anyhow::Result<()> {
    let context = device.context(Config::default())?;
    for number in 0..BLOCKS {
        let block = context.open_ipc(&IpcHandle::receive(io::stdin(), TIMEOUT)?, 0)?;
        let expected = contents(number);
        let mut found = vec![0; expected.len()];
        // SAFETY: the exporter keeps the export, and leaves the block alone until we exit.
        unsafe {
            block.read(0, &mut found)?;
            block.write(0, &contents(BLOCKS + number))?;
        }
        ensure!(found == expected, "a block of {} bytes has other contents", found.len());
    }
    Ok(())
}

/// Only another device could read a dma-buf, so this sees that each range has a place in one.
pub(super) fn dma_buf(context: &Context, memory: Memory) -> anyhow::Result<()> {
    for block in exportable_blocks(context, memory)? {
        let (start, len) = (block.ptr().offset(3), block.size() - 8);
        let export = block.pool().export_dma_buf(start, len)?;
        let mut next = start.address();
        for segment in export.segments() {
            let (addresses, size) = (segment.addresses(), dma_buf_size(segment)?);
            let end = segment.offset() + addresses.len() as u64;
            ensure!(end <= size, "a range ends at {end} in a dma-buf of {size} bytes");
            ensure!(addresses.start == next, "the dma-bufs of a range have a gap");
            next = addresses.end;
        }
        ensure!(next == start.address() + len, "the dma-bufs do not hold all of a range");
    }
    Ok(())
}

fn dma_buf_size(segment: &DmaBufSegment) -> anyhow::Result<u64> {
    let mut file = File::from(segment.as_fd().try_clone_to_owned()?);
    file.seek(SeekFrom::End(0)).context("the descriptor is no dma-buf")
}
