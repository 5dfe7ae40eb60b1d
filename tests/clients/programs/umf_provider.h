// A user-defined provider for the programs that compare two UMF libraries.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <umf.h>
#include <umf/experimental/ctl.h>
#include <umf/experimental/memory_properties.h>
#include <umf/pools/pool_disjoint.h>
#include <umf/pools/pool_proxy.h>

#define OK(call)                                             \
    if (call) {                                              \
        fprintf(stderr, "%d: %s failed\n", __LINE__, #call); \
        exit(1);                                             \
    }

enum { PAGE = 4096 };

static int is_logging;
static size_t outstanding, room = SIZE_MAX, last_alignment;

static umf_result_t start(const void *params, void **state) { return *state = &room, 0; }
static umf_result_t stop(void *state) { return 0; }
static umf_result_t text(void *state, const char **out, int32_t *code) { return *out = "full", *code = 42, 0; }
static umf_result_t best_page(void *state, size_t size, size_t *out) { return *out = PAGE, 0; }
static umf_result_t least_page(void *state, const void *at, size_t *out) { return *out = PAGE, 0; }
static umf_result_t name(void *state, const char **out) { return *out = "test", 0; }
static umf_result_t line(void *state, size_t *out) { return *out = 128, 0; }

// The CPU cannot touch the memory, and it is only ever aligned to a page.
static umf_result_t take(void *state, size_t size, size_t align, void **out) {
    if (is_logging) printf("provider alloc %zu %zu\n", size, align);
    if (size > room - outstanding) return UMF_RESULT_ERROR_MEMORY_PROVIDER_SPECIFIC;
    *out = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*out == MAP_FAILED) return UMF_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    outstanding += size, last_alignment = align;
    return 0;
}

static umf_result_t give(void *state, void *address, size_t size) {
    if (!address) return 0;
    if (is_logging) printf("provider free %zu\n", size);
    outstanding -= size;
    return munmap(address, size) ? UMF_RESULT_ERROR_INVALID_ARGUMENT : 0;
}

static umf_memory_provider_ops_t provider_ops(int minor) {
    return (umf_memory_provider_ops_t){
        .version = UMF_MAKE_VERSION(1, minor), .initialize = start, .finalize = stop, .alloc = take,
        .free = give, .get_last_native_error = text, .get_recommended_page_size = best_page,
        .get_min_page_size = least_page, .get_name = name, .get_cache_line_size = line};
}

// A memory property of an address, or the result code negated.
static long property(void *address, umf_memory_property_id_t id) {
    umf_memory_properties_handle_t handle;
    long value = 0;
    umf_result_t result = umfGetMemoryPropertiesHandle(address, &handle);
    if (!result) result = umfGetMemoryProperty(handle, id, &value, sizeof value);
    return result ? -(long)result : value;
}

// A `size_t` of a pool or a provider, or the result code negated.
static long ctl(const char *family, void *handle, const char *node) {
    char path[128];
    size_t value = 0;
    snprintf(path, sizeof path, "umf.%s.by_handle.{}.%s", family, node);
    umf_result_t result = umfCtlGet(path, &value, sizeof value, handle);
    return result ? -(long)result : (long)value;
}
