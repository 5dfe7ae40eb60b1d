//! Pools whose memory is a file.

use std::os::unix::fs::MetadataExt;

use usmpool::providers::file::{FileProvider, Visibility};

use super::*;

#[test]
fn a_trim_gives_the_disk_blocks_back() {
    for config in ["1", "1;4M,4,64K;large_blocks=off", "0"] {
        let file = tempfile::NamedTempFile::new().unwrap();
        let on_disk = || file.as_file().metadata().unwrap().blocks() as usize * 512;
        let provider = unsafe { FileProvider::open(&file, Visibility::Shared) }.unwrap();
        let context = context_with(&provider.into_backend(), config.parse::<Config>().unwrap());
        let pool = context.default_pool();
        let blocks = [512, 300_000, 256 * MIB].map(|size| {
            let block = UsmBlock::new(pool, Memory::host(), size, 0).unwrap();
            unsafe { context.write(block.ptr(), &sample(512, 1)) }.unwrap();
            block
        });
        assert!(on_disk() > 256 * MIB);
        drop(blocks);
        pool.trim(0).unwrap();
        // The file system may keep a block or two of its own index.
        assert_eq!((pool.stats().reserved(), on_disk() / (64 << 10)), (0, 0));
    }
}
