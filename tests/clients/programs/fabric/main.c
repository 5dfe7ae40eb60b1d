// Two processes read and write each other's pooled blocks through libfabric, and check every byte.
//
// Usage: fabric ranges|blocks CONFIG
//
// With `ranges`, a subscription registers the memory behind the blocks. With `blocks`, each block
// is registered when it is allocated.

#include <stdint.h>
#include <sys/wait.h>
#include <unistd.h>
#include <usmpool.h>

#include "endpoint.h"

#define OK(call) \
    check_at(__LINE__, #call, (call) == USMPOOL_SUCCESS ? NULL : usmpool_last_error_message())

enum {
    TRANSFERS = 10000,
    // This many blocks are live in each process, and each serves one transfer.
    BATCH = 100,
    TRIM_EVERY = 1000,
    // Odd, so that large blocks are both read and written.
    LARGE_EVERY = 499,
    LARGE = 5 << 20,
    MAX_PIECES = 8,
    PATIENCE_SECONDS = 300,
};

static endpoint network;
static struct {
    size_t registrations, registered_bytes;
} counts;

static int register_memory(void *base, size_t size, struct fid_mr **region) {
    const uint64_t access = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    // No key is used twice, so an old one cannot reach new memory.
    uint64_t key = counts.registrations + 1;
    int result = fi_mr_reg(network.domain, base, size, access, 0, key, 0, region, NULL);
    if (result == 0) counts.registrations++, counts.registered_bytes += size;
    return result;
}

static void deregister_memory(struct fid_mr *region, size_t size) {
    FI(fi_close(&region->fid));
    counts.registered_bytes -= size;
}

static usmpool_result added(void *unused, const usmpool_backing *range, void **value) {
    (void)unused;
    struct fid_mr *region = NULL;
    int result = register_memory(range->base, range->size, &region);
    *value = region;
    if (result == 0) return USMPOOL_SUCCESS;
    usmpool_set_last_error(result, fi_strerror(-result));
    return result == -FI_ENOMEM ? USMPOOL_ERROR_OUT_OF_MEMORY : USMPOOL_ERROR_DRIVER;
}

static void removing(void *unused, const usmpool_backing *range, void *region) {
    (void)unused;
    deregister_memory(region, range->size);
}

// The part of a block that lies in one region. It ends `end` bytes into the block.
typedef struct {
    size_t start, end;
    uint64_t address, key;
    // Means nothing to the peer.
    struct fid_mr *region;
} piece;

typedef struct {
    uint32_t *words;
    size_t size;
    piece pieces[MAX_PIECES];
} block;

// Null when each block is registered.
static usmpool_subscription *subscription;

static void find_pieces(block *it) {
    bool by_address = network.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    usmpool_registration found = {sizeof found, it->words, it->size, NULL};
    struct fid_mr *region;
    if (!subscription) FI(register_memory(it->words, it->size, &region));
    for (size_t start = 0, count = 0; start < it->size; start = it->pieces[count++].end) {
        char *first = (char *)it->words + start;
        if (subscription) {
            OK(usmpool_subscription_find(subscription, first, &found));
            region = found.value;
        }
        size_t offset = (size_t)(first - (char *)found.base), end = start + found.size - offset;
        uint64_t address = by_address ? (uintptr_t)first : offset;
        CHECK(count < MAX_PIECES);
        it->pieces[count] =
            (piece){start, end < it->size ? end : it->size, address, fi_mr_key(region), region};
    }
}

// One operation goes as far as both sides stay in one region.
static void transfer(const block *ours, const block *theirs, bool is_write) {
    const piece *local = ours->pieces, *remote = theirs->pieces;
    for (size_t at = 0, end; at < ours->size; at = end) {
        end = local->end < remote->end ? local->end : remote->end;
        post(&network, is_write, (char *)ours->words + at, end - at, fi_mr_desc(local->region),
             remote->address + (at - remote->start), remote->key);
        local += local->end == end;
        remote += remote->end == end;
    }
}

static uint32_t scramble(uint32_t number) {
    number = (number + 1) * 2654435761u;
    return (number ^ number >> 15) * 2654435761u;
}

// From 64 bytes to 256 KiB, with each power of two about as likely as any other.
static size_t size_for(uint32_t number) {
    uint32_t random = scramble(number) >> 8, words = 16u << random % 12;
    return number % LARGE_EVERY == 0 ? LARGE : sizeof(uint32_t) * (words + random / 12 % words);
}

static void run_batch(usmpool_pool *pool, uint32_t first, int rank) {
    static block ours[BATCH], theirs[BATCH];
    bool is_initiator = (int)(first / BATCH % 2) == rank;
    for (uint32_t step = 0; step < BATCH; step++) {
        // The two allocate in opposite orders, so their regions end at different places in a block.
        uint32_t index = rank ? BATCH - 1 - step : step, seed = scramble(first + index);
        block *it = &ours[index];
        void *memory;
        it->size = size_for(first + index);
        OK(usmpool_alloc_host(pool, it->size, 0, 0, &memory));
        it->words = memory;
        find_pieces(it);
        bool is_source = (index % 2 == 1) == is_initiator;
        for (uint32_t at = 0; at < it->size / 4; at++) it->words[at] = is_source ? seed + at : 0;
    }
    swap(&network, ours, theirs, sizeof ours);
    for (size_t index = 0; is_initiator && index < BATCH; index++) {
        transfer(&ours[index], &theirs[index], index % 2 == 1);
    }
    while (network.in_flight > 0) progress(&network);
    swap(&network, "", &(char){0}, 1);

    for (uint32_t index = 0; index < BATCH; index++) {
        block *it = &ours[index];
        uint32_t seed = scramble(first + index), differences = 0;
        for (uint32_t at = 0; at < it->size / 4; at++) differences |= it->words[at] ^ (seed + at);
        CHECK(differences == 0);
        if (!subscription) deregister_memory(it->pieces[0].region, it->size);
        OK(usmpool_free(pool, it->words));
    }
}

static void run(const char *config, int rank) {
    usmpool_context *context;
    usmpool_pool *pool;
    usmpool_pool_desc desc = {.struct_size = sizeof desc, .config = config};
    desc.subscription = subscription;
    OK(usmpool_context_create("system", NULL, &context));
    OK(usmpool_pool_create(context, &desc, &pool));
    for (uint32_t done = 0; done < TRANSFERS; done += BATCH) {
        if (done % TRIM_EVERY == 0) {
            OK(usmpool_pool_trim(pool, 0));
            CHECK(counts.registered_bytes == 0);
        }
        run_batch(pool, done, rank);
        usmpool_stats stats = {.struct_size = sizeof stats};
        OK(usmpool_pool_get_stats(pool, USMPOOL_ALL_KINDS, USMPOOL_ALL_DEVICES, &stats));
        CHECK(counts.registered_bytes == (subscription ? stats.reserved : 0));
    }
    OK(usmpool_pool_release(pool));
    OK(usmpool_context_release(context));
    CHECK(counts.registered_bytes == 0);
}

int main(int argc, char **argv) {
    CHECK(argc == 3 && (!strcmp(argv[1], "ranges") || !strcmp(argv[1], "blocks")));
    int sockets[2], status;
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    pid_t child = fork();
    CHECK(child >= 0);
    int rank = child == 0;
    close(sockets[!rank]);
    alarm(PATIENCE_SECONDS);

    network = open_endpoint(sockets[rank]);
    if (!strcmp(argv[1], "ranges")) {
        usmpool_subscription_desc hooks = {.struct_size = sizeof hooks};
        hooks.added = added, hooks.removing = removing;
        OK(usmpool_subscription_create(&hooks, &subscription));
    }
    run(argv[2], rank);
    if (subscription) OK(usmpool_subscription_release(subscription));

    size_t theirs;
    swap(&network, &counts.registrations, &theirs, sizeof theirs);
    if (rank == 0) {
        printf("provider=%s\ntransfers=%d\n", network.info->fabric_attr->prov_name, TRANSFERS);
        printf("registrations=%zu\n", counts.registrations + theirs);
    }
    close_endpoint(&network);
    CHECK(rank == 1 || (waitpid(child, &status, 0) == child && status == 0));
}
