// Structs of older and newer versions of the header.

#define _DEFAULT_SOURCE
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

// What has been released is frozen: fields are only appended.
#define AT(type, field, offset) _Static_assert(offsetof(usmpool_##type, field) == offset, #type)
AT(context_desc, device_count, 16);
AT(adopt_desc, device_count, 40);
AT(device_info, free_memory, 24);
AT(native_handles, device, 24);
AT(provider_desc, copy, 120);
AT(pool_desc, subscription, 64);
AT(stats, driver_calls, 88);
AT(pointer_info, pool, 40);
AT(import_info, kind, 24);
AT(dma_buf_segment, descriptor, 32);
AT(backing, dma_buf_offset, 48);
AT(subscription_desc, wants_dma_bufs, 32);
AT(registration, value, 24);

// A zeroed struct with an unreadable page right behind it.
static void *guarded(size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    return memcpy(pages + page - size, &size, sizeof size);
}

int main(void) {
    usmpool_context *context = open_context("sim");
    usmpool_pool *pool, *other;

    struct old_desc { size_t struct_size; const char *config; } *old_desc = guarded(16);
    old_desc->config = "0";
    OK(usmpool_pool_create(context, (usmpool_pool_desc *)old_desc, &pool));
    OK(usmpool_free(pool, device_block(pool, 4096)));
    CHECK(totals(pool).reserved == 0);
    device_block(pool, 4096);

    struct old_stats { size_t struct_size, used; } *old_stats = guarded(16);
    OK(usmpool_pool_get_stats(pool, USMPOOL_KIND_DEVICE, 0, (usmpool_stats *)old_stats));
    CHECK(old_stats->struct_size == 16 && old_stats->used == 4096);

    struct new_desc { usmpool_pool_desc known; size_t added; } *new_desc = guarded(sizeof *new_desc);
    OK(usmpool_pool_create(context, &new_desc->known, &other));
    OK(usmpool_pool_release(other));
    new_desc->added = 1;
    FAILS(UNSUPPORTED, usmpool_pool_create(context, &new_desc->known, &other));
    CHECK(other == NULL);

    struct new_stats { usmpool_stats known; size_t added; } *new_stats = guarded(sizeof *new_stats);
    new_stats->added = 7;
    OK(usmpool_pool_get_stats(pool, USMPOOL_KIND_DEVICE, 0, &new_stats->known));
    CHECK(new_stats->known.used == 4096 && new_stats->added == 0);
    CHECK(new_stats->known.struct_size == sizeof(usmpool_stats));

    const size_t never_set[] = {0, 4, 12, 4104, SIZE_MAX};
    for (size_t i = 0; i < sizeof never_set / sizeof *never_set; i++) {
        new_desc->known.struct_size = new_stats->known.struct_size = never_set[i];
        FAILS(INVALID_ARGUMENT, usmpool_pool_create(context, &new_desc->known, &other));
        FAILS(INVALID_ARGUMENT, usmpool_pool_get_stats(pool, 0, 0, &new_stats->known));
        SAYS("struct_size");
    }
    OK(usmpool_pool_release(pool));
    OK(usmpool_context_release(context));
}
