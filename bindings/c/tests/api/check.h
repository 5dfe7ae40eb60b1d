// What the test programs share. They stop at the first failed check.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <usmpool.h>

#define CHECK(condition) check_at(__FILE__, __LINE__, #condition, (condition))
#define OK(call) CHECK((call) == USMPOOL_SUCCESS)
#define FAILS(code, call) CHECK((call) == USMPOOL_ERROR_##code)
#define SAYS(text) CHECK(strstr(usmpool_last_error_message(), (text)) != NULL)
#define MIB ((size_t)1 << 20)

static inline void check_at(const char *file, int line, const char *text, bool holds) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s\nlast error: %s\n", file, line, text, usmpool_last_error_message());
    exit(1);
}

#ifndef __cplusplus
static inline usmpool_context *open_context(const char *backend) {
    usmpool_context *context;
    OK(usmpool_context_create(backend, NULL, &context));
    return context;
}

static inline usmpool_pool *make_pool(usmpool_context *context, const char *config) {
    usmpool_pool *pool;
    usmpool_pool_desc desc = {.struct_size = sizeof desc, .config = config};
    OK(usmpool_pool_create(context, &desc, &pool));
    return pool;
}

static inline void *device_block(usmpool_pool *pool, size_t size) {
    void *ptr;
    OK(usmpool_alloc_device(pool, 0, size, 0, 0, &ptr));
    return ptr;
}

static inline usmpool_stats stats_of(usmpool_pool *pool, usmpool_kind kind, size_t device) {
    usmpool_stats stats = {.struct_size = sizeof stats};
    OK(usmpool_pool_get_stats(pool, kind, device, &stats));
    return stats;
}

static inline usmpool_stats totals(usmpool_pool *pool) {
    return stats_of(pool, USMPOOL_ALL_KINDS, USMPOOL_ALL_DEVICES);
}

static inline usmpool_pointer_info info_of(usmpool_context *context, const void *ptr) {
    usmpool_pointer_info info = {.struct_size = sizeof info};
    OK(usmpool_get_pointer_info(context, ptr, &info));
    return info;
}

static inline bool holds(usmpool_context *context, const void *ptr, const char *bytes, size_t size) {
    char found[64];
    CHECK(size <= sizeof found);
    OK(usmpool_read(context, found, ptr, size));
    return memcmp(found, bytes, size) == 0;
}
#endif
