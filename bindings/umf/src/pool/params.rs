//! The parameters of the built-in pools.

use std::ffi::{CStr, CString};

use usmpool_pools::{IdleLimit, PoolParams};

use crate::boundary::{
    Out, export_params, export_setters, exports, into_handle, require, short_name,
};
use crate::ctl::defaults::{Family, settings_for};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PoolType {
    Disjoint,
    Proxy,
    Scalable,
    Jemalloc,
}

impl PoolType {
    pub(super) fn name(self) -> &'static CStr {
        match self {
            Self::Disjoint => c"disjoint",
            Self::Proxy => c"proxy",
            Self::Scalable => c"scalable",
            Self::Jemalloc => c"jemalloc",
        }
    }

    /// Whether it stands for a general-purpose allocator, which takes only the CPU's memory.
    pub(super) fn is_heap(self) -> bool {
        matches!(self, Self::Scalable | Self::Jemalloc)
    }
}

/// One struct serves all types, and each reads its own fields.
#[derive(Clone)]
pub(super) struct BuiltinParams {
    pub(super) name: CString,
    pub(super) slab_min_size: usize,
    pub(super) max_poolable_size: usize,
    pub(super) capacity: usize,
    /// 0 stands for the provider's cache line.
    pub(super) min_bucket_size: usize,
    pub(super) trace: i32,
    pub(super) idle_limit: IdleLimit,
    pub(super) granularity: usize,
    pub(super) keep_all: bool,
}

impl BuiltinParams {
    pub(super) fn new(pool_type: PoolType) -> Self {
        Self {
            name: pool_type.name().into(),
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

    /// Takes on the disjoint pool's defaults that `umfCtlSet` and `UMF_CONF` have given for its name.
    pub(super) fn apply_defaults(&mut self) {
        for setting in settings_for(Family::Pool, &self.name()) {
            let Some(value) = setting.number() else { continue };
            match setting.path.as_str() {
                "params.slab_min_size" => self.slab_min_size = value,
                "params.max_poolable_size" => self.max_poolable_size = value,
                "params.capacity" => self.capacity = value,
                "params.min_bucket_size" if value.is_power_of_two() => self.min_bucket_size = value,
                "params.pool_trace" => self.trace = value.try_into().unwrap_or(i32::MAX),
                _ => {}
            }
        }
    }

    pub(super) fn for_pool(&self, pool_type: PoolType) -> PoolParams {
        let mut params = match pool_type {
            PoolType::Disjoint => {
                PoolParams::size_classes(self.max_poolable_size, self.capacity, self.slab_min_size)
            }
            PoolType::Proxy => PoolParams::PASS_THROUGH,
            PoolType::Scalable | PoolType::Jemalloc => PoolParams::TUNED,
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

export_params!(BuiltinParams: umfDisjointPoolParamsDestroy, umfDisjointPoolParamsSetName);
export_params!(BuiltinParams: umfJemallocPoolParamsDestroy, umfJemallocPoolParamsSetName);

export_setters! {
    BuiltinParams:
    umfDisjointPoolParamsSetSlabMinSize => slab_min_size: usize,
    umfDisjointPoolParamsSetMaxPoolableSize => max_poolable_size: usize,
    umfDisjointPoolParamsSetCapacity => capacity: usize,
    umfDisjointPoolParamsSetTrace => trace: i32,
    umfScalablePoolParamsSetKeepAllMemory => keep_all: bool,
}

exports! {
    fn umfDisjointPoolParamsCreate(out: Out<usize>) {
        out.set(into_handle(BuiltinParams::new(PoolType::Disjoint)))
    }

    fn umfDisjointPoolParamsSetMinBucketSize(params: &mut BuiltinParams, size: usize) {
        require(size.is_power_of_two())?;
        params.min_bucket_size = size;
        Ok(())
    }

    fn umfDisjointPoolParamsSetSharedLimits(params: &mut BuiltinParams, limit: Option<&IdleLimit>) {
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
        out.set(into_handle(BuiltinParams::new(PoolType::Scalable)))
    }

    fn umfScalablePoolParamsDestroy(params: Box<BuiltinParams>) {
        drop(params);
        Ok(())
    }

    fn umfScalablePoolParamsSetName(params: &mut BuiltinParams, name: &CStr) {
        params.name = short_name(name);
        Ok(())
    }

    fn umfJemallocPoolParamsCreate(out: Out<usize>) {
        out.set(into_handle(BuiltinParams::new(PoolType::Jemalloc)))
    }

    /// Arenas keep threads apart, and here each thread has a cache of its own.
    fn umfJemallocPoolParamsSetNumArenas(_params: &mut BuiltinParams, _count: usize) {
        Ok(())
    }

    fn umfScalablePoolParamsSetGranularity(params: &mut BuiltinParams, granularity: usize) {
        require(granularity != 0)?;
        params.granularity = granularity;
        Ok(())
    }
}
