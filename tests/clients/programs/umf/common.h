// What the parts of the program share: ways to print results, and a user-defined provider.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <umf.h>
#include <umf/experimental/ctl.h>
#include <umf/experimental/memory_properties.h>
#include <umf/experimental/memspace.h>
#include <umf/ipc.h>
#include <umf/pools/pool_disjoint.h>
#include <umf/pools/pool_proxy.h>
#include <umf/pools/pool_scalable.h>
#include <umf/providers/provider_cuda.h>
#include <umf/providers/provider_devdax_memory.h>
#include <umf/providers/provider_file_memory.h>
#include <umf/providers/provider_fixed_memory.h>
#include <umf/providers/provider_level_zero.h>
#include <umf/providers/provider_os_memory.h>

#define OK(call)                                             \
    if (call) {                                              \
        fprintf(stderr, "%d: %s failed\n", __LINE__, #call); \
        exit(1);                                             \
    }

// Prints `subject`, a name, and a number.
#define SHOW(name, value) printf("%s%s=%ld\n", subject, name, (long)(value))
#define CALL(call) SHOW(#call, call)

// As CALL, in a child, since UMF does not survive every bad argument.
#define TRY(call)                                                  \
    do {                                                           \
        int status;                                                \
        fflush(stdout);                                            \
        if (!fork()) SHOW(#call, call), fflush(stdout), _exit(0);  \
        wait(&status);                                             \
        if (status) printf("%s%s=crash\n", subject, #call);        \
    } while (0)

enum { PAGE = 4096, MIB = 1 << 20 };

extern const char *subject;

// A seeded number under `bound`.
size_t below(size_t bound);

// Prints the NUMA policy that `mbind` was given for each page of a range.
void show_placement(const char *name, const char *start, size_t size);

void sequence(const char *workload);
void edges(const char *file);
void providers(const char *file);
void pools(void);
void controls(void);
void memspaces(void);
void memspace_sequence(void);
void gpus(void);

static int is_logging;
static size_t outstanding, room = SIZE_MAX, last_alignment;

static inline umf_result_t start(const void *params, void **state) { return *state = &room, 0; }
static inline umf_result_t stop(void *state) { return 0; }
static inline umf_result_t text(void *state, const char **out, int32_t *code) { return *out = "full", *code = 42, 0; }
static inline umf_result_t best_page(void *state, size_t size, size_t *out) { return *out = PAGE, 0; }
static inline umf_result_t least_page(void *state, const void *at, size_t *out) { return *out = PAGE, 0; }
static inline umf_result_t name(void *state, const char **out) { return *out = "test", 0; }
static inline umf_result_t line(void *state, size_t *out) { return *out = 128, 0; }

// The CPU cannot touch the memory, and it is only ever aligned to a page.
static inline umf_result_t take(void *state, size_t size, size_t align, void **out) {
    if (is_logging) printf("provider alloc %zu %zu\n", size, align);
    if (size > room - outstanding) return UMF_RESULT_ERROR_MEMORY_PROVIDER_SPECIFIC;
    void *address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (address == MAP_FAILED) return UMF_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    *out = address, outstanding += size, last_alignment = align;
    return 0;
}

static inline umf_result_t give(void *state, void *address, size_t size) {
    if (!address) return 0;
    if (is_logging) printf("provider free %zu\n", size);
    OK(size > outstanding);
    outstanding -= size;
    return munmap(address, size) ? UMF_RESULT_ERROR_INVALID_ARGUMENT : 0;
}

static inline umf_memory_provider_ops_t provider_ops(int minor) {
    return (umf_memory_provider_ops_t){
        .version = UMF_MAKE_VERSION(1, minor), .initialize = start, .finalize = stop, .alloc = take,
        .free = give, .get_last_native_error = text, .get_recommended_page_size = best_page,
        .get_min_page_size = least_page, .get_name = name, .get_cache_line_size = line};
}

// A memory property of an address, or the result code negated.
static inline long property(void *address, umf_memory_property_id_t id) {
    umf_memory_properties_handle_t handle;
    long value = 0;
    umf_result_t result = umfGetMemoryPropertiesHandle(address, &handle);
    if (!result) result = umfGetMemoryProperty(handle, id, &value, sizeof value);
    return result ? -(long)result : value;
}

// A `size_t` of a pool or a provider, or the result code negated.
static inline long ctl(const char *family, void *handle, const char *node) {
    char path[128];
    size_t value = 0;
    snprintf(path, sizeof path, "umf.%s.by_handle.{}.%s", family, node);
    umf_result_t result = umfCtlGet(path, &value, sizeof value, handle);
    return result ? -(long)result : (long)value;
}

static inline umf_memory_provider_handle_t provider_of(const umf_memory_provider_ops_t *ops, void *params) {
    umf_memory_provider_handle_t provider;
    OK(umfMemoryProviderCreate(ops, params, &provider));
    return provider;
}

static inline umf_memory_provider_handle_t user_provider(void) {
    umf_memory_provider_ops_t ops = provider_ops(2);
    return provider_of(&ops, NULL);
}

static inline umf_memory_provider_handle_t os_provider(void) {
    umf_os_memory_provider_params_handle_t params;
    OK(umfOsMemoryProviderParamsCreate(&params));
    return provider_of(umfOsMemoryProviderOps(), params);
}

// Makes all the calls that take a provider.
void exercise(umf_memory_provider_handle_t provider);
