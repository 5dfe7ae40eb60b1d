// Sends text through device memory on a stream. Usage: quickstart [BACKEND]

#include <stdio.h>
#include <stdlib.h>
#include <usmpool.h>

static void check(usmpool_result result) {
    if (result != USMPOOL_SUCCESS) {
        fprintf(stderr, "%s: %s\n", usmpool_result_name(result), usmpool_last_error_message());
        exit(1);
    }
}

int main(int argc, char **argv) {
    usmpool_context *context;
    usmpool_pool *pool;
    usmpool_stream *stream;
    usmpool_pool_desc desc = {.struct_size = sizeof desc, .config = "device:limit=1G"};
    check(usmpool_context_create(argc > 1 ? argv[1] : "system", NULL, &context));
    check(usmpool_pool_create(context, &desc, &pool));
    check(usmpool_stream_create(context, 0, USMPOOL_IN_ORDER, &stream));

    const char sent[] = "there and back";
    char received[sizeof sent];
    void *block;
    check(usmpool_stream_alloc(stream, pool, USMPOOL_KIND_DEVICE, sizeof sent, 0, 0, &block));
    check(usmpool_stream_write(stream, block, sent, sizeof sent));
    check(usmpool_stream_read(stream, received, block, sizeof sent));
    check(usmpool_stream_free(stream, block));
    check(usmpool_stream_synchronize(stream));

    usmpool_stats stats = {.struct_size = sizeof stats};
    check(usmpool_pool_get_stats(pool, USMPOOL_ALL_KINDS, USMPOOL_ALL_DEVICES, &stats));
    printf("%s, with %zu blocks left\n", received, stats.live_blocks);

    check(usmpool_stream_release(stream));
    check(usmpool_pool_release(pool));
    check(usmpool_context_release(context));
    return 0;
}
