// Memspaces, policies and the OS provider's NUMA parameters, on a made-up machine of four nodes.
#include "common.h"

static umf_memory_provider_handle_t provider;
static umf_memspace_handle_t space, copy;
static unsigned nodes[] = {3, 1}, id;
static size_t size;

static void list(const char *name, umf_const_memspace_handle_t memspace) {
    printf("%s%s=%s", subject, name, memspace ? "nodes" : "none");
    for (unsigned i = 0; i < umfMemspaceMemtargetNum(memspace); i++) {
        umf_const_memtarget_handle_t target = umfMemspaceMemtargetGet(memspace, i);
        umf_memtarget_type_t type;
        OK(umfMemtargetGetId(target, &id) || umfMemtargetGetType(target, &type) || type != UMF_MEMTARGET_TYPE_NUMA);
        printf(" %u:%zu", id, umfMemtargetGetCapacity(target, &size) ?: size / MIB);
    }
    printf("\n");
}

// Shows where a new provider's first allocation lies, or why there is none.
static void place(const char *name, umf_result_t result) {
    char *block;
    if (!result) result = umfMemoryProviderAlloc(provider, 8 * PAGE, 0, (void **)&block);
    if (result) SHOW(name, result);
    else show_placement(name, block, 8 * PAGE);
}

#define PLACE(memspace, policy) place(#memspace ", " #policy, umfMemoryProviderCreateFromMemspace(memspace, policy, &provider))

static int answer(umf_const_memspace_handle_t memspace, umf_const_memtarget_handle_t target, void *verdicts) {
    OK(!umfMemspaceMemtargetNum(memspace) || umfMemtargetGetId(target, &id));
    return ((int *)verdicts)[id];
}

static void policies(void) {
    umf_mempolicy_handle_t interleave, bind, preferred, split, unknown;
    umf_mempolicy_split_partition_t partitions[] = {{1, 1}, {3, 3}};
    subject = "policy: ";
    OK(umfMempolicyCreate(UMF_MEMPOLICY_INTERLEAVE, &interleave) || umfMempolicyCreate(UMF_MEMPOLICY_BIND, &bind));
    OK(umfMempolicyCreate(UMF_MEMPOLICY_PREFERRED, &preferred) || umfMempolicyCreate(UMF_MEMPOLICY_SPLIT, &split));
    OK(umfMemspaceCreateFromNumaArray(nodes, 2, &space));
    CALL(umfMempolicyCreate(9, &unknown));
    PLACE(umfMemspaceHostAllGet(), NULL);
    PLACE(umfMemspaceHostAllGet(), interleave);
    PLACE(umfMemspaceHighestCapacityGet(), NULL);
    PLACE(umfMemspaceHighestBandwidthGet(), NULL);
    PLACE(umfMemspaceLowestLatencyGet(), NULL);
    PLACE(NULL, NULL);
    PLACE(space, NULL);
    PLACE(space, bind);
    PLACE(space, preferred);
    PLACE(space, interleave);
    PLACE(space, split);
    PLACE(space, unknown);
    subject = "custom policy: ";
    CALL(umfMempolicySetInterleavePartSize(interleave, 2 * PAGE));
    CALL(umfMempolicySetCustomSplitPartitions(split, partitions, 2));
    PLACE(space, interleave);
    PLACE(space, split);
    TRY(umfMempolicyCreate(UMF_MEMPOLICY_BIND, NULL));
    TRY(umfMempolicySetInterleavePartSize(bind, PAGE));
    TRY(umfMempolicySetInterleavePartSize(NULL, PAGE));
    TRY(umfMempolicySetCustomSplitPartitions(bind, partitions, 2));
    TRY(umfMempolicySetCustomSplitPartitions(split, NULL, 2));
    TRY(umfMempolicyDestroy(NULL));
    CALL(umfMempolicyDestroy(split));

    umf_memory_pool_handle_t pool;
    TRY(umfPoolCreateFromMemspace(NULL, NULL, &pool));
    if (umfPoolCreateFromMemspace(space, bind, &pool)) SHOW("a pool", 0);
    else show_placement("a pool", umfPoolMalloc(pool, 100), 1);
}

