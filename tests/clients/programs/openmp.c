// Allocates from `omp_large_cap_mem_space` in a parallel region, and asks UMF whose the blocks are.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <omp.h>
#include <stdio.h>
#include <string.h>

int main(void) {
    omp_alloctrait_t no_fallback = {omp_atk_fallback, omp_atv_null_fb};
    omp_allocator_handle_t allocator = omp_init_allocator(omp_large_cap_mem_space, 1, &no_fallback);
    void *umf = dlopen("libumf.so", RTLD_NOW | RTLD_NOLOAD);
    int (*pool_by_ptr)(const void *, void **) = umf ? dlsym(umf, "umfPoolByPtr") : NULL;
    Dl_info library;
    if (!pool_by_ptr || !dladdr(pool_by_ptr, &library)) return fprintf(stderr, "UMF is not loaded\n"), 1;
    int served = 0;
#pragma omp parallel for num_threads(4) reduction(+ : served)
    for (int i = 0; i < 200; i++) {
        size_t size = (size_t)8 << i % 20;
        void *pool, *block = omp_alloc(size, allocator);
        served += block && !pool_by_ptr(memset(block, i, size), &pool);
        omp_free(block, allocator);
    }
    printf("library=%s\nserved=%d\n", library.dli_fname, served);
}
