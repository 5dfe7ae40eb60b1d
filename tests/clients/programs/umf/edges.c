// Tables, and pools at their limits. Result codes of queries are negated.
#include "common.h"

static umf_memory_pool_handle_t new_pool(const umf_memory_pool_ops_t *ops, umf_memory_provider_handle_t provider) {
    umf_memory_pool_handle_t pool;
    OK(umfPoolCreate(ops, provider, NULL, UMF_POOL_CREATE_FLAG_OWN_PROVIDER, &pool));
    return pool;
}

// The last error if an allocation failed, and 0 if it did not.
static int refusal(umf_memory_pool_handle_t pool, void *block) {
    return block ? umfPoolFree(pool, block) : umfPoolGetLastAllocationError(pool);
}

static umf_result_t refuse_all(void *state, umf_ctl_query_source_t source, const char *path, void *value,
                               size_t size, umf_ctl_query_type_t kind, va_list wildcards) {
    return UMF_RESULT_ERROR_INVALID_ARGUMENT;
}

static void tables(void) {
    subject = "table: ";
    umf_memory_provider_handle_t provider;
    umf_memory_pool_handle_t pool;
    size_t size = 0;
    umf_memory_provider_ops_t ops = provider_ops(3);
    SHOW("version", umfGetCurrentVersion());
    SHOW("too new", umfMemoryProviderCreate(&ops, NULL, &provider));
    ops = provider_ops(2), ops.free = NULL;
    SHOW("without free", umfMemoryProviderCreate(&ops, NULL, &provider));
    ops = provider_ops(2), ops.get_cache_line_size = NULL;
    SHOW("without a cache line", umfMemoryProviderCreate(&ops, NULL, &provider));
    ops = provider_ops(1), ops.ext_ctl = refuse_all;
    SHOW("refusing post_initialize", umfMemoryProviderCreate(&ops, NULL, &provider));
    ops.version = UMF_MAKE_VERSION(1, 0);
    SHOW("refusing it in version 1.0", umfMemoryProviderCreate(&ops, NULL, &provider));
    ops = provider_ops(0);
    OK(umfMemoryProviderCreate(&ops, NULL, &provider));
    SHOW("old cache line", umfMemoryProviderGetCacheLineSize(provider, &size) ?: size);
    SHOW("no purge", umfMemoryProviderPurgeLazy(provider, &size, PAGE));
    SHOW("no split", umfMemoryProviderAllocationSplit(provider, &size, 2, 1));
    SHOW("unknown flag", umfPoolCreate(umfProxyPoolOps(), provider, NULL, 4, &pool));
    SHOW("null pool table", umfPoolCreate(NULL, provider, NULL, 0, &pool));
    SHOW("null provider", umfPoolCreate(umfProxyPoolOps(), NULL, NULL, 0, &pool));
    SHOW("destroy null provider", umfMemoryProviderDestroy(NULL));
    SHOW("destroy null params", umfDisjointPoolParamsDestroy(NULL));
    SHOW("unknown node", ctl("provider", provider, "nonsense"));
}

static void pool_edges(const char *name, const umf_memory_pool_ops_t *ops) {
    subject = name;
    umf_memory_pool_handle_t pool = new_pool(ops, user_provider()), owner;
    size_t size = 7;
    char *small = umfPoolMalloc(pool, 100), *large = umfPoolMalloc(pool, 5000001);
    SHOW("free null", umfPoolFree(pool, NULL));
    SHOW("umfFree null", umfFree(NULL));
    SHOW("umfFree foreign", umfFree(&size));
    SHOW("pool of foreign", umfPoolByPtr(&size, &owner));
    SHOW("size of null", umfPoolMallocUsableSize(pool, NULL, &size) ?: size);
    SHOW("size of foreign", umfPoolMallocUsableSize(pool, &size, &size));
    SHOW("size inside small", umfPoolMallocUsableSize(pool, small + 8, &size) ?: size);
    SHOW("size inside large", umfPoolMallocUsableSize(pool, large + 8, &size) ?: size);
    SHOW("calloc out of reach", refusal(pool, umfPoolCalloc(pool, 1, 1)));
    SHOW("base", large - (char *)property(large + 8, UMF_MEMORY_PROPERTY_BASE_ADDRESS));
    SHOW("pool property", property(small, UMF_MEMORY_PROPERTY_POOL_HANDLE) == (long)pool);
    SHOW("pointer type", property(small, UMF_MEMORY_PROPERTY_POINTER_TYPE));
    SHOW("context", property(small, UMF_MEMORY_PROPERTY_CONTEXT));
    SHOW("invalid property", property(small, UMF_MEMORY_PROPERTY_INVALID));
    const char *nodes[] = {"params.capacity", "params.min_bucket_size", "params.slab_min_size",
                           "params.max_poolable_size", "stats.alloc_num", "buckets.count",
                           "buckets.2.size", "buckets.46.size", "buckets.99.size", "nonsense"};
    for (int i = 0; i < 10; i++) SHOW(nodes[i], ctl("pool", pool, nodes[i]));
    SHOW("late write", umfCtlSet("umf.pool.by_handle.{}.params.capacity", &size, sizeof size, pool));
    SHOW("trim", umfPoolTrimMemory(pool, 0));
    room = outstanding;
    SHOW("full, unpooled", refusal(pool, umfPoolMalloc(pool, 9 << 20)));
    SHOW("full, pooled", refusal(pool, umfPoolMalloc(pool, 1 << 20)));
    room = SIZE_MAX;
    OK(umfPoolFree(pool, small));
    OK(umfPoolDestroy(pool));
    SHOW("left after destroy", outstanding);
    outstanding = 0;
}