static void os_parameters(void) {
    static const char *const modes[] = {"default", "bind", "interleave", "preferred", "split", "local", "unknown"};
    umf_numa_split_partition_t partitions[] = {{3, 1}, {1, 3}};
    umf_os_memory_provider_params_handle_t params;
    OK(umfOsMemoryProviderParamsCreate(&params));
    for (int round = 0; round < 3; round++) {
        subject = (const char *[]){"no nodes: ", "two nodes: ", "two nodes in parts: "}[round];
        CALL(umfOsMemoryProviderParamsSetNumaList(params, nodes, round ? 2 : 0));
        CALL(umfOsMemoryProviderParamsSetPartSize(params, round / 2 * 4 * PAGE));
        CALL(umfOsMemoryProviderParamsSetPartitions(params, partitions, round / 2 * 2));
        for (int mode = 0; mode < 7; mode++) {
            OK(umfOsMemoryProviderParamsSetNumaMode(params, mode));
            if (mode < 6) place(modes[mode], umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, &provider));
            else TRY(umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, &provider));
        }
    }
    TRY(umfOsMemoryProviderParamsSetNumaList(NULL, nodes, 2));
    TRY(umfOsMemoryProviderParamsSetNumaMode(NULL, UMF_NUMA_MODE_BIND));
    TRY(umfOsMemoryProviderParamsSetPartSize(NULL, PAGE));
    TRY(umfOsMemoryProviderParamsSetPartitions(NULL, partitions, 2));
}

void memspaces(void) {
    umf_const_memspace_handle_t all = umfMemspaceHostAllGet();
    umf_const_memtarget_handle_t first = umfMemspaceMemtargetGet(all, 0);
    subject = "memspace: ";
    list("all", all);
    list("by capacity", umfMemspaceHighestCapacityGet());
    list("highest bandwidth", umfMemspaceHighestBandwidthGet());
    list("lowest latency", umfMemspaceLowestLatencyGet());
    OK(umfMemspaceCreateFromNumaArray((unsigned[]){9, 2, 2}, 3, &space));
    list("absent and repeated nodes", space);
    TRY(umfMemspaceFilterByCapacity(space, 1));
    TRY(umfMemspaceFilterByCapacity(space, -1));
    TRY(umfMemspaceFilterById(space, nodes, 0));
    TRY(umfMemspaceFilterById(space, NULL, 1));
    TRY(umfMemspaceUserFilter(space, NULL, NULL));
    TRY(umfMemspaceCreateFromNumaArray(nodes, 0, &copy));
    TRY(umfMemspaceCreateFromNumaArray(NULL, 1, &copy));
    TRY(umfMemspaceMemtargetGet(space, 3));
    TRY(umfMemspaceMemtargetGet(NULL, 0));
    TRY(umfMemspaceMemtargetNum(NULL));
    TRY(umfMemspaceMemtargetAdd(space, NULL));
    TRY(umfMemspaceMemtargetRemove(NULL, first));
    TRY(umfMemspaceMemtargetRemove((umf_memspace_handle_t)all, first));
    TRY(umfMemspaceClone(NULL, &copy));
    TRY(umfMemspaceNew(NULL));
    TRY(umfMemspaceDestroy(NULL));
    TRY(umfMemtargetGetId(NULL, &id));
    TRY(umfMemtargetGetCapacity(first, NULL));
    TRY(umfMemtargetGetType(first, NULL));
    CALL(umfMemspaceDestroy(space));
    subject = "empty memspace: ";
    CALL(umfMemspaceNew(&space));
    CALL(umfMemspaceClone(space, &copy));
    CALL(umfMemspaceFilterById(space, nodes, 2));
    PLACE(space, NULL);
    policies();
    os_parameters();
}

void memspace_sequence(void) {
    OK(umfMemspaceNew(&space));
    for (int step = 0; step < 1100; step++) {
        umf_const_memtarget_handle_t target = umfMemspaceMemtargetGet(umfMemspaceHostAllGet(), below(5));
        int verdicts[4];
        for (int i = 0; i < 4; i++) verdicts[i] = (int)below(8) - 1;
        unsigned wanted[] = {below(5), 1, 3};
        switch (umfMemspaceMemtargetNum(space) ? below(10) : 9) {
        case 0: CALL(umfMemspaceMemtargetRemove(space, target)); break;
        case 1: CALL(umfMemspaceFilterById(space, wanted, below(4))); break;
        case 2: CALL(umfMemspaceFilterByCapacity(space, ((int64_t)below(10) - 1) * 16 * MIB)); break;
        case 3: CALL(umfMemspaceUserFilter(space, answer, verdicts)); break;
        case 4: CALL(umfMemspaceClone(space, &copy) ?: umfMemspaceDestroy(space)), space = copy; break;
        default: CALL(umfMemspaceMemtargetAdd(space, target));
        }
        list("now", space);
    }
}
