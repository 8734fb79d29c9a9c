// Times a C++ allocator on the case that the benchmark sends on standard input.
//
// A peer is one file that calls `serve<Peer>()`. `Peer` is built once the device has a context,
// and has `void* alloc(size_t, cudaStream_t)`, `void free(void*, cudaStream_t)` and
// `size_t peak_reserved()`. The input is one of
//
//   pairs BYTES COUNT RUNS THREADS CPU...
//   script CPU STREAMS SLOTS PARTS, then for each part: COUNT, and COUNT times `a|f SLOT STREAM BYTES`
//
// and the output is the nanoseconds of each run or part, then the peak of reserved bytes.
#pragma once

#include <cuda_runtime_api.h>
#include <sched.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace harness {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
T next() {
  T value;
  if (!(std::cin >> value)) throw std::runtime_error("the case is cut short");
  return value;
}

inline int64_t now() {
  auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time).count();
}

// Pins this thread, and makes the device's context current on it.
inline void enter(int cpu) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0) throw std::runtime_error("cannot pin a thread");
  check(cudaSetDevice(0));
}

inline cudaStream_t create_stream() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

template <class Peer>
void pairs(Peer& peer) {
  const auto bytes = next<size_t>(), count = next<size_t>(), runs = next<size_t>();
  std::vector<int> cpus(next<size_t>());
  for (auto& cpu : cpus) cpu = next<int>();

  std::vector<std::vector<int64_t>> starts(runs, std::vector<int64_t>(cpus.size())), ends = starts;
  std::barrier together(cpus.size());
  std::vector<std::jthread> threads;
  for (size_t index = 0; index < cpus.size(); index++) {
    threads.emplace_back([&, index] {
      enter(cpus[index]);
      const auto stream = create_stream();
      for (size_t run = 0; run < runs; run++) {
        together.arrive_and_wait();
        starts[run][index] = now();
        for (size_t pair = 0; pair < count; pair++) peer.free(peer.alloc(bytes, stream), stream);
        ends[run][index] = now();
      }
    });
  }
  threads.clear();
  for (size_t run = 0; run < runs; run++) {
    std::cout << std::ranges::max(ends[run]) - std::ranges::min(starts[run]) << '\n';
  }
}

struct Operation {
  uint32_t slot;
  uint16_t stream;
  bool alloc;
  size_t bytes;
};

template <class Peer>
void script(Peer& peer) {
  enter(next<int>());
  std::vector<cudaStream_t> streams(next<size_t>());
  std::ranges::generate(streams, create_stream);
  std::vector<void*> blocks(next<size_t>());
  std::vector<std::vector<Operation>> parts(next<size_t>());
  for (auto& part : parts) {
    part.resize(next<size_t>());
    for (auto& operation : part) {
      operation.alloc = next<char>() == 'a';
      operation.slot = next<uint32_t>();
      operation.stream = next<uint16_t>();
      operation.bytes = next<size_t>();
    }
  }
  for (const auto& part : parts) {
    const auto start = now();
    for (const auto& operation : part) {
      if (operation.alloc) {
        blocks[operation.slot] = peer.alloc(operation.bytes, streams[operation.stream]);
      } else {
        peer.free(blocks[operation.slot], streams[operation.stream]);
      }
    }
    const auto elapsed = now() - start;
    check(cudaDeviceSynchronize());
    std::cout << elapsed << '\n';
  }
}

template <class Peer>
int serve() try {
  std::ios::sync_with_stdio(false);
  // The context, and the driver's first allocation, are no part of any first pass.
  void* first;
  check(cudaSetDevice(0));
  check(cudaMalloc(&first, 1));
  check(cudaFree(first));
  Peer peer;
  next<std::string>() == "pairs" ? pairs(peer) : script(peer);
  std::cout << peer.peak_reserved() << std::endl;
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << std::endl;
  return 1;
}

}  // namespace harness
