//! Pooled unified shared memory for accelerators.
