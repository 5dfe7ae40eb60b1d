//! Shares pooled blocks with a second process, which reads them and answers in place.
//!
//! `cargo run -p usmpool --example ipc [BACKEND]` runs on `system` unless told otherwise.

use std::error::Error;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;
use std::{env, io};

use usmpool::sharing::IpcHandle;
use usmpool::{Context, Memory, PoolDescriptor, UsmBlock, UsmPool};

/// A chunk of a slab, a large block, and one that spans several granules.
const SIZES: [usize; 3] = [512, 1 << 20, 9 << 20];
const PATIENCE: Duration = Duration::from_secs(30);
const QUESTION: &[u8; 4] = b"ping";
const ANSWER: &[u8; 4] = b"pong";

fn main() -> Result<(), Box<dyn Error>> {
    let backend = env::args().nth(1).unwrap_or_else(|| "system".to_owned());
    let context = Context::open(&backend)?;
    match env::args().nth(2).as_deref() {
        Some("importer") => import(&context),
        _ => export(&context),
    }
}

fn export(context: &Context) -> Result<(), Box<dyn Error>> {
    let pool = UsmPool::new(context, PoolDescriptor::new().exportable(true))?;
    let (socket, theirs) = UnixStream::pair()?;
    let mut importer = Command::new(env::current_exe()?)
        .args([context.backend().name(), "importer"])
        .stdin(OwnedFd::from(theirs))
        .spawn()?;

    let mut shared = Vec::new();
    for size in SIZES {
        let block = UsmBlock::new(&pool, Memory::device(0), size, 0)?;
        // SAFETY: the block is ours, and not yet shared.
        unsafe { context.fill(block.ptr(), size, QUESTION) }?;
        let export = pool.export_ipc(block.ptr())?;
        export.handle().send(&socket, PATIENCE)?;
        shared.push((block, export));
    }
    // The exports have to last until the importer has finished. Its own waits are bounded.
    if !importer.wait()?.success() {
        return Err("the importer failed".into());
    }

    for (block, _export) in shared {
        let mut last = [0; 4];
        // SAFETY: the importer has exited.
        unsafe { context.read(&mut last, block.ptr().offset(block.size() - 4)) }?;
        assert_eq!(&last, ANSWER);
        println!("exporter: the block of {} bytes ends in {}", block.size(), last.escape_ascii());
    }
    Ok(())
}

fn import(context: &Context) -> Result<(), Box<dyn Error>> {
    for size in SIZES {
        let handle = IpcHandle::receive(io::stdin(), PATIENCE)?;
        let block = context.open_ipc(&handle, 0)?;
        let mut bytes = vec![0; size];
        // SAFETY: the exporter keeps the export, and leaves the block alone until we exit.
        unsafe {
            block.read(0, &mut bytes)?;
            block.write(size - 4, ANSWER)?;
        }
        assert_eq!(bytes, QUESTION.repeat(size / 4));
        println!("importer: read {size} bytes from {} allocations", handle.identities().len());
    }
    Ok(())
}
