//! The parameters of the built-in pools.

use std::ffi::{CStr, CString};

use usmpool_pools::{IdleLimit, PoolParams};

use crate::boundary::{Out, export_params, export_setters, exports, into_handle, require};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Design {
    Disjoint,
    Proxy,
    Scalable,
}

impl Design {
    pub(super) fn name(self) -> &'static CStr {
        match self {
            Self::Disjoint => c"disjoint",
            Self::Proxy => c"proxy",
            Self::Scalable => c"scalable",
        }
    }
}

/// One struct serves all three designs, and each reads its own fields.
#[derive(Clone)]
pub(crate) struct Params {
    pub(super) name: CString,
    pub(crate) slab_min_size: usize,
    pub(crate) max_poolable_size: usize,
    pub(crate) capacity: usize,
    /// 0 stands for the provider's cache line.
    pub(crate) min_bucket_size: usize,
    pub(crate) trace: i32,
    pub(super) idle_limit: IdleLimit,
    pub(super) granularity: usize,
    pub(super) keep_all: bool,
}

impl Params {
    pub(super) fn new(design: Design) -> Self {
        Self {
            name: design.name().into(),
            slab_min_size: 64 << 10,
            max_poolable_size: 2 << 20,
            capacity: 4,
            min_bucket_size: 0,
            trace: 0,
            idle_limit: IdleLimit::default(),
            granularity: 0,
            keep_all: false,
        }
    }

    pub(super) fn name(&self) -> String {
        self.name.to_string_lossy().into_owned()
    }

    pub(super) fn for_pool(&self, design: Design) -> PoolParams {
        let mut params = match design {
            Design::Disjoint => {
                PoolParams::size_classes(self.max_poolable_size, self.capacity, self.slab_min_size)
            }
            Design::Proxy => PoolParams::PASS_THROUGH,
            Design::Scalable => PoolParams::TUNED,
        };
        params.min_bucket_size = self.min_bucket_size;
        params
    }

    /// Takes on what is in force, for `umfCtlGet` to report.
    pub(super) fn adopt(&mut self, params: &PoolParams) {
        self.slab_min_size = params.slab_min_size;
        self.max_poolable_size = params.max_poolable_size;
        self.capacity = params.capacity;
        self.min_bucket_size = params.min_bucket_size;
    }
}

export_params!(Params: umfDisjointPoolParamsDestroy, umfDisjointPoolParamsSetName);
export_params!(Params: umfScalablePoolParamsDestroy, umfScalablePoolParamsSetName);

export_setters! {
    Params:
    umfDisjointPoolParamsSetSlabMinSize => slab_min_size: usize,
    umfDisjointPoolParamsSetMaxPoolableSize => max_poolable_size: usize,
    umfDisjointPoolParamsSetCapacity => capacity: usize,
    umfDisjointPoolParamsSetTrace => trace: i32,
    umfScalablePoolParamsSetKeepAllMemory => keep_all: bool,
}

exports! {
    fn umfDisjointPoolParamsCreate(out: Out<usize>) {
        out.set(into_handle(Params::new(Design::Disjoint)))
    }

    fn umfDisjointPoolParamsSetMinBucketSize(params: &mut Params, size: usize) {
        require(size.is_power_of_two())?;
        params.min_bucket_size = size;
        Ok(())
    }

    fn umfDisjointPoolParamsSetSharedLimits(params: &mut Params, limit: Option<&IdleLimit>) {
        params.idle_limit = limit.cloned().unwrap_or_default();
        Ok(())
    }

    fn umfDisjointPoolSharedLimitsCreate(bytes: usize, out: Out<usize>) {
        out.set(into_handle(IdleLimit::new(bytes)))
    }

    fn umfDisjointPoolSharedLimitsDestroy(limit: Option<Box<IdleLimit>>) {
        drop(limit);
        Ok(())
    }

    fn umfScalablePoolParamsCreate(out: Out<usize>) {
        out.set(into_handle(Params::new(Design::Scalable)))
    }

    fn umfScalablePoolParamsSetGranularity(params: &mut Params, granularity: usize) {
        require(granularity != 0)?;
        params.granularity = granularity;
        Ok(())
    }
}