static void disjoint(void) {
    subject = "disjoint: ";
    umf_memory_pool_handle_t pool = new_pool(umfDisjointPoolOps(), user_provider()), owner;
    size_t size;
    SHOW("size 0", umfPoolMalloc(pool, 0));
    char *kept = umfPoolMalloc(pool, 100), *freed = umfPoolMalloc(pool, 100);
    OK(umfPoolFree(pool, freed));
    SHOW("pool of a free chunk", umfPoolByPtr(freed, &owner));
    SHOW("size of a free chunk", umfPoolMallocUsableSize(pool, freed, &size));
    SHOW("free inside", umfPoolFree(pool, kept + 8));
    OK(umfPoolTrimMemory(pool, 0));
    size_t before = outstanding;
    OK(refusal(pool, umfPoolAlignedMalloc(pool, 3 << 20, PAGE)));
    SHOW("alignment of a page, as asked", last_alignment);
    OK(refusal(pool, umfPoolMalloc(pool, 2 << 20)));
    room = before + (3 << 20);
    SHOW("full of idle memory", refusal(pool, umfPoolMalloc(pool, 3 << 20)));
    room = SIZE_MAX;
    SHOW("count by name", umfCtlGet("umf.pool.by_name.{}.count", &size, sizeof size, "disjoint") ?: size);
    SHOW("unknown name", umfCtlGet("umf.pool.by_name.none.count", &size, sizeof size));
}

static void built_in(const char *name, const umf_memory_provider_ops_t *ops, void *params) {
    subject = name;
    umf_memory_provider_handle_t provider;
    const char *text;
    char *at, *other;
    size_t size = 0;
    SHOW("null params", umfMemoryProviderCreate(ops, NULL, &provider));
    OK(umfMemoryProviderCreate(ops, params, &provider));
    OK(umfMemoryProviderGetName(provider, &text));
    SHOW(text, umfMemoryProviderGetMinPageSize(provider, NULL, &size) ?: size);
    OK(umfMemoryProviderAlloc(provider, 4 * PAGE, PAGE, (void **)&at));
    SHOW("allocated", ctl("provider", provider, "stats.allocated_memory"));
    SHOW("purge", umfMemoryProviderPurgeForce(provider, at, PAGE));
    SHOW("split", umfMemoryProviderAllocationSplit(provider, at, 4 * PAGE, PAGE));
    SHOW("merge", umfMemoryProviderAllocationMerge(provider, at, at + PAGE, 4 * PAGE));
    SHOW("free", umfMemoryProviderFree(provider, at, 4 * PAGE));
    SHOW("peak", ctl("provider", provider, "stats.peak_memory"));
    SHOW("alignment 3", umfMemoryProviderAlloc(provider, PAGE, 3, (void **)&other));
    SHOW("too large", umfMemoryProviderAlloc(provider, (size_t)1 << 60, 0, (void **)&other));
    umf_memory_pool_handle_t pool = new_pool(umfDisjointPoolOps(), provider);
    SHOW("calloc", refusal(pool, umfPoolCalloc(pool, 1, 1)));
    OK(umfPoolDestroy(pool));
}

void edges(const char *path) {
    tables();
    pool_edges("disjoint: ", umfDisjointPoolOps());
    pool_edges("proxy: ", umfProxyPoolOps());
    umf_os_memory_provider_params_handle_t os;
    umf_file_memory_provider_params_handle_t file;
    umf_fixed_memory_provider_params_handle_t fixed;
    OK(umfOsMemoryProviderParamsCreate(&os));
    OK(umfFileMemoryProviderParamsCreate(path, &file));
    OK(umfFixedMemoryProviderParamsCreate(aligned_alloc(PAGE, 1 << 20), 1 << 20, &fixed));
    built_in("os: ", umfOsMemoryProviderOps(), os);
    built_in("file: ", umfFileMemoryProviderOps(), file);
    built_in("fixed: ", umfFixedMemoryProviderOps(), fixed);
    disjoint();
}
