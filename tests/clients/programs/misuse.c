/* Uses one pooled block, in the way that the first argument names. The library comes and goes by
 * dlopen and dlclose, on a thread that outlives it. */
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <umf/memory_pool.h>
#include <umf/pools/pool_disjoint.h>
#include <umf/pools/pool_proxy.h>
#include <umf/providers/provider_fixed_memory.h>
#include <umf/providers/provider_os_memory.h>

#define CALL(name, ...) ((__typeof__(name) *)dlsym(library, #name))(__VA_ARGS__)

/* No tool changes what a proxy pool or the fixed provider hands out. */
static void take_a_whole_range(void *library) {
    static _Alignas(4096) char range[1 << 16];
    umf_fixed_memory_provider_params_handle_t fixed;
    umf_memory_provider_handle_t provider;
    umf_memory_pool_handle_t pool;
    assert(!CALL(umfFixedMemoryProviderParamsCreate, range, sizeof range, &fixed));
    assert(!CALL(umfMemoryProviderCreate, CALL(umfFixedMemoryProviderOps, ), fixed, &provider));
    assert(!CALL(umfFixedMemoryProviderParamsDestroy, fixed));
    assert(!CALL(umfPoolCreate, CALL(umfProxyPoolOps, ), provider, NULL, 0, &pool));
    assert(CALL(umfPoolMalloc, pool, sizeof range) == range);
    assert(!CALL(umfPoolDestroy, pool));
    assert(!CALL(umfMemoryProviderDestroy, provider));
}

static void *use(void *argument) {
    const char *how = argument;
    void *library = dlopen("libumf.so.1", RTLD_NOW);
    assert(library);
    if (!strcmp(how, "whole"))
        take_a_whole_range(library);
    umf_os_memory_provider_params_handle_t os;
    umf_disjoint_pool_params_handle_t params;
    umf_memory_provider_handle_t provider;
    umf_memory_pool_handle_t pool;
    assert(!CALL(umfOsMemoryProviderParamsCreate, &os));
    assert(!CALL(umfMemoryProviderCreate, CALL(umfOsMemoryProviderOps, ), os, &provider));
    assert(!CALL(umfOsMemoryProviderParamsDestroy, os));
    assert(!CALL(umfDisjointPoolParamsCreate, &params));
    assert(!CALL(umfPoolCreate, CALL(umfDisjointPoolOps, ), provider, params, 0, &pool));
    assert(!CALL(umfDisjointPoolParamsDestroy, params));

    volatile char *block = CALL(umfPoolMalloc, pool, 1024);
    assert(CALL(umfPoolCalloc, pool, 3, 333));
    block[0] = block[1023] = 1;
    if (!strcmp(how, "overrun"))
        block[1024] = 1;
    if (!strcmp(how, "underrun"))
        block[-1] = 1;
    CALL(umfFree, (void *)block);
    if (!strcmp(how, "stale"))
        block[5] = 1;

    assert(!CALL(umfPoolDestroy, pool));
    assert(!CALL(umfMemoryProviderDestroy, provider));
    assert(!dlclose(library));
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t thread;
    assert(count == 2 && !pthread_create(&thread, NULL, use, arguments[1]));
    return pthread_join(thread, NULL);
}
