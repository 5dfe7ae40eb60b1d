// Providers written in C.

#include "check.h"

// Device addresses have this bit set, so that the CPU faults on them.
#define HIDDEN ((uintptr_t)1 << 62)

typedef struct {
    uintptr_t mark;
    size_t bytes, allocs, copies, destroyed;
    usmpool_flags flags;
    usmpool_result refusal;
    bool explains;
} heap;

static void *visible(const void *ptr) { return (void *)((uintptr_t)ptr & ~HIDDEN); }

static usmpool_result heap_alloc(void *user_data, size_t size, size_t align, usmpool_flags flags,
                                 void **ptr, void **cookie) {
    heap *self = user_data;
    if (self->refusal) {
        if (self->explains) usmpool_set_last_error(-42, "the heap says no");
        return self->refusal;
    }
    CHECK(align == 16 && size % 16 == 0);
    *cookie = malloc(size);
    *ptr = (void *)((uintptr_t)*cookie | self->mark);
    self->bytes += size, self->allocs++, self->flags = flags;
    return USMPOOL_SUCCESS;
}

static usmpool_result heap_free(void *user_data, void *ptr, size_t size, void *cookie) {
    CHECK(visible(ptr) == cookie);
    free(cookie);
    ((heap *)user_data)->bytes -= size;
    return USMPOOL_SUCCESS;
}

static void heap_destroy(void *user_data) {
    heap *self = user_data;
    CHECK(self->bytes == 0);
    self->destroyed++;
}

static usmpool_result heap_move(void *user_data, void *dst, const void *src, size_t size) {
    (void)user_data;
    memcpy(visible(dst), visible(src), size);
    return USMPOOL_SUCCESS;
}

static usmpool_result heap_copy(void *user_data, void *dst, const void *src, size_t size) {
    ((heap *)user_data)->copies++;
    return heap_move(user_data, dst, src, size);
}

static usmpool_provider_desc describe(heap *self, usmpool_kind kind, uint32_t device) {
    self->mark = kind == USMPOOL_KIND_DEVICE ? HIDDEN : 0;
    return (usmpool_provider_desc){
        .struct_size = sizeof(usmpool_provider_desc), .kind = kind, .device = device,
        .user_data = self, .alloc = heap_alloc, .free = heap_free, .destroy = heap_destroy,
        .name = "heap",
    };
}

static usmpool_result open_one(const usmpool_provider_desc *desc, usmpool_context **out) {
    return usmpool_context_from_providers(&desc, 1, out);
}

static void several_providers_make_one_back_end(void) {
    heap heaps[3] = {{0}};
    usmpool_provider_desc host = describe(&heaps[0], USMPOOL_KIND_HOST, 0);
    usmpool_provider_desc first = describe(&heaps[1], USMPOOL_KIND_DEVICE, 0);
    usmpool_provider_desc second = describe(&heaps[2], USMPOOL_KIND_DEVICE, 1);
    first.write = first.read = second.write = second.read = heap_move;
    first.copy = heap_copy;
    second.total_memory = 64 * MIB;
    // An older struct.
    host.struct_size = offsetof(usmpool_provider_desc, name);
    host.alignment = 3;

    usmpool_context *context;
    const usmpool_provider_desc *all[] = {&host, &first, &second};
    OK(usmpool_context_from_providers(all, 3, &context));
    usmpool_device_info info = {.struct_size = sizeof info};
    OK(usmpool_context_get_device_info(context, 1, &info));
    CHECK(!strcmp(info.name, "heap") && info.total_memory == 64 * MIB && info.free_memory == SIZE_MAX);

    usmpool_pool *pool = make_pool(context, "");
    void *a = device_block(pool, 64), *b, *pinned;
    size_t allocs = heaps[1].allocs;
    for (int i = 0; i < 100; i++) OK(usmpool_free(pool, device_block(pool, 64)));
    CHECK(heaps[1].allocs == allocs);
    OK(usmpool_alloc_device(pool, 1, 64, 4096, USMPOOL_FLAG_ZERO, &b));
    CHECK((uintptr_t)b % 4096 == 0 && info_of(context, b).device == 1);
    FAILS(UNSUPPORTED, usmpool_alloc_shared(pool, 0, 64, 0, 0, &pinned));
    OK(usmpool_alloc_host(pool, 64, 0, USMPOOL_FLAG_WRITE_COMBINED, &pinned));
    CHECK(heaps[0].flags == USMPOOL_FLAG_WRITE_COMBINED);

    OK(usmpool_fill(context, a, 6, "abc", 3));
    OK(usmpool_copy(context, b, a, 6));
    CHECK(heaps[1].copies == 0 && holds(context, b, "abcabc\0", 8));
    OK(usmpool_copy(context, pinned, a, 6));
    CHECK(heaps[1].copies == 1 && memcmp(pinned, "abcabc", 6) == 0);

    OK(usmpool_context_release(context));
    CHECK(heaps[0].destroyed == 0);
    OK(usmpool_pool_release(pool));
    for (int i = 0; i < 3; i++) CHECK(heaps[i].destroyed == 1);
}

