// Measures one allocator library on fixed workloads, so that two can be compared on the same work.
//
//   yardstick LIB speed                 ns per allocate+free pair, one line per workload
//   yardstick LIB pairs[-by-pointer] N  two rounds of N pairs of 512 B, for instructions.py
//   yardstick LIB replay PROFILE <CSV   provider calls and peak bytes on an `op,id,size` trace
//
// LIB is a shared library with the UMF 1.x C ABI, or `malloc:PATH` for a CPU allocator (speed only).
// The provider hands out PROT_NONE pages: like device memory, a pool that touches them crashes.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { PAGE = 4096, LIVE = 10000, STEPS = 1 << 20, RING = 1024 };

static void die(const char *what, const char *detail) {
    fprintf(stderr, "yardstick: %s: %s\n", what, detail);
    exit(2);
}

static double now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e9 + t.tv_nsec;
}

// ---- A counting provider, laid out as version 1.0 of umf_memory_provider_ops_t.

static atomic_size_t provider_allocs, reserved, peak_reserved;

static size_t round_up(size_t n, size_t to) { return (n + to - 1) / to * to; }

static int p_initialize(const void *params, void **self) { return (void)params, *self = &reserved, 0; }
static int p_finalize(void *self) { return (void)self, 0; }
static int p_error(void *self, const char **text, int32_t *code) { return (void)self, *text = "", *code = 0, 0; }
static int p_page(void *self, uintptr_t about, size_t *page) { return (void)self, (void)about, *page = PAGE, 0; }
static int p_name(void *self, const char **name) { return (void)self, *name = "yardstick", 0; }

static int p_alloc(void *self, size_t size, size_t align, void **out) {
    (void)self;
    size = round_up(size, PAGE);
    size_t slack = align > PAGE ? align : 0;
    char *raw = mmap(NULL, size + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (raw == MAP_FAILED) return 1;
    size_t head = slack ? round_up((size_t)raw, align) - (size_t)raw : 0;
    if (head) munmap(raw, head);
    if (slack > head) munmap(raw + head + size, slack - head);
    *out = raw + head;
    provider_allocs++;
    size_t total = reserved += size;
    if (total > peak_reserved) peak_reserved = total;
    return 0;
}

static int p_free(void *self, void *ptr, size_t size) {
    (void)self;
    size = round_up(size, PAGE);
    reserved -= size;
    return munmap(ptr, size) ? 3 : 0;
}

static const struct {
    uint32_t version;
    void *entry[32];
} provider_ops = {1 << 16, {p_initialize, p_finalize, p_alloc, p_free, p_error, p_page, p_page, p_name}};

// ---- The library under test.

static void *lib, *pool;
static void *(*pool_malloc)(void *, size_t), *(*cpu_malloc)(size_t);
static int (*pool_free)(void *, void *), (*free_by_pointer)(void *);
static void (*cpu_free)(void *);

static void *symbol(const char *name) {
    void *found = dlsym(lib, name);
    if (!found) die("missing symbol", name);
    return found;
}

#define UMF(name, ...) \
    if (((int (*)())symbol(name))(__VA_ARGS__)) die("call failed", name)

static void create_pool(size_t max_poolable, size_t capacity) {
    void *provider, *params;
    UMF("umfMemoryProviderCreate", &provider_ops, NULL, &provider);
    UMF("umfDisjointPoolParamsCreate", &params);
    UMF("umfDisjointPoolParamsSetSlabMinSize", params, (size_t)64 << 10);
    UMF("umfDisjointPoolParamsSetMinBucketSize", params, (size_t)512);
    UMF("umfDisjointPoolParamsSetMaxPoolableSize", params, max_poolable);
    UMF("umfDisjointPoolParamsSetCapacity", params, capacity);
    UMF("umfPoolCreate", ((void *(*)(void))symbol("umfDisjointPoolOps"))(), provider, params, 0, &pool);
    pool_malloc = symbol("umfPoolMalloc");
    pool_free = symbol("umfPoolFree");
    free_by_pointer = symbol("umfFree");
}

static inline __attribute__((always_inline)) void *take(size_t size) {
    void *ptr = pool ? pool_malloc(pool, size) : cpu_malloc(size);
    if (!ptr) die("allocation failed", "null pointer");
    return ptr;
}

static inline __attribute__((always_inline)) void give(void *ptr, int by_pointer) {
    if (!pool) cpu_free(ptr);
    else if (by_pointer ? free_by_pointer(ptr) : pool_free(pool, ptr)) die("free failed", "error code");
}

// ---- Speed.

struct churn {
    size_t live, min, max;
    int by_pointer;
    uint64_t seed;
    pthread_barrier_t *start;
    double ns;
};

static uint64_t next_random(uint64_t *s) { return *s ^= *s << 13, *s ^= *s >> 7, *s ^= *s << 17; }

// Keeps `live` blocks and replaces a random one at each step.
static void *churn(void *arg) {
    struct churn *w = arg;
    void **block = calloc(w->live, sizeof *block);
    uint32_t *slot = malloc(STEPS * sizeof *slot), *size = malloc(STEPS * sizeof *size);
    for (size_t i = 0; i < STEPS; i++) {
        slot[i] = next_random(&w->seed) % w->live;
        size[i] = w->min + next_random(&w->seed) % (w->max - w->min + 1) / 8 * 8;
    }
    for (size_t i = 0; i < w->live; i++) block[i] = take(size[i]);
    for (int timed = 0; timed < 2; timed++) {
        pthread_barrier_wait(w->start);
        double begin = now_ns();
        for (size_t i = 0; i < STEPS; i++) {
            give(block[slot[i]], w->by_pointer);
            block[slot[i]] = take(size[i]);
        }
        w->ns = (now_ns() - begin) / STEPS;
    }
    for (size_t i = 0; i < w->live; i++) give(block[i], 0);
    free(block), free(slot), free(size);
    return NULL;
}

static void run_churn(const char *name, int threads, size_t live, size_t min, size_t max, int by_pointer) {
    pthread_t id[threads];
    struct churn work[threads];
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, threads);
    for (int t = 0; t < threads; t++) {
        work[t] = (struct churn){live, min, max, by_pointer, 0x9e3779b97f4a7c15 + t, &start, 0};
        pthread_create(&id[t], NULL, churn, &work[t]);
    }
    double ns = 0;
    for (int t = 0; t < threads; t++) pthread_join(id[t], NULL), ns += work[t].ns / threads;
    printf("%s\t%.2f\n", name, ns);
}

