// IPC with a second process, and dma-bufs. Usage: sharing BACKEND. It prints what the back end has.

#define _DEFAULT_SOURCE
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

#define PATIENCE_MS 60000
#define BLOCKS 3
static const size_t sizes[BLOCKS] = {512, 300000, 5 * MIB};

static usmpool_pool *exportable_pool(usmpool_context *context) {
    usmpool_pool *pool;
    usmpool_pool_desc desc = {.struct_size = sizeof desc, .config = "", .exportable = 1};
    OK(usmpool_pool_create(context, &desc, &pool));
    return pool;
}

static void meet(int socket) {
    char byte = 0;
    CHECK(write(socket, &byte, 1) == 1 && recv(socket, &byte, 1, 0) == 1);
}

static void answer(usmpool_import *imported, size_t size) {
    char found[4];
    usmpool_import_info info = {.struct_size = sizeof info};
    OK(usmpool_import_get_info(imported, &info));
    CHECK(info.ptr != NULL && info.size >= size && info.kind == USMPOOL_KIND_DEVICE);
    OK(usmpool_import_read(imported, found, size - 4, 4));
    CHECK(memcmp(found, "ping", 4) == 0);
    OK(usmpool_import_write(imported, size - 4, "pong", 4));
    FAILS(INVALID_ARGUMENT, usmpool_import_write(imported, info.size - 3, "pong", 4));
    FAILS(INVALID_ARGUMENT, usmpool_import_read(imported, NULL, 0, 4));
}

// The second process. It gets each block over the socket, and then an isolated one as bytes.
static void import_all(usmpool_context *context, int socket) {
    usmpool_import *imports[BLOCKS], *isolated, *none;
    FAILS(INVALID_ARGUMENT, usmpool_import_receive(context, 99, socket, PATIENCE_MS, &none));
    for (int i = 0; i < BLOCKS; i++) {
        OK(usmpool_import_receive(context, 0, socket, PATIENCE_MS, &imports[i]));
        answer(imports[i], sizes[i]);
    }
    char bytes[1024];
    size_t size, open;
    CHECK(recv(socket, &size, sizeof size, MSG_WAITALL) == sizeof size && size <= sizeof bytes);
    CHECK(recv(socket, bytes, size, MSG_WAITALL) == (ssize_t)size);
    FAILS(INVALID_IPC_HANDLE, usmpool_import_open(context, 0, bytes, size - 1, &none));
    usmpool_context *other = open_context("sim");
    FAILS(INVALID_IPC_HANDLE, usmpool_import_open(other, 0, bytes, size, &none));
    OK(usmpool_context_release(other));
    OK(usmpool_import_open(context, 0, bytes, size, &isolated));
    answer(isolated, 1000);
    OK(usmpool_import_release(isolated));
    FAILS(TIMED_OUT, usmpool_import_receive(context, 0, socket, 1, &none));
    FAILS(INVALID_ARGUMENT, usmpool_import_receive(context, 0, -1, 1, &none));

    meet(socket);
    meet(socket);
    FAILS(STALE, usmpool_import_open(context, 0, bytes, size, &none));
    OK(usmpool_context_trim_imports(context, &open));
    CHECK(open > 0);
    for (int i = 0; i < BLOCKS; i++) {
        FAILS(STALE, usmpool_import_check(imports[i]));
        OK(usmpool_import_release(imports[i]));
    }
    FAILS(INVALID_HANDLE, usmpool_import_check(imports[0]));
    OK(usmpool_context_trim_imports(context, &open));
    CHECK(open == 0);
}

static int start_importer(char **argv) {
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    if (fork() == 0) {
        dup2(ends[1], STDIN_FILENO);
        execl(argv[0], argv[0], argv[1], "importer", (char *)NULL);
        _exit(127);
    }
    close(ends[1]);
    return ends[0];
}

