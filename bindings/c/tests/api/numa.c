// NUMA nodes and policies. `syscall` is replaced, to see `mbind` with nodes that the machine lacks.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <sys/syscall.h>

#include "check.h"

static struct {
    long len, mode, nodes;
} binds[4];
static size_t bind_count;

long syscall(long number, ...) {
    long a[6], (*real)(long, ...);
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(list, long);
    va_end(list);
    *(void **)&real = dlsym(RTLD_NEXT, "syscall");
    if (number != SYS_mbind) return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
    CHECK(bind_count < 4);
    binds[bind_count].len = a[1], binds[bind_count].mode = a[2];
    binds[bind_count++].nodes = *(long *)a[3];
    return 0;
}

static void allocate_with(usmpool_numa_desc desc) {
    usmpool_context *context;
    OK(usmpool_context_create_numa(&desc, &context));
    bind_count = 0;
    device_block(make_pool(context, "0"), 4 * MIB);
}

static bool bound(size_t at, size_t mib, long mode, long nodes) {
    return binds[at].len == (long)(mib * MIB) && binds[at].mode == mode && binds[at].nodes == nodes;
}

int main(void) {
    size_t count, capacity = 0;
    usmpool_numa_node node = {.struct_size = sizeof node};
    OK(usmpool_numa_get_node_count(&count));
    for (size_t i = 0; i < count; i++) {
        OK(usmpool_numa_get_node(i, &node));
        capacity += node.capacity;
    }
    CHECK(capacity > 0);
    FAILS(INVALID_ARGUMENT, usmpool_numa_get_node(count, &node));

    enum { BIND = 2, INTERLEAVE = 3, LOCAL = 4, PREFERRED_MANY = 5 };
    uint32_t nodes[] = {1, 4}, weights[] = {1, 3};
    usmpool_numa_desc desc = {sizeof desc, USMPOOL_NUMA_BIND, nodes, 2, NULL, 0};
    allocate_with(desc);
    CHECK(bind_count == 1 && bound(0, 4, BIND, 0x12));
    desc.mode = USMPOOL_NUMA_PREFERRED, allocate_with(desc);
    CHECK(bind_count == 1 && bound(0, 4, PREFERRED_MANY, 0x12));
    desc.mode = USMPOOL_NUMA_INTERLEAVE, allocate_with(desc);
    CHECK(bind_count == 1 && bound(0, 4, INTERLEAVE, 0x12));
    desc.part_size = 3 * MIB, allocate_with(desc);
    CHECK(bind_count == 2 && bound(0, 3, BIND, 0x2) && bound(1, 1, BIND, 0x10));
    desc.mode = USMPOOL_NUMA_SPLIT, allocate_with(desc);
    CHECK(bind_count == 2 && bound(0, 2, BIND, 0x2) && bound(1, 2, BIND, 0x10));
    desc.weights = weights, allocate_with(desc);
    CHECK(bind_count == 2 && bound(0, 1, BIND, 0x2) && bound(1, 3, BIND, 0x10));

    usmpool_context *context;
    desc.mode = USMPOOL_NUMA_LOCAL;
    FAILS(INVALID_ARGUMENT, usmpool_context_create_numa(&desc, &context));
    desc.node_count = 0, allocate_with(desc);
    CHECK(bind_count == 1 && bound(0, 4, LOCAL, 0));
    for (desc.mode = 0; desc.mode <= USMPOOL_NUMA_BIND; desc.mode++)
        FAILS(INVALID_ARGUMENT, usmpool_context_create_numa(&desc, &context));
}
