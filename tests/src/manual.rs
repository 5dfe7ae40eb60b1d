//! Runs the manual's examples. A published crate could not reach them.

#[doc = include_str!("../../README.md")]
struct Readme;

#[doc = include_str!("../../docs/backends.md")]
struct Backends;

#[doc = include_str!("../../docs/cuda-hip.md")]
struct CudaHip;

#[doc = include_str!("../../docs/numa.md")]
struct Numa;

#[doc = include_str!("../../docs/sharing.md")]
struct Sharing;

#[doc = include_str!("../../docs/sim.md")]
struct Sim;

#[doc = include_str!("../../docs/streams.md")]
struct Streams;

#[doc = include_str!("../../docs/usage.md")]
struct Usage;
