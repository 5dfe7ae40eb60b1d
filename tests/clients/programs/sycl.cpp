// A SYCL program that knows nothing of usmpool. It has no kernel, so any C++ compiler builds it.
#include <sycl/usm.hpp>

#include <atomic>
#include <cstdio>
#include <thread>
#include <vector>

static std::atomic<int> round_trips;

// Sends bytes through host, device and shared memory. Another thread frees the device blocks.
static void work(sycl::queue queue, int seed, std::vector<void *> &left_over) {
    for (int step = 0; step < 100; step++) {
        size_t size = step % 25 == 0 ? 5 << 20 : 1 + (seed + step) * 7919 % (256 << step % 10);
        std::vector<char> bytes(size, static_cast<char>(seed * 100 + step)), back(size);
        void *host = sycl::malloc_host(size, queue);
        void *device = sycl::aligned_alloc_device(64, size, queue);
        void *shared = sycl::malloc_shared(size, queue);
        queue.memcpy(host, bytes.data(), size).wait();
        queue.memcpy(device, host, size).wait();
        queue.memcpy(shared, device, size).wait();
        queue.memcpy(back.data(), shared, size).wait();
        round_trips += back == bytes && reinterpret_cast<uintptr_t>(device) % 64 == 0 &&
                       sycl::get_pointer_type(device, queue.get_context()) == sycl::usm::alloc::device;
        sycl::free(host, queue);
        sycl::free(shared, queue);
        left_over.push_back(device);
    }
}

int main() {
    sycl::device device(sycl::gpu_selector_v);
    sycl::context context(device);
    std::vector<std::vector<void *>> left_over(4);
    std::vector<std::thread> threads;
    for (int seed = 0; seed < 4; seed++) {
        threads.emplace_back(work, sycl::queue(context, device), seed, std::ref(left_over[seed]));
    }
    for (std::thread &thread : threads) thread.join();
    for (auto &blocks : left_over) {
        for (void *block : blocks) sycl::free(block, context);
    }
    bool is_refused = !sycl::malloc_device(size_t(2) << 30, device, context);
    std::printf("round trips=%d\ntoo large=%s\n", round_trips.load(), is_refused ? "refused" : "served");
}
