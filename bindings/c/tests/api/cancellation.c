// A cancellation that is pending is acted on after a call, and never inside it.

#define _DEFAULT_SOURCE
#include <pthread.h>
#include <sys/socket.h>

#include "check.h"

static int callbacks;
static bool has_finished;

static usmpool_result take(void *user_data, size_t size, size_t align, usmpool_flags flags,
                           void **ptr, void **cookie) {
    (void)user_data, (void)flags, (void)cookie;
    pthread_testcancel();
    callbacks++;
    return posix_memalign(ptr, align > 4096 ? align : 4096, size) ? USMPOOL_ERROR_OUT_OF_MEMORY : 0;
}

static usmpool_result give(void *user_data, void *ptr, size_t size, void *cookie) {
    (void)user_data, (void)size, (void)cookie;
    pthread_testcancel();
    callbacks++;
    free(ptr);
    return USMPOOL_SUCCESS;
}

static void on_leak(void *user_data, size_t blocks, size_t bytes) {
    (void)user_data, (void)blocks, (void)bytes;
    pthread_testcancel();
    callbacks++;
}

static void use_callbacks(void) {
    const usmpool_provider_desc heap = {
        .struct_size = sizeof heap, .kind = USMPOOL_KIND_HOST, .alloc = take, .free = give};
    usmpool_pool_desc desc = {.struct_size = sizeof desc, .config = "0", .on_leak = on_leak};
    usmpool_context *context;
    usmpool_pool *pool;
    void *block;
    OK(usmpool_context_from_providers(&(const usmpool_provider_desc *){&heap}, 1, &context));
    OK(usmpool_pool_create(context, &desc, &pool));
    OK(usmpool_alloc_host(pool, MIB, 0, USMPOOL_FLAG_ZERO, &block));
    OK(usmpool_free(pool, block));
    OK(usmpool_alloc_host(pool, MIB, 0, 0, &block));
    OK(usmpool_pool_release(pool));
    OK(usmpool_context_release(context));
    CHECK(callbacks == 5);
}

static void use_descriptors(void) {
    usmpool_context *context = open_context("system");
    usmpool_pool *pool;
    usmpool_export *exported;
    usmpool_import *imported;
    void *block;
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    OK(usmpool_alloc_isolated(context, USMPOOL_KIND_DEVICE, 0, 100, &pool, &block));
    OK(usmpool_export_create(pool, block, &exported));
    OK(usmpool_export_send(exported, ends[0], 60000));
    OK(usmpool_import_receive(context, 0, ends[1], 60000, &imported));
    OK(usmpool_import_release(imported));
    OK(usmpool_export_release(exported));
    OK(usmpool_pool_release(pool));
    OK(usmpool_context_release(context));
}

static void *work(void *unused) {
    CHECK(pthread_cancel(pthread_self()) == 0);
    use_callbacks();
    use_descriptors();
    has_finished = true;
    pthread_testcancel();
    return unused;
}

int main(void) {
    pthread_t thread;
    void *outcome;
    CHECK(pthread_create(&thread, NULL, work, NULL) == 0 && pthread_join(thread, &outcome) == 0);
    CHECK(has_finished && outcome == PTHREAD_CANCELED);
}
