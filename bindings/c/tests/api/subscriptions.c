// Registration hooks.

#include "check.h"

static usmpool_result added(void *bytes, const usmpool_backing *range, void **value) {
    CHECK(range->kind == USMPOOL_KIND_DEVICE && range->device == 0 && range->dma_buf == -1);
    if (*(size_t *)bytes + range->size > 16 * MIB) {
        usmpool_set_last_error(42, "no room to register");
        return USMPOOL_ERROR_OUT_OF_MEMORY;
    }
    *(size_t *)bytes += range->size;
    *value = range->base;
    return USMPOOL_SUCCESS;
}

static void removing(void *bytes, const usmpool_backing *range, void *value) {
    CHECK(value == range->base);
    *(size_t *)bytes -= range->size;
}

int main(void) {
    size_t registered = 0;
    usmpool_context *context = open_context("sim");
    usmpool_subscription *subscription;
    usmpool_subscription_desc hooks = {.struct_size = sizeof hooks, .user_data = &registered};
    FAILS(INVALID_ARGUMENT, usmpool_subscription_create(NULL, &subscription));
    FAILS(INVALID_ARGUMENT, usmpool_subscription_create(&hooks, &subscription));
    hooks.added = added, hooks.removing = removing;
    OK(usmpool_subscription_create(&hooks, &subscription));
    usmpool_pool *pool;
    usmpool_pool_desc desc = {.struct_size = sizeof desc, .config = "", .subscription = subscription};
    OK(usmpool_pool_create(context, &desc, &pool));

    char *block = device_block(pool, 5 * MIB);
    usmpool_registration found = {.struct_size = sizeof found};
    for (char *at = block; at < block + 5 * MIB; at = (char *)found.base + found.size) {
        OK(usmpool_subscription_find(subscription, at, &found));
        CHECK(found.value == found.base && (size_t)(at - (char *)found.base) < found.size);
    }
    void *refused;
    FAILS(OUT_OF_MEMORY, usmpool_alloc_device(pool, 0, 16 * MIB, 0, 0, &refused));
    SAYS("no room to register");
    CHECK(usmpool_last_error_native_code() == 42 && registered == totals(pool).reserved);
    OK(usmpool_free(pool, block));
    OK(usmpool_pool_trim(pool, 0));
    FAILS(INVALID_POINTER, usmpool_subscription_find(subscription, block, &found));

    OK(usmpool_subscription_release(subscription));
    FAILS(INVALID_HANDLE, usmpool_subscription_find(subscription, block, &found));
    FAILS(INVALID_HANDLE, usmpool_pool_create(context, &desc, &(usmpool_pool *){NULL}));
    device_block(pool, 64);
    CHECK(registered > 0);
    OK(usmpool_pool_release(pool));
    CHECK(registered == 0);
    OK(usmpool_context_release(context));
}
