// Every function, with each of its arguments wrong in turn.

#include "check.h"

#define BAD(call) FAILS(INVALID_ARGUMENT, call)
#define BAD_HANDLE(call) FAILS(INVALID_HANDLE, call)
#define COUNT(array) (sizeof(array) / sizeof *(array))

static usmpool_context *context, *new_context;
static usmpool_limit *limit;
static usmpool_pool *pool, *new_pool;
static usmpool_stream *stream, *new_stream;
static usmpool_event *event, *new_event;
static usmpool_graph_scope *scope, *new_scope;
static void *block, *ptr;
static char bytes[8];
static size_t size;
static usmpool_stats stats = {.struct_size = sizeof stats};
static usmpool_pointer_info info = {.struct_size = sizeof info};

static void never_called(void *user_data, usmpool_result result) {
    (void)user_data, (void)result;
    abort();
}

static void create_handles(void) {
    context = open_context("sim");
    pool = make_pool(context, "");
    block = device_block(pool, 64);
    OK(usmpool_limit_create(1, &limit));
    OK(usmpool_stream_create(context, 0, USMPOOL_IN_ORDER, &stream));
    OK(usmpool_event_record(stream, &event));
    OK(usmpool_graph_scope_begin(NULL, 0, &scope));
}

static void release_handles(void) {
    OK(usmpool_graph_scope_release(scope));
    OK(usmpool_event_release(event));
    OK(usmpool_stream_release(stream));
    OK(usmpool_limit_release(limit));
    OK(usmpool_pool_release(pool));
    OK(usmpool_context_release(context));
}

static void is_no_context(void *bad) {
    BAD_HANDLE(usmpool_context_retain(bad));
    BAD_HANDLE(usmpool_context_release(bad));
    BAD_HANDLE(usmpool_context_get_device_count(bad, &size));
    BAD_HANDLE(usmpool_context_get_device_info(bad, 0, &(usmpool_device_info){.struct_size = 8}));
    BAD_HANDLE(usmpool_context_get_native(bad, 0, &(usmpool_native_handles){.struct_size = 8}));
    BAD_HANDLE(usmpool_pool_create(bad, NULL, &new_pool));
    BAD_HANDLE(usmpool_free_any(bad, block));
    BAD_HANDLE(usmpool_get_pointer_info(bad, block, &info));
    BAD_HANDLE(usmpool_copy(bad, block, block, 0));
    BAD_HANDLE(usmpool_write(bad, block, bytes, 8));
    BAD_HANDLE(usmpool_read(bad, bytes, block, 8));
    BAD_HANDLE(usmpool_fill(bad, block, 8, bytes, 1));
    BAD_HANDLE(usmpool_stream_create(bad, 0, USMPOOL_IN_ORDER, &new_stream));
    BAD_HANDLE(usmpool_stream_adopt(bad, 0, NULL, USMPOOL_IN_ORDER, &new_stream));
    BAD_HANDLE(usmpool_event_adopt(bad, 0, NULL, &new_event));
}

static void is_no_limit(void *bad) {
    BAD_HANDLE(usmpool_limit_retain(bad));
    BAD_HANDLE(usmpool_limit_release(bad));
    BAD_HANDLE(usmpool_limit_get_reserved(bad, &size));
    usmpool_pool_desc desc = {.struct_size = sizeof desc, .limit = bad};
    if (bad) BAD_HANDLE(usmpool_pool_create(context, &desc, &new_pool));
}

static void is_no_pool(void *bad) {
    BAD_HANDLE(usmpool_pool_retain(bad));
    BAD_HANDLE(usmpool_pool_release(bad));
    BAD_HANDLE(usmpool_pool_get_context(bad, &new_context));
    BAD_HANDLE(usmpool_pool_get_config(bad, &(const char *){NULL}));
    BAD_HANDLE(usmpool_pool_get_stats(bad, USMPOOL_ALL_KINDS, 0, &stats));
    BAD_HANDLE(usmpool_pool_trim(bad, 0));
    BAD_HANDLE(usmpool_pool_decay(bad));
    BAD_HANDLE(usmpool_alloc_device(bad, 0, 8, 0, 0, &ptr));
    BAD_HANDLE(usmpool_alloc_shared(bad, 0, 8, 0, 0, &ptr));
    BAD_HANDLE(usmpool_alloc_host(bad, 8, 0, 0, &ptr));
    BAD_HANDLE(usmpool_free(bad, block));
    BAD_HANDLE(usmpool_free_after(bad, block, event));
    BAD_HANDLE(usmpool_stream_alloc(stream, bad, USMPOOL_KIND_HOST, 8, 0, 0, &ptr));
}

