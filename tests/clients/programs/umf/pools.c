// The built-in pools: their parameters, and every call that takes a pool.
#include "common.h"

// UMF installs this header only with a build that has the pool.
const umf_memory_pool_ops_t *umfJemallocPoolOps(void);
umf_result_t umfJemallocPoolParamsCreate(void **params), umfJemallocPoolParamsDestroy(void *params);
umf_result_t umfJemallocPoolParamsSetNumArenas(void *params, size_t count);
umf_result_t umfJemallocPoolParamsSetName(void *params, const char *name);

static umf_memory_pool_handle_t pool, owner;
static umf_memory_provider_handle_t provider;
static umf_ipc_handler_handle_t handler;
static umf_ipc_handle_t handle;
static const char *label;
static size_t size, largest;
static void *at;

static long outcome(void *block) { return block ? 0 : -1 - (long)umfPoolGetLastAllocationError(pool); }

static void use(const umf_memory_pool_ops_t *ops, void *params) {
    OK(umfPoolCreate(ops, os_provider(), params, UMF_POOL_CREATE_FLAG_OWN_PROVIDER, &pool));
    OK(umfPoolGetName(pool, &label));
    SHOW(label, umfPoolGetMemoryProvider(pool, &provider));
    TRY(outcome(umfPoolMalloc(pool, 0)));
    TRY(outcome(umfPoolMalloc(pool, SIZE_MAX / 2)));
    TRY(outcome(umfPoolCalloc(pool, 3, 5)));
    TRY(outcome(umfPoolRealloc(pool, umfPoolMalloc(pool, 8), MIB)));
    TRY(umfPoolRealloc(pool, umfPoolMalloc(pool, 8), 0) != NULL);
    TRY(umfPoolAlignedMalloc(pool, 0, 64) != NULL);
    TRY(umfPoolCalloc(pool, 0, 8) != NULL);
    TRY((long)umfPoolAlignedMalloc(pool, 100, MIB) % MIB);
    char *block = umfPoolMalloc(pool, 100);
    umf_memory_properties_handle_t properties;
    OK(umfGetMemoryPropertiesHandle(block, &properties));
    CALL(umfGetMemoryPropertySize(properties, UMF_MEMORY_PROPERTY_BASE_SIZE, &size) ?: size);
    CALL(umfGetMemoryPropertySize(properties, UMF_MEMORY_PROPERTY_INVALID, &size));
    CALL(umfGetMemoryProperty(properties, UMF_MEMORY_PROPERTY_BASE_SIZE, &size, 1));
    CALL(umfPoolByPtr(block, &owner) ?: owner == pool);
    CALL(umfPoolByPtr(&size, &owner) + 10 * !owner);
    CALL(umfCtlGet("umf.pool.by_handle.{}.stats.{}", &size, sizeof size, pool, "alloc_count") ?: size);
    CALL(umfPoolGetIPCHandler(pool, &handler));
    CALL(umfPoolGetIPCHandleSize(pool, &size));
    CALL(umfGetIPCHandle(block, &handle, &size));
    CALL(umfFree(block));
    CALL(umfPoolTrimMemory(pool, 0));
    CALL(umfPoolDestroy(pool));
}

static void without_a_pool(void) {
    subject = "no pool: ";
    TRY(umfPoolMalloc(NULL, 1));
    TRY(umfPoolAlignedMalloc(NULL, 1, 8));
    TRY(umfPoolCalloc(NULL, 1, 1));
    TRY(umfPoolRealloc(NULL, NULL, 1));
    TRY(umfPoolFree(NULL, NULL));
    TRY(umfPoolMallocUsableSize(NULL, NULL, &size));
    TRY(umfPoolGetLastAllocationError(NULL));
    TRY(umfPoolGetName(NULL, &label));
    TRY(umfPoolGetMemoryProvider(NULL, &provider));
    TRY(umfPoolSetTag(NULL, NULL, NULL));
    TRY(umfPoolGetTag(NULL, &at));
    TRY(umfPoolTrimMemory(NULL, 0));
    TRY(umfPoolDestroy(NULL));
    TRY(umfPoolByPtr(NULL, &owner));
    TRY(umfPoolByPtr(&size, NULL));
    TRY(umfPoolGetIPCHandler(NULL, &handler));
    TRY(umfPoolGetIPCHandleSize(NULL, &size));
    TRY(umfGetIPCHandle(NULL, &handle, &size));
    TRY(umfPutIPCHandle(NULL));
    TRY(umfCloseIPCHandle(&size));
    TRY(umfGetMemoryProperty(NULL, UMF_MEMORY_PROPERTY_BASE_SIZE, &size, sizeof size));
}

static void disjoint(void) {
    umf_disjoint_pool_params_handle_t params;
    subject = "disjoint pool: ";
    TRY(umfDisjointPoolParamsCreate(NULL));
    TRY(umfDisjointPoolSharedLimitsCreate(1, NULL));
    TRY(umfDisjointPoolSharedLimitsDestroy(NULL));
    OK(umfDisjointPoolParamsCreate(&params));
    TRY(umfDisjointPoolParamsSetSlabMinSize(NULL, 1));
    TRY(umfDisjointPoolParamsSetMaxPoolableSize(NULL, 1));
    TRY(umfDisjointPoolParamsSetCapacity(NULL, 1));
    TRY(umfDisjointPoolParamsSetTrace(NULL, 1));
    TRY(umfDisjointPoolParamsSetSharedLimits(params, NULL));
    TRY(umfDisjointPoolParamsSetMinBucketSize(params, 0));
    TRY(umfDisjointPoolParamsSetMinBucketSize(params, 48));
    TRY(umfDisjointPoolParamsSetName(params, NULL));
    CALL(umfDisjointPoolParamsSetName(params, "mine"));
    use(umfDisjointPoolOps(), params);
}

