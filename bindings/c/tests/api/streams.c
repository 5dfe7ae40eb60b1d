// Stream-ordered calls on the simulated device, where work runs only when it is waited for.

#include "check.h"

static usmpool_context *context;
static usmpool_pool *pool;
static usmpool_stream *stream;

static void *block_on_stream(usmpool_flags flags) {
    void *ptr;
    OK(usmpool_stream_alloc(stream, pool, USMPOOL_KIND_DEVICE, 64, 0, flags, &ptr));
    return ptr;
}

static void a_stream_reuses_its_own_blocks_at_once(void) {
    char found[8] = "unread";
    void *first = block_on_stream(0);
    OK(usmpool_stream_fill(stream, first, 64, "x", 1));
    OK(usmpool_stream_free(stream, first));
    CHECK(totals(pool).pending > 0);
    CHECK(block_on_stream(USMPOOL_FLAG_ZERO) == first);
    void *second = block_on_stream(0);
    OK(usmpool_stream_write(stream, first, "abc", 3));
    OK(usmpool_stream_copy(stream, second, first, 8));
    OK(usmpool_stream_read(stream, found, second, 8));
    CHECK(strcmp(found, "unread") == 0);
    OK(usmpool_stream_synchronize(stream));
    CHECK(memcmp(found, "abc\0\0\0\0", 8) == 0);
}

static void freed_blocks_wait_for_events_and_recorded_uses(void) {
    usmpool_stream *other;
    usmpool_event *event;
    bool is_complete;
    void *after = device_block(pool, 64), *used = device_block(pool, 64);
    OK(usmpool_stream_create(context, 0, USMPOOL_OUT_OF_ORDER, &other));
    for (int i = 0; i < 100; i++) OK(usmpool_stream_fill(stream, after, 64, "x", 1));
    OK(usmpool_event_record(stream, &event));
    OK(usmpool_free_after(pool, after, event));
    size_t one_block = totals(pool).pending;
    OK(usmpool_stream_record_use(stream, (char *)used + 1));
    OK(usmpool_free(pool, used));
    CHECK(one_block > 0 && totals(pool).pending == 2 * one_block);

    OK(usmpool_event_is_complete(event, &is_complete));
    CHECK(!is_complete);
    OK(usmpool_stream_wait(other, event));
    OK(usmpool_stream_synchronize(other));
    OK(usmpool_event_is_complete(event, &is_complete));
    CHECK(is_complete);
    OK(usmpool_stream_synchronize(stream));
    OK(usmpool_pool_trim(pool, 0));
    CHECK(totals(pool).reserved == 0);
    OK(usmpool_event_release(event));
    OK(usmpool_stream_release(other));
}

static void free_block(void *block) { OK(usmpool_free(pool, block)); }

static void free_on_completion(void *block, usmpool_result result) {
    OK(result);
    free_block(block);
}

static void callbacks_free_without_the_driver(void) {
    OK(usmpool_pool_release(pool));
    pool = make_pool(context, "0");
    void *first = device_block(pool, 64), *second = device_block(pool, 64);
    uint64_t calls = totals(pool).driver_calls;
    OK(usmpool_stream_on_completion(stream, free_on_completion, first));
    OK(usmpool_stream_synchronize(stream));
    OK(usmpool_without_driver_calls(free_block, second));
    CHECK(totals(pool).live_blocks == 0 && totals(pool).driver_calls == calls);
    OK(usmpool_pool_trim(pool, 0));
    CHECK(totals(pool).reserved == 0);
}

static void a_graph_scope_keeps_its_blocks(void) {
    usmpool_graph_scope *scope;
    OK(usmpool_graph_scope_begin(&stream, 1, &scope));
    OK(usmpool_stream_free(stream, block_on_stream(0)));
    OK(usmpool_graph_scope_end_capture(scope));
    usmpool_graph_scope *other;
    OK(usmpool_graph_scope_begin_capture(scope, &stream, 1));
    FAILS(INVALID_ARGUMENT, usmpool_graph_scope_begin(&stream, 1, &other));
    OK(usmpool_stream_free(stream, block_on_stream(0)));
    OK(usmpool_graph_scope_end_capture(scope));
    OK(usmpool_stream_synchronize(stream));
    OK(usmpool_pool_trim(pool, 0));
    CHECK(totals(pool).pending > 0);
    OK(usmpool_graph_scope_release(scope));
    OK(usmpool_stream_synchronize(stream));
    OK(usmpool_pool_trim(pool, 0));
    CHECK(totals(pool).reserved == 0);
}

int main(void) {
    void (*const tests[])(void) = {
        a_stream_reuses_its_own_blocks_at_once,
        freed_blocks_wait_for_events_and_recorded_uses,
        callbacks_free_without_the_driver,
        a_graph_scope_keeps_its_blocks,
    };
    for (size_t i = 0; i < sizeof tests / sizeof *tests; i++) {
        context = open_context("sim");
        pool = make_pool(context, "");
        OK(usmpool_stream_create(context, 0, USMPOOL_IN_ORDER, &stream));
        tests[i]();
        OK(usmpool_stream_release(stream));
        OK(usmpool_pool_release(pool));
        OK(usmpool_context_release(context));
    }
}
