// Knows nothing of streampool. Prints each case's microseconds, or with `answers`, what only the
// runtime can be asked.

#include <thrust/device_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

static void ok(cudaError_t status) {
    if (status == cudaSuccess) return;
    fprintf(stderr, "%s\n", cudaGetErrorName(status));
    exit(1);
}

// The median of five rounds, after one to warm up.
template <class Work> static void measure(const char *name, int count, Work work) {
    std::vector<double> rounds;
    for (int round = 0; round < 6; round++) {
        auto start = std::chrono::steady_clock::now();
        work(count);
        std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
        ok(cudaDeviceSynchronize());
        if (round) rounds.push_back(took.count() / count);
    }
    std::sort(rounds.begin(), rounds.end());
    printf("%s %f\n", name, rounds[2]);
}

static void pairs(int count, cudaStream_t stream) {
    for (void *ptr; count--;) {
        ok(cudaMallocAsync(&ptr, 4096, stream));
        ok(cudaFreeAsync(ptr, stream));
    }
}

static void answers() {
    void *ptr;
    cudaPointerAttributes attributes;
    for (int life = 0; life < 2; life++) {
        printf("too much: %d\n", cudaMalloc(&ptr, size_t(1) << 42));
        printf("the last error: %d\n", cudaGetLastError());
        printf("once it is read: %d\n", cudaGetLastError());
        ok(cudaMalloc(&ptr, 5 << 20));
        ok(cudaPointerGetAttributes(&attributes, (char *)ptr + (4 << 20)));
        printf("a block's type and device: %d %d\n", attributes.type, attributes.device);
        printf("a bad free: %d\n", cudaFree((char *)ptr + 512));
        printf("the last error: %d\n", cudaGetLastError());
        ok(cudaFree(ptr));
        ok(cudaPointerGetAttributes(&attributes, ptr));
        printf("a freed block's type: %d\n", attributes.type);
        pairs(10, cudaStreamPerThread);
        thrust::device_vector<int> keys(1 << 20);
        thrust::sequence(keys.rbegin(), keys.rend());
        thrust::sort(keys.begin(), keys.end());
        printf("the last key: %d\n", int(keys.back()));
        keys = thrust::device_vector<int>();
        printf("a reset: %d\n", cudaDeviceReset());
    }
}

int main(int count, char **) {
    if (count > 1) return answers(), 0;
    cudaStream_t streams[8];
    for (auto &stream : streams) ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

    measure("frame", 200, [&](int frames) {
        for (void *ptr; frames--;) {
            ok(cudaMallocAsync(&ptr, 24 << 20, streams[0]));
            ok(cudaMemsetAsync(ptr, 1, 24 << 20, streams[0]));
            ok(cudaFreeAsync(ptr, streams[0]));
            ok(cudaStreamSynchronize(streams[0]));
        }
    });
    measure("plain", 500, [](int left) {
        for (void *ptr; left--;) {
            ok(cudaMalloc(&ptr, 8 << 20));
            ok(cudaFree(ptr));
        }
    });
    measure("sort", 100, [](int sorts) {
        while (sorts--) {
            thrust::device_vector<int> keys(1000000);
            thrust::sequence(keys.rbegin(), keys.rend());
            thrust::sort(keys.begin(), keys.end());
        }
    });

    cudaMemPool_t pool;
    uint64_t keep_all = UINT64_MAX;
    ok(cudaDeviceGetDefaultMemPool(&pool, 0));
    ok(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_all));
    measure("async", 100000, [&](int total) { pairs(total, streams[0]); });
    measure("threads", 800000, [&](int total) {
        std::vector<std::thread> threads;
        for (auto stream : streams) threads.emplace_back(pairs, total / 8, stream);
        for (auto &thread : threads) thread.join();
    });
}
