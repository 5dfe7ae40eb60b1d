// Calls a UMF library and prints how it answers, so that two libraries can be compared.
//
//   umf edges|providers|pools|controls|memspaces|gpus|direct|proxy|slabs|chunks|filters SEED
//
// It writes to `file` in the current folder.
#include "common.h"

const char *subject = "";
static uint64_t seed;

size_t below(size_t bound) {
    seed ^= seed << 13, seed ^= seed >> 7, seed ^= seed << 17;
    return (seed >> 8) % bound;
}

int main(int argc, char **argv) {
    OK(argc != 3);
    const char *part = argv[1];
    seed = 0x9e3779b97f4a7c15 * (atoi(argv[2]) + 1);
    OK(umfInit());
    if (!strcmp(part, "edges")) edges("file");
    else if (!strcmp(part, "providers")) providers("file");
    else if (!strcmp(part, "pools")) pools();
    else if (!strcmp(part, "controls")) controls();
    else if (!strcmp(part, "memspaces")) memspaces();
    else if (!strcmp(part, "filters")) memspace_sequence();
    else if (!strcmp(part, "gpus")) gpus();
    else sequence(part);
    OK(umfTearDown());
}
