// A program on Unified Runtime that knows nothing of usmpool.
//
//   ur work      allocates, copies, checks and frees all three kinds of memory
//   ur aligned   the same, with alignments up to 16 KiB and not only up to 64 B
//   ur exhaust   fills the device, which has to hold 64 MiB
//   ur speed N   prints the time of urUSMDeviceAlloc plus urUSMFree, over N pairs a round
#include <ur_api.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#define CHECK(condition)                                          \
    if (!(condition)) {                                           \
        std::fprintf(stderr, "%d: %s\n", __LINE__, #condition);   \
        std::exit(1);                                             \
    }
#define UR(call) CHECK((call) == UR_RESULT_SUCCESS)

static ur_device_handle_t device;
static ur_context_handle_t context;

static void *allocate(ur_usm_type_t kind, size_t size, uint32_t align, ur_usm_pool_handle_t pool) {
    ur_usm_desc_t desc{UR_STRUCTURE_TYPE_USM_DESC, nullptr, 0, align};
    void *block = nullptr;
    UR(kind == UR_USM_TYPE_HOST     ? urUSMHostAlloc(context, &desc, pool, size, &block)
       : kind == UR_USM_TYPE_DEVICE ? urUSMDeviceAlloc(context, device, &desc, pool, size, &block)
                                    : urUSMSharedAlloc(context, device, &desc, pool, size, &block));
    ur_usm_type_t found;
    UR(urUSMGetMemAllocInfo(context, block, UR_USM_ALLOC_INFO_TYPE, sizeof found, &found, nullptr));
    CHECK(found == kind && (align == 0 || reinterpret_cast<uintptr_t>(block) % align == 0));
    return block;
}

// Several blocks are live at once, each with bytes of its own, so that an overlap shows.
static void work(ur_queue_handle_t queue, ur_usm_pool_handle_t pool, int alignments) {
    std::mt19937 random(7);
    std::vector<std::pair<void *, std::vector<char>>> live;
    auto check_and_free = [&](size_t index) {
        auto [block, bytes] = std::move(live[index]);
        live.erase(live.begin() + index);
        std::vector<char> back(bytes.size());
        UR(urEnqueueUSMMemcpy(queue, true, back.data(), block, back.size(), 0, nullptr, nullptr));
        CHECK(back == bytes);
        UR(urUSMFree(context, block));
    };
    const ur_usm_type_t kinds[] = {UR_USM_TYPE_HOST, UR_USM_TYPE_DEVICE, UR_USM_TYPE_SHARED};
    for (int step = 0; step < 300; step++) {
        size_t size = step % 10 == 0 ? 5 << 20 : 1 + random() % (64 << random() % 12);
        uint32_t align = random() % 4 == 0 ? 8 << random() % alignments : 0;
        void *block = allocate(kinds[step % 3], size, align, pool);
        live.emplace_back(block, std::vector<char>(size, static_cast<char>(step)));
        UR(urEnqueueUSMMemcpy(queue, true, block, live.back().second.data(), size, 0, nullptr, nullptr));
        if (live.size() > 20) check_and_free(random() % live.size());
    }
    while (!live.empty()) check_and_free(0);
}

static void exhaust() {
    std::vector<void *> blocks;
    void *block;
    ur_result_t result;
    while (!(result = urUSMDeviceAlloc(context, device, nullptr, nullptr, 4 << 20, &block))) {
        blocks.push_back(block);
        CHECK(block && blocks.size() <= 16);
    }
    std::printf("blocks=%zu\nerror=%s\n", blocks.size(),
                result == UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY ? "device"
                : result == UR_RESULT_ERROR_OUT_OF_HOST_MEMORY ? "host" : "other");
    for (void *held : blocks) UR(urUSMFree(context, held));
    // This fits only if the pool gives up the slabs that it has kept.
    result = urUSMDeviceAlloc(context, device, nullptr, nullptr, 60 << 20, &block);
    std::printf("large=%s\n", result ? "refused" : "served");
    if (!result) UR(urUSMFree(context, block));
}

// Keeps `count` blocks of up to `most` bytes, and replaces a random one at each step.
static void speed(const char *name, size_t pairs, size_t count, size_t least, size_t most) {
    std::mt19937 random(7);
    std::vector<std::pair<uint32_t, uint32_t>> steps(pairs);
    for (auto &step : steps) step = {random() % count, least + random() % (most - least + 1)};
    std::vector<void *> blocks(count);
    for (void *&it : blocks) UR(urUSMDeviceAlloc(context, device, nullptr, nullptr, most, &it));
    double best = 1e30;
    for (int round = 0; round < 7; round++) {
        auto start = std::chrono::steady_clock::now();
        for (auto [index, size] : steps) {
            UR(urUSMFree(context, blocks[index]));
            UR(urUSMDeviceAlloc(context, device, nullptr, nullptr, size, &blocks[index]));
        }
        std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
        best = std::min(best, took.count() / pairs);
    }
    for (void *block : blocks) UR(urUSMFree(context, block));
    std::printf("%s=%.1f\n", name, best);
}

static ur_adapter_handle_t level_zero_adapter() {
    uint32_t count, version;
    UR(urAdapterGet(0, nullptr, &count));
    std::vector<ur_adapter_handle_t> adapters(count);
    UR(urAdapterGet(count, adapters.data(), nullptr));
    auto found = std::find_if(adapters.begin(), adapters.end(), [](ur_adapter_handle_t adapter) {
        ur_backend_t backend;
        UR(urAdapterGetInfo(adapter, UR_ADAPTER_INFO_BACKEND, sizeof backend, &backend, nullptr));
        return backend == UR_BACKEND_LEVEL_ZERO;
    });
    CHECK(found != adapters.end());
    UR(urAdapterGetInfo(*found, UR_ADAPTER_INFO_VERSION, sizeof version, &version, nullptr));
    std::printf("adapter=%u\n", version);
    return *found;
}

int main(int argc, char **argv) {
    CHECK(argc > 1);
    std::string mode = argv[1];
    ur_platform_handle_t platform;
    UR(urLoaderInit(0, nullptr));
    ur_adapter_handle_t adapter = level_zero_adapter();
    UR(urPlatformGet(adapter, 1, &platform, nullptr));
    UR(urDeviceGet(platform, UR_DEVICE_TYPE_GPU, 1, &device, nullptr));
    UR(urContextCreate(1, &device, nullptr, &context));
    if (mode == "work" || mode == "aligned") {
        int alignments = mode == "work" ? 4 : 12;
        ur_queue_handle_t queue;
        ur_usm_pool_handle_t pool;
        ur_usm_pool_desc_t desc{UR_STRUCTURE_TYPE_USM_POOL_DESC, nullptr, 0};
        UR(urQueueCreate(context, device, nullptr, &queue));
        UR(urUSMPoolCreate(context, &desc, &pool));
        work(queue, nullptr, alignments);
        work(queue, pool, alignments);
        size_t peak = 0;
        UR(urUSMPoolGetInfoExp(pool, UR_USM_POOL_INFO_RESERVED_HIGH_EXP, &peak, nullptr));
        CHECK(peak >= 5 << 20);
        UR(urUSMPoolRelease(pool));
        UR(urQueueRelease(queue));
    } else if (mode == "exhaust") {
        exhaust();
    } else {
        CHECK(mode == "speed" && argc == 3);
        speed("pair_512", std::stoul(argv[2]), 1, 512, 512);
        speed("mixed_4k", std::stoul(argv[2]), 10000, 8, 4096);
    }
    UR(urContextRelease(context));
    UR(urAdapterRelease(adapter));
    UR(urLoaderTearDown());
}