static void errors_reach_the_caller(void) {
    heap self = {.explains = true};
    usmpool_provider_desc desc = describe(&self, USMPOOL_KIND_DEVICE, 0);
    usmpool_context *context;
    void *ptr;
    OK(open_one(&desc, &context));
    usmpool_pool *pool = make_pool(context, "");
    const usmpool_result codes[] = {USMPOOL_ERROR_OUT_OF_MEMORY, USMPOOL_ERROR_DEVICE_LOST,
                                    USMPOOL_ERROR_DRIVER};
    for (int i = 0; i < 3; i++) {
        self.refusal = codes[i];
        CHECK(usmpool_alloc_device(pool, 0, 64, 0, 0, &ptr) == codes[i]);
        SAYS("alloc of provider heap: the heap says no");
        CHECK(usmpool_last_error_native_code() == -42);
    }
    self.refusal = 999, self.explains = false;
    FAILS(DRIVER, usmpool_alloc_device(pool, 0, 64, 0, 0, &ptr));
    SAYS("result 999");
    CHECK(usmpool_last_error_native_code() == 0);

    self.refusal = USMPOOL_SUCCESS;
    FAILS(UNSUPPORTED, usmpool_alloc_device(pool, 0, 64, 0, USMPOOL_FLAG_ZERO, &ptr));
    CHECK(totals(pool).live_blocks == 0);
    FAILS(UNSUPPORTED, usmpool_write(context, device_block(pool, 64), "x", 1));
    OK(usmpool_pool_release(pool));
    OK(usmpool_context_release(context));
}

#define REFUSED(change, text)                                  \
    do {                                                       \
        usmpool_provider_desc desc = good;                     \
        desc.change;                                           \
        FAILS(INVALID_ARGUMENT, open_one(&desc, &context));    \
        SAYS(text);                                            \
    } while (0)

static void bad_tables_are_refused_untouched(void) {
    heap self = {0};
    const usmpool_provider_desc good = describe(&self, USMPOOL_KIND_DEVICE, 0);
    usmpool_context *context;
    REFUSED(kind = 0, "usmpool_kind");
    REFUSED(device = UINT32_MAX, "device 0 has no provider");
    REFUSED(alloc = NULL, "required");
    REFUSED(free = NULL, "required");
    REFUSED(write = heap_move, "go together");
    REFUSED(copy = heap_copy, "needs");
    REFUSED(alignment = 48, "powers of two");
    REFUSED(page_size = (size_t)1 << 63, "powers of two");
    REFUSED(max_alignment = 8, "less than");
    REFUSED(max_allocation = 8, "less than");
    const usmpool_provider_desc *twice[] = {&good, &good};
    FAILS(INVALID_ARGUMENT, usmpool_context_from_providers(twice, 2, &context));
    FAILS(INVALID_ARGUMENT, usmpool_context_from_providers(twice, 0, &context));
    CHECK(self.destroyed == 0);
}

int main(void) {
    several_providers_make_one_back_end();
    errors_reach_the_caller();
    bad_tables_are_refused_untouched();
}
