// When an allocation asks the simulated CUDA driver about graph captures.

#include <dlfcn.h>

#include "check.h"

typedef void reply_fn(void *user, const char *text, size_t size);

static void keep_answer(void *answer, const char *text, size_t size) {
    snprintf(answer, 32, "%.*s", (int)size, text);
}

static long stream_calls(void) {
    bool (*command)(const char *line, reply_fn *reply, void *user);
    void *symbol = dlsym(dlopen(getenv("SIMDRV_CUDA_LIBRARY"), RTLD_NOW), "simdrv_command");
    char answer[32];
    memcpy(&command, &symbol, sizeof symbol);
    CHECK(command != NULL && command("calls cuStream*", keep_answer, answer));
    return atol(answer);
}

static long questions_of_a_pair(usmpool_stream *stream, usmpool_pool *pool) {
    void *block;
    long before = stream_calls();
    OK(usmpool_stream_alloc(stream, pool, USMPOOL_KIND_DEVICE, 64, 0, 0, &block));
    OK(usmpool_stream_free(stream, block));
    return stream_calls() - before;
}

int main(void) {
    usmpool_context *context = open_context("cuda");
    usmpool_pool *pool = make_pool(context, "");
    usmpool_stream *stream;
    void *native;
    OK(usmpool_stream_create(context, 0, USMPOOL_IN_ORDER, &stream));
    questions_of_a_pair(stream, pool);
    CHECK(questions_of_a_pair(stream, pool) == 0);
    OK(usmpool_stream_get_native(stream, &native));
    CHECK(questions_of_a_pair(stream, pool) == 1);
    OK(usmpool_stream_promise_graph_scopes(stream));
    CHECK(questions_of_a_pair(stream, pool) == 0);
    OK(usmpool_stream_release(stream));
    FAILS(INVALID_HANDLE, usmpool_stream_promise_graph_scopes(stream));
    OK(usmpool_pool_release(pool));
    OK(usmpool_context_release(context));
}