static void is_no_stream(void *bad) {
    BAD_HANDLE(usmpool_stream_retain(bad));
    BAD_HANDLE(usmpool_stream_release(bad));
    BAD_HANDLE(usmpool_stream_get_native(bad, &ptr));
    BAD_HANDLE(usmpool_stream_synchronize(bad));
    BAD_HANDLE(usmpool_stream_on_completion(bad, never_called, NULL));
    BAD_HANDLE(usmpool_stream_alloc(bad, pool, USMPOOL_KIND_HOST, 8, 0, 0, &ptr));
    BAD_HANDLE(usmpool_stream_free(bad, block));
    BAD_HANDLE(usmpool_stream_record_use(bad, block));
    BAD_HANDLE(usmpool_stream_copy(bad, block, block, 0));
    BAD_HANDLE(usmpool_stream_write(bad, block, bytes, 8));
    BAD_HANDLE(usmpool_stream_read(bad, bytes, block, 8));
    BAD_HANDLE(usmpool_stream_fill(bad, block, 8, bytes, 1));
    BAD_HANDLE(usmpool_stream_wait(bad, event));
    BAD_HANDLE(usmpool_event_record(bad, &new_event));
    BAD_HANDLE(usmpool_graph_scope_begin((usmpool_stream *[]){stream, bad}, 2, &new_scope));
}

static void is_no_event(void *bad) {
    BAD_HANDLE(usmpool_event_retain(bad));
    BAD_HANDLE(usmpool_event_release(bad));
    BAD_HANDLE(usmpool_event_get_native(bad, &ptr));
    BAD_HANDLE(usmpool_event_is_complete(bad, &(bool){false}));
    BAD_HANDLE(usmpool_event_synchronize(bad));
    BAD_HANDLE(usmpool_stream_wait(stream, bad));
    BAD_HANDLE(usmpool_free_after(pool, block, bad));
}

static void is_no_scope(void *bad) {
    BAD_HANDLE(usmpool_graph_scope_retain(bad));
    BAD_HANDLE(usmpool_graph_scope_release(bad));
    BAD_HANDLE(usmpool_graph_scope_end_capture(bad));
    BAD_HANDLE(usmpool_graph_scope_begin_capture(bad, &stream, 1));
}

static void bad_handles(void *const *stale) {
    void (*const checks[])(void *) = {is_no_context, is_no_limit, is_no_pool,
                                      is_no_stream,  is_no_event, is_no_scope};
    void *live[] = {context, limit, pool, stream, event, scope};
    for (size_t type = 0; type < COUNT(checks); type++) {
        checks[type](NULL);
        SAYS("is NULL");
        checks[type](stale[type]);
        SAYS("has been released");
        void *made_up[] = {bytes, (void *)1, (void *)16, (void *)UINTPTR_MAX, (char *)live[type] + 1};
        for (size_t i = 0; i < COUNT(made_up); i++) checks[type](made_up[i]);
        for (size_t other = 0; other < COUNT(live); other++) {
            if (other != type) checks[type](live[other]);
        }
        SAYS("is not a usmpool_");
    }
}

static void null_results(void) {
    BAD(usmpool_context_create("sim", NULL, NULL));
    BAD(usmpool_context_adopt("cuda", &(usmpool_adopt_desc){.struct_size = 8}, NULL));
    BAD(usmpool_context_from_providers(NULL, 0, NULL));
    BAD(usmpool_context_get_device_count(context, NULL));
    BAD(usmpool_context_get_device_info(context, 0, NULL));
    BAD(usmpool_context_get_native(context, 0, NULL));
    BAD(usmpool_limit_create(1, NULL));
    BAD(usmpool_limit_get_reserved(limit, NULL));
    BAD(usmpool_pool_create(context, NULL, NULL));
    BAD(usmpool_pool_get_context(pool, NULL));
    BAD(usmpool_pool_get_config(pool, NULL));
    BAD(usmpool_pool_get_stats(pool, USMPOOL_ALL_KINDS, 0, NULL));
    BAD(usmpool_alloc_device(pool, 0, 8, 0, 0, NULL));
    BAD(usmpool_alloc_shared(pool, 0, 8, 0, 0, NULL));
    BAD(usmpool_alloc_host(pool, 8, 0, 0, NULL));
    BAD(usmpool_get_pointer_info(context, block, NULL));
    BAD(usmpool_stream_create(context, 0, USMPOOL_IN_ORDER, NULL));
    BAD(usmpool_stream_adopt(context, 0, NULL, USMPOOL_IN_ORDER, NULL));
    BAD(usmpool_stream_get_native(stream, NULL));
    BAD(usmpool_stream_alloc(stream, pool, USMPOOL_KIND_HOST, 8, 0, 0, NULL));
    BAD(usmpool_event_record(stream, NULL));
    BAD(usmpool_event_adopt(context, 0, NULL, NULL));
    BAD(usmpool_event_get_native(event, NULL));
    BAD(usmpool_event_is_complete(event, NULL));
    BAD(usmpool_graph_scope_begin(&stream, 1, NULL));
    SAYS("`out` is NULL");
}

