// Allocates and frees through the C API on `sim`, for instructions.py to count.
//
//   c_pairs SIZE PAIRS
#include <stdio.h>
#include <stdlib.h>
#include <usmpool.h>

static void die(const char *why) {
    fprintf(stderr, "c_pairs: %s\n", why);
    exit(2);
}

__attribute__((noinline)) void counted_pairs(usmpool_pool *pool, size_t size, size_t pairs) {
    void *block;
    for (size_t i = 0; i < pairs; i++)
        if (usmpool_alloc_device(pool, 0, size, 0, 0, &block) || usmpool_free(pool, block))
            die(usmpool_last_error_message());
}

int main(int argc, char **argv) {
    if (argc != 3) die("usage: c_pairs SIZE PAIRS");
    usmpool_context *context;
    usmpool_pool *pool;
    usmpool_pool_desc desc = {.struct_size = sizeof desc, .config = "1"};
    if (usmpool_context_create("sim", 0, &context) || usmpool_pool_create(context, &desc, &pool))
        die(usmpool_last_error_message());
    // The first round warms the pool up.
    for (int round = 0; round < 2; round++) counted_pairs(pool, atol(argv[1]), atol(argv[2]));
    return 0;
}
