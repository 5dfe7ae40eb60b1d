// A vendor's back end, and a second context that adopts the first one's handles.
// Usage: vendors BACKEND [CODE]. With CODE, the device has 64 MiB and then fails with that code.

#include "check.h"

static usmpool_context *adopt(const char *backend, usmpool_context *owner) {
    usmpool_context *guest;
    usmpool_native_handles native = {.struct_size = sizeof native};
    OK(usmpool_context_get_native(owner, 0, &native));
    if (strcmp(backend, "hip") == 0) {
        usmpool_context_desc desc = {sizeof desc, &(size_t){(size_t)native.device}, 1};
        OK(usmpool_context_create(backend, &desc, &guest));
        return guest;
    }
    usmpool_adopt_desc desc = {
        .struct_size = sizeof desc,
        .driver = native.driver,
        .contexts = &native.context,
        .context_count = native.context != NULL,
        .devices = &native.device,
        .device_count = native.driver != NULL,
    };
    OK(usmpool_context_adopt(backend, &desc, &guest));
    usmpool_native_handles adopted = {.struct_size = sizeof adopted};
    OK(usmpool_context_get_native(guest, 0, &adopted));
    CHECK(memcmp(&adopted, &native, sizeof native) == 0);
    return guest;
}

static void use_the_owners_stream(usmpool_context *guest, usmpool_pool *pool, usmpool_stream *own) {
    usmpool_stream *stream;
    usmpool_event *own_event, *event;
    void *native, *block = device_block(pool, 64);
    OK(usmpool_stream_get_native(own, &native));
    if (native == NULL) {
        FAILS(UNSUPPORTED, usmpool_stream_adopt(guest, 0, native, USMPOOL_IN_ORDER, &stream));
        return;
    }
    OK(usmpool_stream_adopt(guest, 0, native, USMPOOL_IN_ORDER, &stream));
    OK(usmpool_stream_fill(stream, block, 8, "ab", 2));
    OK(usmpool_event_record(own, &own_event));
    OK(usmpool_event_get_native(own_event, &native));
    OK(usmpool_event_adopt(guest, 0, native, &event));
    OK(usmpool_event_synchronize(event));
    CHECK(holds(guest, block, "abababab", 8));
    OK(usmpool_event_release(event));
    OK(usmpool_event_release(own_event));
    OK(usmpool_stream_release(stream));
}

int main(int argc, char **argv) {
    usmpool_context *owner = open_context(argv[1]);
    usmpool_pool *own_pool = make_pool(owner, "");
    usmpool_stream *own_stream;
    void *own_block = device_block(own_pool, 64), *ptr;
    OK(usmpool_stream_create(owner, 0, USMPOOL_IN_ORDER, &own_stream));

    usmpool_context *guest = adopt(argv[1], owner);
    usmpool_pool *pool = make_pool(guest, "");
    size_t count;
    OK(usmpool_context_get_device_count(guest, &count));
    CHECK(count >= 1);
    use_the_owners_stream(guest, pool, own_stream);
    if (argc > 2) {
        device_block(pool, 40 * MIB);
        FAILS(OUT_OF_MEMORY, usmpool_alloc_device(pool, 0, 40 * MIB, 0, 0, &ptr));
        CHECK(usmpool_last_error_native_code() == strtol(argv[2], NULL, 0));
    }
    OK(usmpool_pool_release(pool));
    OK(usmpool_context_release(guest));

    // The guest has destroyed nothing of the owner's.
    OK(usmpool_stream_write(own_stream, own_block, "alive", 6));
    OK(usmpool_stream_synchronize(own_stream));
    CHECK(holds(owner, own_block, "alive", 6));
    OK(usmpool_stream_release(own_stream));
    OK(usmpool_pool_release(own_pool));
    OK(usmpool_context_release(owner));
}
