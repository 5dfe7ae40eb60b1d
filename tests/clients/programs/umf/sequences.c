// Makes seeded valid calls, and prints each result and each call of the provider.
//
// The workload `slabs` asks a disjoint pool only for blocks that get a slab to themselves, or are
// not pooled. `chunks` asks for any, `proxy` uses that pool, and `direct` uses none.
#include "common.h"

enum { SLOTS = 48, STEPS = 2000 };

static void describe(umf_memory_pool_handle_t pool, char *block, size_t size, size_t align) {
    umf_memory_pool_handle_t owner = NULL;
    size_t usable = 0;
    void *tag = NULL;
    int sized = umfPoolMallocUsableSize(pool, block, &usable);
    int found = umfPoolByPtr(block + below(size), &owner);
    int tagged = umfPoolGetTag(owner, &tag);
    printf("block %zu %zu: misaligned %d, usable %d %zu, pool %d %d, tag %d %p, base size %ld\n", size,
           align, align && (uintptr_t)block % align, sized, usable, found, owner == pool, tagged, tag,
           property(block, UMF_MEMORY_PROPERTY_BASE_SIZE));
}

static void direct(void) {
    umf_memory_provider_handle_t provider = user_provider(), failed;
    void *blocks[SLOTS] = {0};
    size_t sizes[SLOTS];
    is_logging = 1, room = 16 * MIB;
    for (int step = 0; step < STEPS; step++) {
        size_t slot = below(SLOTS);
        if (blocks[slot]) {
            CALL(umfMemoryProviderFree(provider, blocks[slot], sizes[slot]));
            blocks[slot] = NULL;
        } else {
            size_t align = below(2) << below(13);
            sizes[slot] = below(8) ? below(2 * MIB) : below(2) * SIZE_MAX;
            CALL(umfMemoryProviderAlloc(provider, sizes[slot], align, &blocks[slot]));
            CALL(umfGetLastFailedMemoryProvider(&failed) ?: failed == provider);
        }
    }
}

void sequence(const char *workload) {
    if (!strcmp(workload, "direct")) return direct();
    int is_proxy = !strcmp(workload, "proxy"), has_chunks = !strcmp(workload, "chunks");
    size_t slab = (size_t)16384 << below(4), poolable = slab << (1 + below(5));

    umf_memory_provider_ops_t ops = provider_ops(below(3));
    umf_memory_provider_handle_t provider;
    umf_disjoint_pool_params_handle_t params;
    umf_disjoint_pool_shared_limits_handle_t limits;
    umf_memory_pool_handle_t pool;
    OK(umfMemoryProviderCreate(&ops, NULL, &provider));
    size_t max_idle = below(2) ? SIZE_MAX : slab * below(24);
    printf("%s\n", max_idle == SIZE_MAX ? "unlimited" : "limited");
    OK(umfDisjointPoolSharedLimitsCreate(max_idle, &limits));
    OK(umfDisjointPoolParamsCreate(&params));
    OK(umfDisjointPoolParamsSetSharedLimits(params, limits));
    OK(umfDisjointPoolParamsSetSlabMinSize(params, slab));
    OK(umfDisjointPoolParamsSetMaxPoolableSize(params, poolable));
    OK(umfDisjointPoolParamsSetCapacity(params, below(6)));
    OK(umfDisjointPoolParamsSetTrace(params, 2));
    if (below(3)) OK(umfDisjointPoolParamsSetMinBucketSize(params, (size_t)8 << below(8)));
    OK(umfPoolCreate(is_proxy ? umfProxyPoolOps() : umfDisjointPoolOps(), provider, params, 0, &pool));
    OK(umfDisjointPoolParamsDestroy(params));
    OK(umfPoolSetTag(pool, (void *)0x7a9, NULL));

    is_logging = 1;
    char *blocks[SLOTS] = {0};
    for (int step = 0; step < STEPS + SLOTS; step++) {
        char **block = &blocks[step < STEPS ? below(SLOTS) : (size_t)step - STEPS];
        if (*block) {
            printf("free %d\n", below(2) ? umfPoolFree(pool, *block) : umfFree(*block));
            *block = NULL;
        } else if (step < STEPS) {
            size_t size = has_chunks ? 1 + below(poolable >> below(12)) : slab / 2 + 1 + below(poolable * 2 >> below(4));
            size_t align = below(3) ? 0 : (size_t)2 << below(11);
            *block = align ? umfPoolAlignedMalloc(pool, size, align) : umfPoolMalloc(pool, size);
            OK(!*block);
            describe(pool, *block, size, align);
        }
        if (step % 50) continue;
        static const char *const always[] = {"stats.alloc_count", "stats.used_memory", "stats.alloc_num", "stats.free_num"};
        static const char *const of_slabs[] = {"stats.reserved_memory", "stats.alloc_pool_num", "stats.curr_slabs_in_use",
                                               "stats.curr_slabs_in_pool", "stats.max_slabs_in_use", "stats.max_slabs_in_pool"};
        for (int i = 0; i < 4; i++) printf("%s %ld\n", always[i], ctl("pool", pool, always[i]));
        for (int i = 0; i < 6; i++) printf("provider %s %ld\n", of_slabs[i], ctl("pool", pool, of_slabs[i]));
        printf("provider holds %zu\n", outstanding);
    }
    is_logging = 0;
    printf("destroy %d\n", umfPoolDestroy(pool));
    printf("outstanding %zu\n", outstanding);
    OK(umfMemoryProviderDestroy(provider));
    OK(umfDisjointPoolSharedLimitsDestroy(limits));
}
