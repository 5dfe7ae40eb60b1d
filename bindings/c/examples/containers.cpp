// Sends a std::pmr::vector in pinned memory through a device block. Usage: containers [BACKEND]

#include <iostream>
#include <numeric>
#include <usmpool.hpp>
#include <vector>

int main(int argc, char **argv) try {
    auto context = usmpool::make_context(argc > 1 ? argv[1] : "system");
    auto pool = usmpool::make_pool(context);
    usmpool::memory_resource pinned(pool, USMPOOL_KIND_HOST);

    std::pmr::vector<int> sent(100, &pinned), received(100, &pinned);
    std::iota(sent.begin(), sent.end(), 1);
    const auto bytes = sent.size() * sizeof(int);

    auto block = usmpool::make_block(pool, USMPOOL_KIND_DEVICE, 0, bytes);
    usmpool::check(usmpool_copy(context.get(), block.get(), sent.data(), bytes));
    usmpool::check(usmpool_copy(context.get(), received.data(), block.get(), bytes));
    std::cout << "the sum is " << std::accumulate(received.begin(), received.end(), 0) << '\n';
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
