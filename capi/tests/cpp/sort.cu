// RMM's vectors and Thrust's sort on the resource. Needs an NVIDIA GPU.

#include "expect.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include <rmm/cuda_stream.hpp>
#include <rmm/device_uvector.hpp>
#include <rmm/exec_policy.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <thrust/sort.h>

#define CUDA(call) EXPECT((call) == cudaSuccess)

using Keys = std::vector<unsigned>;

static auto sum(const unsigned* keys, std::size_t count) {
    return std::accumulate(keys, keys + count, 0ull);
}

// Sorts on each stream in turn with nothing synchronised in between. The vectors and Thrust's
// scratch memory come from RMM's current resource.
static void sort_on(const std::vector<cuda::stream_ref>& streams, const Keys& keys) {
    constexpr std::size_t ROUNDS = 12;
    auto length = [&](std::size_t round) { return keys.size() / (1 + round % 5); };
    auto copy = [](void* to, const void* from, std::size_t count, cuda::stream_ref stream) {
        CUDA(cudaMemcpyAsync(to, from, count * sizeof(unsigned), cudaMemcpyDefault, stream.get()));
    };
    streampool::pinned_resource pinned;
    auto* input = static_cast<unsigned*>(pinned.allocate_sync((1 + ROUNDS) * keys.size() * 4));
    auto output = [&](std::size_t round) { return input + (1 + round) * keys.size(); };
    std::copy(keys.begin(), keys.end(), input);
    std::fill(output(0), output(ROUNDS), 0);

    for (std::size_t round = 0; round < ROUNDS; ++round) {
        auto stream = streams[round % streams.size()];
        rmm::device_uvector<unsigned> vector(length(round), stream);
        copy(vector.data(), input, vector.size(), stream);
        thrust::sort(rmm::exec_policy_nosync(stream), vector.begin(), vector.end());
        vector.resize(vector.size() + 1000, stream);
        copy(output(round), vector.data(), length(round), stream);
    }
    CUDA(cudaDeviceSynchronize());

    for (std::size_t round = 0; round < ROUNDS; ++round) {
        const unsigned *first = output(round), *last = first + length(round);
        EXPECT(std::is_sorted(first, last));
        EXPECT(sum(first, length(round)) == sum(input, length(round)));
    }
    pinned.deallocate_sync(input, 0);
}

int main() {
    Keys keys(1 << 21);
    std::generate(keys.begin(), keys.end(), std::mt19937());
    rmm::cuda_stream a, b;
    std::vector<cuda::stream_ref> streams{a, b, cudaStream_t{}, cudaStreamPerThread};

    // The limit leaves room for about one round, so streams must take each other's memory.
    for (const char* settings : {"", "limit=32MiB"}) {
        streampool::device_resource bare(settings);
        for (auto resource : {bare, bare.with_stream(a).with_stream(b)}) {
            auto before = stats(resource).allocs;
            rmm::mr::set_current_device_resource(resource);
            sort_on(streams, keys);
            rmm::mr::reset_current_device_resource();
            auto after = stats(resource);
            // A vector, its larger copy and Thrust's scratch memory in each round.
            EXPECT(after.used == 0 && after.allocs - before >= 3 * 12);
            std::printf("\"%s\": %zu bytes at most, %llu waits between streams\n", settings,
                        after.peak_reserved, static_cast<unsigned long long>(after.inserted_waits));
        }
    }

    streampool::device_resource small("limit=8MiB");
    auto too_large = [&] { rmm::device_uvector<int>(4 * MIB, a, small); };
    EXPECT(throws<rmm::out_of_memory>("limit", too_large));

    // RMM's own teardown then destroys the last copy of this one.
    rmm::mr::set_current_device_resource(small);
}
