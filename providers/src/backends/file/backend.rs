//! A file as a back end, for the pools and buffers that need one.

use std::sync::Arc;

use super::FileProvider;
use crate::traits::{
    AllocFlags, Backend, DeviceInfo, ErrorKind, MemoryKind, MemoryProvider, MemoryUsage,
    ProviderError, Result, device_at,
};

struct FileBackend {
    provider: Arc<FileProvider>,
    device: [DeviceInfo; 1],
}

impl FileProvider {
    /// A back end named `file`, whose one device has only host memory. All its pools share the file.
    pub fn into_backend(self) -> Arc<dyn Backend> {
        let device = [DeviceInfo::new("mapped file", 0, false)];
        Arc::new(FileBackend { provider: Arc::new(self), device })
    }
}

// SAFETY: there is only one provider.
unsafe impl Backend for FileBackend {
    fn name(&self) -> &str {
        "file"
    }

    fn devices(&self) -> &[DeviceInfo] {
        &self.device
    }

    fn memory_usage(&self, device: usize) -> Result<MemoryUsage> {
        device_at(&self.device, device).map(|_| MemoryUsage::default())
    }

    fn provider(
        &self,
        kind: MemoryKind,
        device: usize,
        _: AllocFlags,
    ) -> Result<Arc<dyn MemoryProvider>> {
        device_at(&self.device, device)?;
        match kind {
            MemoryKind::Host => Ok(self.provider.clone()),
            _ => Err(ProviderError::new(ErrorKind::Unsupported, "a file has only host memory")),
        }
    }
}