static void null_inputs(void) {
    BAD(usmpool_context_create(NULL, NULL, &new_context));
    BAD(usmpool_context_create("sim", &(usmpool_context_desc){24, NULL, 1}, &new_context));
    BAD(usmpool_context_adopt(NULL, &(usmpool_adopt_desc){.struct_size = 8}, &new_context));
    BAD(usmpool_context_adopt("cuda", NULL, &new_context));
    BAD(usmpool_context_from_providers(NULL, 1, &new_context));
    BAD(usmpool_context_from_providers((const usmpool_provider_desc *[]){NULL}, 1, &new_context));
    BAD(usmpool_config_check(NULL, USMPOOL_DEFAULTS_UR));
    BAD(usmpool_write(context, block, NULL, 8));
    BAD(usmpool_read(context, NULL, block, 8));
    BAD(usmpool_fill(context, block, 8, NULL, 1));
    BAD(usmpool_stream_write(stream, block, NULL, 8));
    BAD(usmpool_stream_read(stream, NULL, block, 8));
    BAD(usmpool_stream_fill(stream, block, 8, NULL, 1));
    BAD(usmpool_stream_on_completion(stream, NULL, NULL));
    BAD(usmpool_without_driver_calls(NULL, NULL));
    BAD(usmpool_graph_scope_begin(NULL, 1, &new_scope));
    OK(usmpool_read(context, NULL, block, 0));
    FAILS(INVALID_POINTER, usmpool_get_pointer_info(context, NULL, &info));
    FAILS(INVALID_POINTER, usmpool_copy(context, NULL, block, 8));
    FAILS(INVALID_POINTER, usmpool_stream_copy(stream, block, NULL, 8));
    FAILS(INVALID_POINTER, usmpool_free_any(context, NULL));
    FAILS(INVALID_POINTER, usmpool_free_after(pool, NULL, event));
    FAILS(INVALID_POINTER, usmpool_stream_free(stream, NULL));
    FAILS(INVALID_POINTER, usmpool_stream_record_use(stream, NULL));
    usmpool_set_last_error(0, NULL);
    CHECK(*usmpool_last_error_message() == '\0');
}

static void bad_values(void) {
    BAD(usmpool_context_create("cudo", NULL, &new_context));
    SAYS("cudo");
    BAD(usmpool_context_create("\xff", NULL, &new_context));
    BAD(usmpool_context_create("sim", &(usmpool_context_desc){24, &(size_t){1}, 1}, &new_context));
    usmpool_adopt_desc nothing = {.struct_size = sizeof nothing};
    BAD(usmpool_context_adopt("cuda", &nothing, &new_context));
    BAD(usmpool_context_adopt("opencl", &nothing, &new_context));
    BAD(usmpool_context_adopt("cudo", &nothing, &new_context));
    FAILS(UNSUPPORTED, usmpool_context_adopt("hip", &nothing, &new_context));
    BAD(usmpool_context_get_device_info(context, 1, &(usmpool_device_info){.struct_size = 8}));
    BAD(usmpool_context_get_native(context, 1, &(usmpool_native_handles){.struct_size = 8}));
    BAD(usmpool_config_check("", 2));
    usmpool_pool_desc desc = {.struct_size = sizeof desc, .defaults = 2};
    BAD(usmpool_pool_create(context, &desc, &new_pool));
    BAD(usmpool_pool_get_stats(pool, 4, 0, &stats));
    BAD(usmpool_pool_get_stats(pool, USMPOOL_KIND_DEVICE, 1, &stats));
    BAD(usmpool_alloc_host(pool, 8, 0, 32, &ptr));
    usmpool_flags both = USMPOOL_FLAG_START_ON_HOST | USMPOOL_FLAG_START_ON_DEVICE;
    BAD(usmpool_alloc_shared(pool, 0, 8, 0, both, &ptr));
    BAD(usmpool_write(context, block, bytes, SIZE_MAX));
    BAD(usmpool_fill(context, block, 8, bytes, 0));
    BAD(usmpool_stream_create(context, 0, 2, &new_stream));
    BAD(usmpool_stream_create(context, 1, USMPOOL_IN_ORDER, &new_stream));
    BAD(usmpool_stream_adopt(context, 0, NULL, UINT32_MAX, &new_stream));
    BAD(usmpool_stream_alloc(stream, pool, 0, 8, 0, 0, &ptr));
    BAD(usmpool_stream_alloc(stream, pool, USMPOOL_KIND_HOST, 8, 0, 1u << 31, &ptr));
    CHECK(strcmp(usmpool_result_name(USMPOOL_ERROR_FORKED), "USMPOOL_ERROR_FORKED") == 0);
    CHECK(strcmp(usmpool_result_name(UINT32_MAX), "unknown") == 0);
}

int main(void) {
    create_handles();
    void *stale[] = {context, limit, pool, stream, event, scope};
    release_handles();
    // These take the places of the stale ones.
    create_handles();
    bad_handles(stale);
    null_results();
    null_inputs();
    bad_values();
    CHECK(totals(pool).live_blocks == 1);
    release_handles();
    // No failed call has kept a reference.
    is_no_context(context);
}