// One thread allocates, another frees; blocks cross in half-ring batches.
static void *ring[RING];
static _Alignas(128) atomic_size_t produced;
static _Alignas(128) atomic_size_t consumed;

static void *consume(void *unused) {
    for (size_t i = 0; i < STEPS; consumed = i) {
        while (produced == i) sched_yield();
        for (size_t end = i + RING / 2; i < end; i++) give(ring[i % RING], 0);
    }
    return unused;
}

static void run_handoff(const char *name) {
    pthread_t consumer;
    double begin = now_ns();
    pthread_create(&consumer, NULL, consume, NULL);
    for (size_t i = 0; i < STEPS; produced = i) {
        while (i - consumed == RING) sched_yield();
        for (size_t end = i + RING / 2; i < end; i++) ring[i % RING] = take(512);
    }
    pthread_join(consumer, NULL);
    printf("%s\t%.2f\n", name, (now_ns() - begin) / STEPS);
}

static void speed(void) {
    run_churn("pair_512", 1, 1, 512, 512, 0);
    run_churn("fixed_4k", 1, LIVE, 4096, 4096, 0);
    run_churn("mixed_4k", 1, LIVE, 8, 4096, 0);
    run_churn("mixed_4k_by_pointer", 1, LIVE, 8, 4096, 1);
    run_churn("mixed_4k_100k_live", 1, 10 * LIVE, 8, 4096, 0);
    run_churn("mixed_4k_2_threads", 2, LIVE, 8, 4096, 0);
    run_churn("mixed_1m", 1, 256, 8, 1 << 20, 0);
    run_handoff("handoff_512");
}

// ---- Pairs, for instructions.py to count.

__attribute__((noinline)) void counted_pairs(size_t count, int by_pointer) {
    for (size_t i = 0; i < count; i++) give(take(512), by_pointer);
}

// The first round warms the pool up.
static void pairs(size_t count, int by_pointer) {
    for (int round = 0; round < 2; round++) counted_pairs(count, by_pointer);
}

// ---- Replay.

static void replay(void) {
    size_t room = 1 << 22, live = 0, peak_live = 0, allocs = 0, id, size;
    struct { void *ptr; size_t size; } *block = calloc(room, sizeof *block);
    char line[128];
    while (fgets(line, sizeof line, stdin)) {
        if (sscanf(line, "a,%zu,%zu", &id, &size) == 2 && id < room) {
            block[id].ptr = take(block[id].size = size);
            allocs++;
            if ((live += size) > peak_live) peak_live = live;
        } else if (sscanf(line, "f,%zu", &id) == 1 && id < room) {
            give(block[id].ptr, 0);
            live -= block[id].size;
        } else if (strncmp(line, "op,", 3)) {
            die("bad trace line", line);
        }
    }
    if (!allocs) die("empty trace", "no allocation on standard input");
    printf("allocs\t%zu\nprovider_allocs\t%zu\npeak_live\t%zu\npeak_reserved\t%zu\n", allocs,
           (size_t)provider_allocs, peak_live, (size_t)peak_reserved);
}

int main(int argc, char **argv) {
    if (argc < 3) die("usage", "yardstick LIB speed | pairs[-by-pointer] N | replay ur-default|pool-all <CSV");
    int cpu = !strncmp(argv[1], "malloc:", 7), pool_all = argc > 3 && !strcmp(argv[3], "pool-all");
    lib = dlopen(argv[1] + (cpu ? 7 : 0), RTLD_NOW | RTLD_LOCAL);
    if (!lib) die("cannot load", dlerror());
    if (cpu) cpu_malloc = symbol("malloc"), cpu_free = symbol("free");
    else if (pool_all) create_pool((size_t)1 << 31, (size_t)1 << 20);
    else create_pool((size_t)4 << 20, 4);  // Unified Runtime's defaults for device memory
    if (!strcmp(argv[2], "speed")) speed();
    else if (!strcmp(argv[2], "pairs") && argc > 3) pairs(atol(argv[3]), 0);
    else if (!strcmp(argv[2], "pairs-by-pointer") && argc > 3) pairs(atol(argv[3]), 1);
    else if (!strcmp(argv[2], "replay") && !cpu) replay();
    else die("unknown mode", argv[2]);
    return 0;
}
