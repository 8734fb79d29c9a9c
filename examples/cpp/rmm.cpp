// Makes streampool the source of all of RMM's device memory. Needs an NVIDIA GPU.
//
//     c++ -std=c++20 rmm.cpp $(pkg-config --cflags --libs streampool) -lrmm -lcudart

#include <iostream>

#include <rmm/cuda_stream.hpp>
#include <rmm/device_uvector.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <streampool.hpp>

int main() try {
    streampool::device_resource resource;
    rmm::mr::set_current_device_resource(resource);

    rmm::cuda_stream stream;
    for (int round = 0; round < 10; ++round) {
        rmm::device_uvector<int> values(1 << 20, stream);
        values.set_element(0, round, stream);
    }  // each is freed in stream order, and the next takes its place

    streampool_stats_t stats{};
    stats.struct_size = sizeof stats;
    if (streampool_pool_stats(resource.pool(), &stats) != STREAMPOOL_SUCCESS) return 1;
    std::cout << stats.allocs << " vectors in " << stats.peak_used << " bytes\n";
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
