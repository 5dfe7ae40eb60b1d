// Preloaded, it serves a program's `malloc` from a pool of UMF.
#include <errno.h>
#include <malloc.h>
#include <stdlib.h>

#include <umf/pools/pool_scalable.h>
#include <umf/providers/provider_os_memory.h>

void *__libc_memalign(size_t, size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void __libc_free(void *);

// Until there is one, glibc serves.
static umf_memory_pool_handle_t heap;

__attribute__((constructor)) static void start(void) {
    umf_os_memory_provider_params_handle_t params;
    umf_memory_provider_handle_t provider;
    if (umfOsMemoryProviderParamsCreate(&params) || umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, &provider) ||
        umfPoolCreate(umfScalablePoolOps(), provider, NULL, 0, &heap))
        abort();
}

int is_pooled(const void *block) {
    umf_memory_pool_handle_t owner;
    return !umfPoolByPtr(block, &owner);
}

void *memalign(size_t align, size_t size) {
    return heap ? umfPoolAlignedMalloc(heap, size ?: 1, align) : __libc_memalign(align, size);
}

void *aligned_alloc(size_t align, size_t size) { return memalign(align, size); }
void *malloc(size_t size) { return memalign(16, size); }
int posix_memalign(void **out, size_t align, size_t size) { return (*out = memalign(align, size)) ? 0 : ENOMEM; }

void *calloc(size_t count, size_t size) {
    return heap ? umfPoolCalloc(heap, count ?: 1, size ?: 1) : __libc_calloc(count, size);
}

void *realloc(void *block, size_t size) {
    if (!block) return malloc(size);
    return is_pooled(block) ? umfPoolRealloc(heap, block, size) : __libc_realloc(block, size);
}

void free(void *block) {
    if (!is_pooled(block)) __libc_free(block);
    else if (umfPoolFree(heap, block)) abort();
}
