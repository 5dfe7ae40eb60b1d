// Pools memory from a provider of your own: here, mmap.

#define _DEFAULT_SOURCE
#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <usmpool.h>

static usmpool_result map(void *user_data, size_t size, size_t align, usmpool_flags flags,
                          void **ptr, void **cookie) {
    (void)user_data, (void)align, (void)flags, (void)cookie;
    *ptr = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*ptr != MAP_FAILED) return USMPOOL_SUCCESS;
    usmpool_set_last_error(errno, "mmap failed");
    return USMPOOL_ERROR_OUT_OF_MEMORY;
}

static usmpool_result unmap(void *user_data, void *ptr, size_t size, void *cookie) {
    (void)user_data, (void)cookie;
    if (munmap(ptr, size) == 0) return USMPOOL_SUCCESS;
    usmpool_set_last_error(errno, "munmap failed");
    return USMPOOL_ERROR_DRIVER;
}

int main(void) {
    const usmpool_provider_desc pages = {
        .struct_size = sizeof pages,
        .kind = USMPOOL_KIND_HOST,
        .alloc = map,
        .free = unmap,
        .name = "pages",
        .alignment = 4096,
    };
    const usmpool_provider_desc *providers[] = {&pages};
    usmpool_context *context = NULL;
    usmpool_pool *pool = NULL;
    usmpool_stats stats = {.struct_size = sizeof stats};

    bool failed = usmpool_context_from_providers(providers, 1, &context) ||
                  usmpool_pool_create(context, NULL, &pool);
    for (int i = 0; i < 1000 && !failed; i++) {
        void *block;
        failed = usmpool_alloc_host(pool, 100, 0, 0, &block) || usmpool_free(pool, block);
    }
    if (failed || usmpool_pool_get_stats(pool, USMPOOL_KIND_HOST, 0, &stats)) {
        fprintf(stderr, "%s\n", usmpool_last_error_message());
        return 1;
    }
    printf("1000 allocations took %d mmap\n", (int)stats.driver_allocations);
    return usmpool_pool_release(pool) || usmpool_context_release(context);
}