static bool export_all(usmpool_context *context, char **argv) {
    usmpool_pool *pool = exportable_pool(context), *own_pool;
    usmpool_export *exports[BLOCKS], *isolated, *last;
    char *blocks[BLOCKS];
    usmpool_result result = usmpool_export_create(pool, device_block(pool, 512), &last);
    if (result == USMPOOL_ERROR_UNSUPPORTED) {
        OK(usmpool_pool_release(pool));
        return false;
    }
    OK(result);
    int socket = start_importer(argv), status;
    for (int i = 0; i < BLOCKS; i++) {
        blocks[i] = device_block(pool, sizes[i]);
        OK(usmpool_write(context, blocks[i] + sizes[i] - 4, "ping", 4));
        OK(usmpool_export_create(pool, blocks[i], &exports[i]));
        OK(usmpool_export_send(exports[i], socket, PATIENCE_MS));
    }
    void *own;
    const void *bytes;
    size_t size;
    OK(usmpool_alloc_isolated(context, USMPOOL_KIND_DEVICE, 0, 1000, &own_pool, &own));
    CHECK(info_of(context, own).pool == own_pool);
    OK(usmpool_write(context, (char *)own + 996, "ping", 4));
    OK(usmpool_export_create(own_pool, own, &isolated));
    OK(usmpool_pool_release(own_pool));
    FAILS(INVALID_ARGUMENT, usmpool_export_get_bytes(isolated, NULL, &bytes));
    OK(usmpool_export_get_bytes(isolated, &size, &bytes));
    CHECK(write(socket, &size, sizeof size) > 0 && write(socket, bytes, size) == (ssize_t)size);

    // Nothing is sent until the importer has waited in vain.
    CHECK(recv(socket, &status, 1, MSG_PEEK) == 1);
    meet(socket);
    CHECK(holds(context, (char *)own + 996, "pong", 4));
    OK(usmpool_export_release(isolated));
    for (int i = 0; i < BLOCKS; i++) {
        CHECK(holds(context, blocks[i] + sizes[i] - 4, "pong", 4));
        OK(usmpool_export_release(exports[i]));
    }
    meet(socket);
    CHECK(wait(&status) > 0 && status == 0);
    FAILS(PEER_GONE, usmpool_export_send(last, socket, PATIENCE_MS));
    OK(usmpool_export_release(last));
    FAILS(INVALID_HANDLE, usmpool_export_send(last, socket, PATIENCE_MS));
    FAILS(INVALID_POINTER, usmpool_export_create(pool, NULL, &last));
    FAILS(INVALID_ARGUMENT, usmpool_alloc_isolated(context, USMPOOL_KIND_DEVICE, 0, 1, NULL, &own));
    OK(usmpool_pool_release(pool));
    return true;
}

// A simulated driver's dma-buf is a file, so its offset can be checked by content.
static bool in_file(int descriptor, uint64_t offset, const char *text) {
    char found[4];
    return pread(descriptor, found, 4, (off_t)offset) == 4 && memcmp(found, text, 4) == 0;
}

static usmpool_result keep(void *kept, const usmpool_backing *range, void **value) {
    *(usmpool_backing *)kept = *range;
    *value = NULL;
    return USMPOOL_SUCCESS;
}

static bool dma_bufs(usmpool_context *context) {
    usmpool_backing range;
    usmpool_subscription_desc hooks = {sizeof hooks, &range, keep, NULL, .wants_dma_bufs = 1};
    usmpool_pool_desc desc = {.struct_size = sizeof desc, .config = "", .exportable = 1};
    usmpool_pool *pool;
    usmpool_dma_buf *dma_buf;
    OK(usmpool_subscription_create(&hooks, &desc.subscription));
    OK(usmpool_pool_create(context, &desc, &pool));
    OK(usmpool_subscription_release(desc.subscription));
    char *ptr = (char *)device_block(pool, 512) + 100;
    OK(usmpool_write(context, ptr, "mark", 4));
    usmpool_result result = usmpool_dma_buf_create(pool, ptr, 4, &dma_buf);
    CHECK(result == (range.dma_buf < 0 ? USMPOOL_ERROR_UNSUPPORTED : USMPOOL_SUCCESS));
    OK(usmpool_pool_release(pool));
    if (result != USMPOOL_SUCCESS) return false;

    size_t count;
    usmpool_dma_buf_segment segment = {.struct_size = sizeof segment};
    OK(usmpool_dma_buf_get_segment_count(dma_buf, &count));
    OK(usmpool_dma_buf_get_segment(dma_buf, 0, &segment));
    CHECK(count == 1 && segment.ptr == ptr && segment.size == 4);
    CHECK(in_file(segment.descriptor, segment.offset, "mark"));
    CHECK(in_file(range.dma_buf, range.dma_buf_offset + (size_t)(ptr - (char *)range.base), "mark"));
    FAILS(INVALID_ARGUMENT, usmpool_dma_buf_get_segment(dma_buf, 1, &segment));
    OK(usmpool_dma_buf_release(dma_buf));
    FAILS(INVALID_HANDLE, usmpool_dma_buf_get_segment_count(dma_buf, &count));
    return true;
}

// Whether a block of an exportable pool comes back with `expected` where "mark" was written.
static bool reuse_gives(usmpool_context *context, bool keep, bool zero, const char *expected) {
    usmpool_pool *pool;
    usmpool_pool_desc desc = {.struct_size = sizeof desc, .config = "", .exportable = 1};
    desc.keep_contents = keep, desc.zero_blocks = zero;
    OK(usmpool_pool_create(context, &desc, &pool));
    void *block = device_block(pool, 512);
    OK(usmpool_write(context, block, "mark", 4));
    OK(usmpool_free(pool, block));
    CHECK(device_block(pool, 512) == block);
    bool is_expected = holds(context, block, expected, 4);
    OK(usmpool_pool_release(pool));
    return is_expected;
}

int main(int argc, char **argv) {
    usmpool_context *context = open_context(argv[1]);
    if (argc > 2) {
        import_all(context, STDIN_FILENO);
    } else {
        CHECK(reuse_gives(context, false, false, "\0\0\0"));
        CHECK(reuse_gives(context, true, false, "mark"));
        CHECK(reuse_gives(context, true, true, "\0\0\0"));
        if (export_all(context, argv)) puts("ipc");
        if (dma_bufs(context)) puts("dma-buf");
    }
    OK(usmpool_context_release(context));
}
