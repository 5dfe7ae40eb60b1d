// The host's built-in providers: their parameters, and every call that takes a provider.
#include "common.h"

static umf_memory_provider_handle_t made;
static size_t size;
static void *at;

// The native code after a provider-specific failure, and otherwise the result.
static long native(umf_memory_provider_handle_t provider, umf_result_t result) {
    const char *message;
    int32_t code;
    if (result != UMF_RESULT_ERROR_MEMORY_PROVIDER_SPECIFIC) return result;
    OK(umfMemoryProviderGetLastNativeError(provider, &message, &code));
    return code;
}

static void share(umf_memory_provider_handle_t p, char *block) {
    static char handle[8192];
    CALL(umfMemoryProviderGetIPCHandleSize(p, &size));
    umf_result_t got = umfMemoryProviderGetIPCHandle(p, block, 2 * MIB, handle);
    SHOW("get a handle", got);
    TRY(umfMemoryProviderGetIPCHandle(p, NULL, PAGE, handle));
    TRY(umfMemoryProviderOpenIPCHandle(p, NULL, &at));
    TRY(umfMemoryProviderCloseIPCHandle(p, NULL, PAGE));
    umf_result_t opened = umfMemoryProviderOpenIPCHandle(p, handle, &at);
    SHOW("open it", opened);
    if (!opened) CALL(*(char *)at == *block);
    if (!opened) CALL(umfMemoryProviderCloseIPCHandle(p, at, 2 * MIB));
    if (!got) CALL(umfMemoryProviderPutIPCHandle(p, handle));
}

void exercise(umf_memory_provider_handle_t p) {
    const char *text;
    char *block;
    OK(umfMemoryProviderGetName(p, &text));
    SHOW(text, 1);
    CALL(umfMemoryProviderGetMinPageSize(p, NULL, &size) ?: size);
    CALL(umfMemoryProviderGetRecommendedPageSize(p, MIB, &size) ?: size);
    CALL(umfMemoryProviderGetCacheLineSize(p, &size) ?: size);
    CALL(native(p, umfMemoryProviderAlloc(p, 0, 0, &at)));
    TRY(native(p, umfMemoryProviderAlloc(p, SIZE_MAX, 0, &at)));
    TRY(umfMemoryProviderAlloc(p, PAGE, 24, &at));
    TRY(umfMemoryProviderAlloc(p, PAGE, 0, NULL));
    TRY(umfMemoryProviderFree(p, NULL, 0));
    OK(umfMemoryProviderAlloc(p, 4 * MIB, 0, (void **)&block));
    CALL(native(p, umfMemoryProviderPurgeForce(p, block, 100)));
    TRY(native(p, umfMemoryProviderPurgeForce(p, block, 0)));
    TRY(native(p, umfMemoryProviderPurgeForce(p, block + 1, PAGE)));
    TRY(native(p, umfMemoryProviderPurgeForce(p, (void *)PAGE, PAGE)));
    TRY(native(p, umfMemoryProviderPurgeLazy(p, block, 100)));
    TRY(native(p, umfMemoryProviderPurgeLazy(p, (void *)PAGE, PAGE)));
    TRY(umfMemoryProviderPurgeForce(p, NULL, PAGE));
    CALL(umfMemoryProviderAllocationSplit(p, block, 4 * MIB, 0));
    CALL(umfMemoryProviderAllocationSplit(p, block, 4 * MIB, 2 * MIB));
    CALL(umfMemoryProviderAllocationMerge(p, block + 2 * MIB, block, 4 * MIB));
    CALL(umfMemoryProviderAllocationMerge(p, block, block + 2 * MIB, 4 * MIB));
    *block = 7;
    share(p, block);
    CALL(umfCtlGet("umf.provider.by_handle.{}.stats.{}", &size, sizeof size, p, "allocated_memory") ?: size);
    CALL(umfMemoryProviderFree(p, block, 4 * MIB));
    CALL(umfCtlExec("umf.provider.by_handle.{}.stats.peak_memory.reset", NULL, 0, p));
    CALL(ctl("provider", p, "stats.peak_memory"));
    for (int i = 0; i < 2; i++) CALL(umfMemoryProviderAlloc(p, 100, 0, &at) ? -1 : (long)at % PAGE);
    CALL(umfMemoryProviderAlloc(p, PAGE, 2 * MIB, &at) ? -1 : (long)at % (2 * MIB));
    CALL(umfMemoryProviderDestroy(p));
}

