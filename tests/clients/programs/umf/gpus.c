// The CUDA and Level Zero providers, on simulated drivers.
#include "common.h"

#include <dlfcn.h>

#define DRIVER(library, name, ...) OK(((int (*)())dlsym(library, #name))(__VA_ARGS__))

static umf_memory_provider_handle_t provider;
static size_t size;

static void use(const char *vendor, umf_usm_memory_type_t type) {
    static char prefix[32];
    umf_memory_pool_handle_t pool;
    const char *text;
    snprintf(prefix, sizeof prefix, "%s %s: ", vendor, (const char *[]){"", "host", "device", "shared"}[type]);
    subject = prefix;
    OK(umfMemoryProviderGetName(provider, &text));
    SHOW(text, 1);
    CALL(umfMemoryProviderGetCacheLineSize(provider, &size) ?: size);
    OK(umfPoolCreate(umfProxyPoolOps(), provider, NULL, 0, &pool));
    void *block = umfPoolMalloc(pool, MIB);
    CALL(umfMemoryProviderGetMinPageSize(provider, block, &size) ?: size);
    CALL(umfMemoryProviderGetRecommendedPageSize(provider, MIB, &size) ?: size);
    CALL(umfMemoryProviderGetIPCHandleSize(provider, &size));
    CALL(property(block, UMF_MEMORY_PROPERTY_POINTER_TYPE));
    CALL(umfMemoryProviderPurgeForce(provider, block, PAGE));
    CALL(umfMemoryProviderAllocationSplit(provider, block, MIB, PAGE));
    CALL(ctl("provider", provider, "stats.allocated_memory"));
    CALL(umfPoolFree(pool, block));
    if (type != UMF_MEMORY_TYPE_HOST) CALL(umfPoolMalloc(pool, 100 * MIB) ? 0 : umfPoolGetLastAllocationError(pool));
    CALL(umfPoolDestroy(pool) ?: umfMemoryProviderDestroy(provider));
}

static void cuda(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
    umf_cuda_memory_provider_params_handle_t params;
    DRIVER(driver, cuInit, 0);
    DRIVER(driver, cuCtxCreate_v2, &context, 0, 0);
    subject = "CUDA: ";
    CALL(umfCUDAMemoryProviderParamsCreate(NULL));
    CALL(umfCUDAMemoryProviderParamsDestroy(NULL));
    CALL(umfCUDAMemoryProviderParamsSetContext(NULL, context));
    CALL(umfCUDAMemoryProviderParamsCreate(&params));
    SHOW("no memory type", umfMemoryProviderCreate(umfCUDAMemoryProviderOps(), params, &provider));
    CALL(umfCUDAMemoryProviderParamsSetContext(params, context));
    CALL(umfCUDAMemoryProviderParamsSetDevice(params, 0));
    CALL(umfCUDAMemoryProviderParamsSetAllocFlags(params, 0));
    CALL(umfCUDAMemoryProviderParamsSetName(params, NULL));
    for (int type = UMF_MEMORY_TYPE_HOST; type <= UMF_MEMORY_TYPE_SHARED; type++) {
        OK(umfCUDAMemoryProviderParamsSetMemoryType(params, type));
        provider = provider_of(umfCUDAMemoryProviderOps(), params);
        use("CUDA", type);
        OK(umfCUDAMemoryProviderParamsSetName(params, "mine"));
    }
    CALL(umfCUDAMemoryProviderParamsDestroy(params));
}

static void exchange_policy(void) {
    const char *path = "umf.provider.by_handle.{}.params.use_import_export_for_IPC";
    for (int value = 0; value < 3; value++) {
        int found = -1;
        SHOW("exchange policy", umfCtlGet(path, &found, sizeof found, provider) ?: (umf_result_t)found);
        SHOW("setting it", umfCtlSet(path, &(int){1 + value % 2}, sizeof(int), provider));
    }
}

static void level_zero(void) {
    void *loader = dlopen(getenv("UMF_ZE_LOADER_LIB_NAME"), RTLD_NOW), *driver;
    ze_context_handle_t context;
    ze_device_handle_t device;
    uint32_t count = 1, context_desc[6] = {0xd};
    umf_level_zero_memory_provider_params_handle_t params;
    DRIVER(loader, zeInit, 0);
    DRIVER(loader, zeDriverGet, &count, &driver);
    DRIVER(loader, zeDeviceGet, driver, &count, &device);
    DRIVER(loader, zeContextCreate, driver, context_desc, &context);
    subject = "Level Zero: ";
    CALL(umfLevelZeroMemoryProviderParamsCreate(NULL));
    CALL(umfLevelZeroMemoryProviderParamsDestroy(NULL));
    CALL(umfLevelZeroMemoryProviderParamsCreate(&params));
    SHOW("no context", umfMemoryProviderCreate(umfLevelZeroMemoryProviderOps(), params, &provider));
    CALL(umfLevelZeroMemoryProviderParamsSetContext(params, NULL));
    CALL(umfLevelZeroMemoryProviderParamsSetContext(params, context));
    CALL(umfLevelZeroMemoryProviderParamsSetDeviceOrdinal(params, 0));
    CALL(umfLevelZeroMemoryProviderParamsSetFreePolicy(params, UMF_LEVEL_ZERO_MEMORY_PROVIDER_FREE_POLICY_DEFAULT));
    CALL(umfLevelZeroMemoryProviderParamsSetResidentDevices(params, NULL, 1));
    CALL(umfLevelZeroMemoryProviderParamsSetResidentDevices(params, NULL, 0));
    for (int type = UMF_MEMORY_TYPE_HOST; type <= UMF_MEMORY_TYPE_SHARED; type++) {
        OK(umfLevelZeroMemoryProviderParamsSetMemoryType(params, type));
        OK(umfLevelZeroMemoryProviderParamsSetDevice(params, type == UMF_MEMORY_TYPE_HOST ? NULL : device));
        provider = provider_of(umfLevelZeroMemoryProviderOps(), params);
        use("Level Zero", type);
        OK(umfLevelZeroMemoryProviderParamsSetName(params, "mine"));
    }
    subject = "Level Zero: ";
    provider = provider_of(umfLevelZeroMemoryProviderOps(), params);
    for (int step = 0; step < 4; step++) CALL(umfLevelZeroMemoryProviderResidentDeviceChange(provider, device, step < 2));
    exchange_policy();
    CALL(umfLevelZeroMemoryProviderParamsDestroy(params));
}

void gpus(void) {
    cuda();
    level_zero();
}
