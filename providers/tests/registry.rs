//! Opening back ends by name.

use usmpool_providers::{AllocFlags, BACKEND_NAMES, ErrorKind, MemoryKind, open_backend};

#[test]
fn built_in_back_ends_open_and_name_their_providers() {
    for name in ["system", "sim"] {
        let backend = open_backend(name).unwrap();
        assert_eq!(backend.name(), name);
        for kind in MemoryKind::ALL {
            let provider = backend.provider(kind, 0, AllocFlags::NONE).unwrap();
            assert_eq!(provider.info().name, format!("{name}-{kind}"));
            let block = provider.alloc(1, 0).unwrap();
            // SAFETY: the block is live and unused.
            unsafe { provider.free(block) }.unwrap();
        }
    }
}

#[test]
fn an_unknown_name_lists_the_known_ones() {
    let error = open_backend("vulkan").err().unwrap();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(BACKEND_NAMES.iter().all(|name| error.message().contains(name)), "{error}");
}