static void without_a_provider(void) {
    const char *text;
    int32_t code;
    subject = "no provider: ";
    TRY(umfMemoryProviderCreate(NULL, NULL, &made));
    TRY(umfMemoryProviderAlloc(NULL, PAGE, 0, &at));
    TRY(umfMemoryProviderFree(NULL, NULL, 0));
    TRY(umfMemoryProviderGetName(NULL, &text));
    TRY(umfMemoryProviderGetLastNativeError(NULL, &text, &code));
    TRY(umfMemoryProviderGetMinPageSize(NULL, NULL, &size));
    TRY(umfMemoryProviderGetRecommendedPageSize(NULL, 0, &size));
    TRY(umfMemoryProviderGetCacheLineSize(NULL, &size));
    TRY(umfMemoryProviderPurgeLazy(NULL, &size, PAGE));
    TRY(umfMemoryProviderPurgeForce(NULL, &size, PAGE));
    TRY(umfMemoryProviderAllocationSplit(NULL, &size, 2, 1));
    TRY(umfMemoryProviderAllocationMerge(NULL, &size, &size + 1, 16));
    TRY(umfMemoryProviderGetIPCHandleSize(NULL, &size));
    TRY(umfMemoryProviderPutIPCHandle(NULL, &size));
    TRY(umfGetLastFailedMemoryProvider(NULL));
}

static void os(void) {
    umf_os_memory_provider_params_handle_t params;
    subject = "private OS: ";
    TRY(umfOsMemoryProviderParamsCreate(NULL));
    TRY(umfOsMemoryProviderParamsDestroy(NULL));
    OK(umfOsMemoryProviderParamsCreate(&params));
    TRY(umfOsMemoryProviderParamsSetName(params, NULL));
    TRY(umfOsMemoryProviderParamsSetProtection(NULL, UMF_PROTECTION_READ));
    TRY(umfOsMemoryProviderParamsSetProtection(params, 64) ?: -umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, &made));
    TRY(umfOsMemoryProviderParamsSetVisibility(params, 9) ?: -umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, &made));
    TRY(umfOsMemoryProviderParamsSetShmName(NULL, "name"));
    CALL(umfOsMemoryProviderParamsSetShmName(params, NULL));
    exercise(provider_of(umfOsMemoryProviderOps(), params));
    subject = "shared OS: ";
    CALL(umfOsMemoryProviderParamsSetName(params, "a-name-that-is-longer-than-the-sixty-three-bytes-which-a-provider-keeps"));
    CALL(umfOsMemoryProviderParamsSetVisibility(params, UMF_MEM_MAP_SHARED));
    exercise(provider_of(umfOsMemoryProviderOps(), params));
    CALL(umfOsMemoryProviderParamsDestroy(params));
}

static void file(const char *path) {
    umf_file_memory_provider_params_handle_t params;
    subject = "private file: ";
    TRY(umfFileMemoryProviderParamsCreate(NULL, &params));
    TRY(umfFileMemoryProviderParamsCreate("", &params));
    TRY(umfFileMemoryProviderParamsDestroy(NULL));
    OK(umfFileMemoryProviderParamsCreate("/absent/file", &params));
    CALL(umfMemoryProviderCreate(umfFileMemoryProviderOps(), params, &made));
    CALL(umfFileMemoryProviderParamsSetPath(params, ""));
    CALL(umfFileMemoryProviderParamsSetPath(params, path));
    CALL(umfFileMemoryProviderParamsSetName(params, "mine"));
    TRY(umfFileMemoryProviderParamsSetProtection(params, 64) ?: -umfMemoryProviderCreate(umfFileMemoryProviderOps(), params, &made));
    exercise(provider_of(umfFileMemoryProviderOps(), params));
    OK(unlink(path));
    subject = "shared file: ";
    CALL(umfFileMemoryProviderParamsSetVisibility(params, UMF_MEM_MAP_SHARED));
    exercise(provider_of(umfFileMemoryProviderOps(), params));
    CALL(umfFileMemoryProviderParamsDestroy(params));
}

