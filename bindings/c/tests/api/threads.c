// Handles and last errors, from several threads.

#include <pthread.h>

#include "check.h"

static usmpool_context *context;
static usmpool_pool *pool;
static pthread_key_t key;

static void free_at_exit(void *block) {
    OK(usmpool_free(pool, block));
    FAILS(INVALID_ARGUMENT, usmpool_alloc_host(pool, 8, 3, 0, &block));
    SAYS("alignment 3");
}

static void *work(void *number) {
    CHECK(*usmpool_last_error_message() == '\0');
    usmpool_limit *limits[300];
    for (int i = 0; i < 300; i++) {
        usmpool_set_last_error((intptr_t)number, "mine");
        OK(usmpool_limit_create(1, &limits[i]));
        OK(usmpool_pool_retain(pool));
        usmpool_pool *own = i % 30 ? pool : make_pool(context, "");
        void *block = device_block(own, 64);
        CHECK(info_of(context, block).pool == own);
        OK(usmpool_free(own, block));
        if (own != pool) OK(usmpool_pool_release(own));
        OK(usmpool_pool_release(pool));
        CHECK(usmpool_last_error_native_code() == (intptr_t)number);
    }
    for (int i = 0; i < 300; i++) {
        OK(usmpool_limit_release(limits[i]));
        FAILS(INVALID_HANDLE, usmpool_limit_release(limits[i]));
    }
    CHECK(pthread_setspecific(key, device_block(pool, 64)) == 0);
    return NULL;
}

int main(void) {
    context = open_context("system");
    pool = make_pool(context, "");
    CHECK(pthread_key_create(&key, free_at_exit) == 0);
    FAILS(INVALID_HANDLE, usmpool_pool_trim(NULL, 0));
    pthread_t threads[4];
    for (intptr_t i = 0; i < 4; i++) CHECK(pthread_create(&threads[i], NULL, work, (void *)i) == 0);
    for (int i = 0; i < 4; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    SAYS("the usmpool_pool is NULL");
    CHECK(totals(pool).live_blocks == 0);
    OK(usmpool_pool_release(pool));
    FAILS(INVALID_HANDLE, usmpool_pool_release(pool));
    OK(usmpool_context_release(context));
}
