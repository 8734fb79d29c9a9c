// The clock, and threads that stay on one processor.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <future>
#include <stdexcept>
#include <thread>
#include <vector>

#include "device.hpp"

namespace harness {

// What a case measured. The command makes figures of them.
using Samples = std::vector<double>;

inline int64_t now() {
  const auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time).count();
}

// What timing a single call adds to it.
inline double timer_cost() {
  std::vector<int64_t> costs(10001);
  for (auto& cost : costs) {
    const auto start = now();
    cost = now() - start;
  }
  std::sort(costs.begin(), costs.end());
  return costs[costs.size() / 2];
}

// The processors to use, in order.
inline std::vector<int> cpus;

// Runs `work` on a new thread, on the processor of that index. The main thread is never pinned,
// because the driver's own threads would inherit that.
template <class Work>
auto pinned(size_t index, Work work) {
  return std::async(std::launch::async, [index, work] {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpus.at(index), &set);
    if (sched_setaffinity(0, sizeof set, &set)) throw std::runtime_error("cannot pin a thread");
    device::enter();
    return work();
  });
}

// A count that one thread writes, on cache lines of its own.
struct alignas(128) Count : std::atomic<uint64_t> {
  Count() : atomic(0) {}
  void add(uint64_t more) {
    store(load(std::memory_order_relaxed) + more, std::memory_order_release);
  }
};

// Repeats `step(thread)`, which says whether it found work, on that many threads. Samples are the
// nanoseconds for each unit of `done()`. No thread sleeps between samples, so one that the machine
// holds up spoils only a few.
template <class Step, class Done>
Samples sample_rate(size_t threads, Step step, Done done) {
  constexpr auto window = std::chrono::milliseconds(5);
  constexpr size_t windows = 11;
  // The first steps grow the allocator, and the last thread may start milliseconds late.
  constexpr size_t warm_up_steps = 100;

  struct alignas(128) {
    std::atomic<bool> stop = false;
    std::atomic<size_t> warm = 0;
  } shared;
  std::vector<std::future<void>> workers;
  for (size_t thread = 0; thread < threads; thread++) {
    workers.push_back(pinned(thread, [&, thread] {
      for (size_t steps = 1; !shared.stop.load(std::memory_order_relaxed); steps++) {
        if (!step(thread)) steps--;
        else if (steps == warm_up_steps) shared.warm++;
      }
    }));
  }
  const auto failed = [&] {
    return std::any_of(workers.begin(), workers.end(), [](auto& worker) {
      return worker.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
  };
  do std::this_thread::sleep_for(window);
  while (shared.warm < threads && !failed());

  Samples samples;
  for (int64_t start = now(), before = done(); samples.size() < windows && !failed();) {
    std::this_thread::sleep_for(window);
    const int64_t end = now(), after = done();
    if (after == before) continue;
    samples.push_back(double(end - start) / (after - before));
    start = end, before = after;
  }
  shared.stop = true;
  for (auto& worker : workers) worker.get();
  return samples;
}

}  // namespace harness