static void fixed(void) {
    umf_fixed_memory_provider_params_handle_t params;
    char *range = aligned_alloc(2 * MIB, 8 * MIB);
    subject = "fixed range: ";
    TRY(umfFixedMemoryProviderParamsCreate(NULL, MIB, &params));
    TRY(umfFixedMemoryProviderParamsCreate(range, 0, &params));
    TRY(umfFixedMemoryProviderParamsDestroy(NULL));
    OK(umfFixedMemoryProviderParamsCreate(range, MIB, &params));
    made = provider_of(umfFixedMemoryProviderOps(), params);
    TRY(umfMemoryProviderAlloc(made, MIB, 64, &at) ?: at == range);
    TRY(umfMemoryProviderAlloc(made, MIB, PAGE, &at) ?: at == range);
    TRY(umfMemoryProviderAlloc(made, MIB + 1, 0, &at));
    TRY(umfMemoryProviderAlloc(made, MIB - 100, 0, &at) ?: umfMemoryProviderAlloc(made, 8, 0, &at));
    CALL(umfFixedMemoryProviderParamsSetMemory(params, NULL, MIB));
    CALL(umfFixedMemoryProviderParamsSetMemory(params, range, 8 * MIB));
    CALL(umfFixedMemoryProviderParamsSetName(params, "mine"));
    exercise(provider_of(umfFixedMemoryProviderOps(), params));

    umf_memory_pool_handle_t beneath, above;
    OK(umfPoolCreate(umfProxyPoolOps(), os_provider(), NULL, 0, &beneath));
    OK(umfFixedMemoryProviderParamsSetMemory(params, umfPoolMalloc(beneath, MIB), 2 * MIB));
    OK(umfPoolCreate(umfProxyPoolOps(), provider_of(umfFixedMemoryProviderOps(), params), NULL, 0, &above));
    SHOW("overrunning the block beneath", umfPoolMalloc(above, 2 * MIB) ? 0 : umfPoolGetLastAllocationError(above));
    SHOW("inside it", umfPoolMalloc(above, MIB) != NULL);
    CALL(umfFixedMemoryProviderParamsDestroy(params));
}

static void devdax(const char *path) {
    umf_devdax_memory_provider_params_handle_t params;
    subject = "devdax: ";
    TRY(umfDevDaxMemoryProviderParamsCreate(NULL, MIB, &params));
    TRY(umfDevDaxMemoryProviderParamsCreate("", MIB, &params));
    TRY(umfDevDaxMemoryProviderParamsCreate(path, 0, &params));
    TRY(umfDevDaxMemoryProviderParamsDestroy(NULL));
    OK(umfDevDaxMemoryProviderParamsCreate(path, 2 * MIB, &params));
    SHOW("a plain file", umfMemoryProviderCreate(umfDevDaxMemoryProviderOps(), params, &made));
    CALL(umfDevDaxMemoryProviderParamsSetDeviceDax(params, "/dev/dax-absent", 2 * MIB));
    SHOW("no such device", umfMemoryProviderCreate(umfDevDaxMemoryProviderOps(), params, &made));
    CALL(umfDevDaxMemoryProviderParamsSetDeviceDax(params, NULL, MIB));
    CALL(umfDevDaxMemoryProviderParamsSetDeviceDax(params, "/dev/dax99.9", 16 * MIB));
    TRY(umfDevDaxMemoryProviderParamsSetProtection(params, 0));
    TRY(umfDevDaxMemoryProviderParamsSetProtection(params, 64));
    CALL(umfDevDaxMemoryProviderParamsSetProtection(params, UMF_PROTECTION_READ | UMF_PROTECTION_WRITE));
    exercise(provider_of(umfDevDaxMemoryProviderOps(), params));
    CALL(umfDevDaxMemoryProviderParamsSetName(params, "mine"));
    made = provider_of(umfDevDaxMemoryProviderOps(), params);
    SHOW("what the last provider wrote", umfMemoryProviderAlloc(made, 2 * MIB, 0, &at) ? -1 : *(char *)at);
    CALL(umfMemoryProviderAlloc(made, 16 * MIB, 0, &at));
    CALL(umfDevDaxMemoryProviderParamsDestroy(params));
}

void providers(const char *path) {
    without_a_provider();
    os();
    file(path);
    fixed();
    devdax(path);
}