static umf_result_t take_writable(void *state, size_t bytes, size_t align, void **out) {
    if (bytes > largest) largest = bytes;
    return take(state, bytes, align, out) ?: (umf_result_t)mprotect(*out, bytes, PROT_READ | PROT_WRITE);
}

static void scalable(void) {
    umf_scalable_pool_params_handle_t params;
    subject = "scalable pool: ";
    TRY(umfScalablePoolParamsCreate(NULL));
    TRY(umfScalablePoolParamsDestroy(NULL));
    OK(umfScalablePoolParamsCreate(&params));
    TRY(umfScalablePoolParamsSetKeepAllMemory(NULL, true));
    CALL(umfScalablePoolParamsSetGranularity(params, 0));
    CALL(umfScalablePoolParamsSetGranularity(params, 2 * MIB));
    CALL(umfScalablePoolParamsSetName(params, "mine"));
    use(umfScalablePoolOps(), params);
    umf_memory_provider_ops_t ops = provider_ops(2);
    ops.alloc = take_writable;
    OK(umfPoolCreate(umfScalablePoolOps(), provider_of(&ops, NULL), params, 0, &pool));
    for (int i = 0; i < 8000; i++) OK(!umfPoolMalloc(pool, 2000));
    SHOW("largest request for small blocks", largest);
    CALL(umfPoolDestroy(pool) ?: outstanding);
    CALL(umfScalablePoolParamsDestroy(params));
}

// The sum of all that a build with the pool gets right.
static int use_jemalloc(void *params) {
    if (umfPoolCreate(umfJemallocPoolOps(), os_provider(), params, 0, &pool)) return 0;
    char *block = umfPoolRealloc(pool, strcpy(umfPoolCalloc(pool, 5, 1), "kept"), 5 * MIB);
    return !strcmp(block, "kept") + (!umfPoolGetName(pool, &label) && !strcmp(label, "mine")) + !umfFree(block);
}

static void jemalloc(void) {
    void *params = NULL;
    subject = "jemalloc pool: ";
    CALL(umfJemallocPoolParamsCreate(&params));
    CALL(umfJemallocPoolParamsSetNumArenas(params, 4));
    CALL(umfJemallocPoolParamsSetName(params, "mine"));
    CALL(use_jemalloc(params));
    CALL(umfJemallocPoolParamsDestroy(params));
}

static umf_result_t huge_handle(void *state, size_t *out) { return *out = SIZE_MAX - 1, 0; }
static umf_result_t get(void *state, const void *address, size_t bytes, void *out) { return 0; }
static umf_result_t put(void *state, void *given) { return 0; }
static umf_result_t open_none(void *state, void *given, void **out) { return UMF_RESULT_ERROR_UNKNOWN; }

static void sharing(void) {
    umf_os_memory_provider_params_handle_t params;
    subject = "sharing: ";
    OK(umfOsMemoryProviderParamsCreate(&params));
    OK(umfOsMemoryProviderParamsSetVisibility(params, UMF_MEM_MAP_SHARED));
    OK(umfPoolCreate(umfDisjointPoolOps(), provider_of(umfOsMemoryProviderOps(), params), NULL, 0, &pool));
    char *block = strcpy((char *)umfPoolMalloc(pool, 100) + 8, "shared");
    CALL(umfPoolGetIPCHandler(pool, &handler));
    CALL(umfGetIPCHandle(block, &handle, &size));
    CALL(umfOpenIPCHandle(handler, handle, &at) ?: (umf_result_t)strcmp(at, block));
    CALL(umfCloseIPCHandle(at));
    CALL(umfPutIPCHandle(handle));

    umf_memory_provider_ops_t ops = provider_ops(2);
    OK(umfPoolCreate(umfProxyPoolOps(), provider_of(&ops, NULL), NULL, 0, &pool));
    SHOW("a handler without IPC", umfPoolGetIPCHandler(pool, &handler));
    SHOW("a size without IPC", umfPoolGetIPCHandleSize(pool, &size));
    ops.ext_get_ipc_handle_size = huge_handle, ops.ext_get_ipc_handle = get, ops.ext_put_ipc_handle = put;
    ops.ext_open_ipc_handle = open_none, ops.ext_close_ipc_handle = give;
    OK(umfPoolCreate(umfProxyPoolOps(), provider_of(&ops, NULL), NULL, 0, &pool));
    SHOW("a size that overflows", umfPoolGetIPCHandleSize(pool, &size));
}

static umf_result_t take_even_nothing(void *state, size_t bytes, size_t align, void **out) {
    SHOW("asked for", bytes);
    return *out = malloc(8), 0;
}

static umf_result_t give_to_malloc(void *state, void *address, size_t bytes) {
    SHOW("given back", bytes);
    return free(address), 0;
}

static void proxy(void) {
    subject = "proxy pool: ";
    use(umfProxyPoolOps(), NULL);
    umf_memory_provider_ops_t ops = provider_ops(2);
    ops.alloc = take_even_nothing, ops.free = give_to_malloc;
    OK(umfPoolCreate(umfProxyPoolOps(), provider_of(&ops, NULL), NULL, 0, &pool));
    at = umfPoolMalloc(pool, 0);
    SHOW("a block of size 0", at != NULL);
    CALL(umfPoolFree(pool, at));
}

void pools(void) {
    without_a_pool();
    disjoint();
    scalable();
    jemalloc();
    sharing();
    proxy();
}
