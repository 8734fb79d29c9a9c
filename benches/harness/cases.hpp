// The cases that run no kernels.
#pragma once

#include <array>
#include <filesystem>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "contender.hpp"
#include "timing.hpp"

namespace harness {

template <class C>
auto make_queues(C& contender, size_t count) {
  std::vector<typename C::Queue> queues;
  for (size_t at = 0; at < count; at++) queues.push_back(contender.queue(device::stream(at)));
  return queues;
}

// Each thread allocates and frees one block, on a queue of its own. Samples are the nanoseconds
// for a pair, over all threads' pairs.
template <class C>
Samples pairs(C& contender, size_t bytes, size_t threads) {
  constexpr int batch = 16;
  const auto queues = make_queues(contender, threads);
  std::vector<Count> counts(threads);
  const auto step = [&](size_t thread) {
    const auto queue = queues[thread];
    for (int pair = 0; pair < batch; pair++) {
      contender.free(queue, {contender.alloc(queue, bytes), bytes, queue});
    }
    counts[thread].add(batch);
    return true;
  };
  return sample_rate(threads, step, [&] {
    uint64_t sum = 0;
    for (const auto& count : counts) sum += count;
    return sum;
  });
}

// One thread allocates blocks and another frees them, on the first of one or two queues and on the
// last. Samples are the nanoseconds for a block.
template <class C>
Samples handover(C& contender, size_t bytes, size_t streams) {
  constexpr size_t batch = 64, batches = 16;
  const auto queues = make_queues(contender, streams);
  const auto home = queues.front(), away = queues.back();
  const auto home_stream = device::stream(0), away_stream = device::stream(streams - 1);
  device::Order order;
  std::vector<std::array<void*, batch>> ring(batches);
  Count made, freed;

  const auto make = [&] {
    if (made - freed == batches) return false;
    for (auto& ptr : ring[made % batches]) ptr = contender.alloc(home, bytes);
    made.add(1);
    return true;
  };
  const auto free = [&] {
    if (freed == made) return false;
    if (streams > 1) order(home_stream, away_stream);
    for (auto ptr : ring[freed % batches]) contender.free(away, {ptr, bytes, home});
    freed.add(1);
    return true;
  };
  const auto step = [&](size_t thread) { return thread == 0 ? make() : free(); };
  const auto samples = sample_rate(2, step, [&] { return freed * batch; });
  while (free()) continue;
  return samples;
}

// As `Step` in costs/src/lib.rs.
struct Step {
  // 0 for a free.
  uint64_t bytes;
  uint32_t slot;
  uint32_t stream;
};

inline std::vector<Step> read_steps(const std::string& file) {
  std::vector<Step> steps(std::filesystem::file_size(file) / sizeof(Step));
  std::ifstream stream(file, std::ios::binary);
  stream.exceptions(std::ios::failbit);
  stream.read(reinterpret_cast<char*>(steps.data()), steps.size() * sizeof(Step));
  return steps;
}

// Runs steps, and frees the blocks that are left when memory runs out.
template <class C>
class Player {
 public:
  Player(C& contender, size_t streams, size_t slots)
      : contender_(contender), queues_(make_queues(contender, streams)), blocks_(slots) {}

  ~Player() {
    for (const auto& block : blocks_) {
      if (block.ptr) contender_.free(block.home, block);
    }
  }

  void operator()(const Step& step) {
    const auto queue = queues_[step.stream];
    auto& block = blocks_[step.slot];
    if (step.bytes) {
      block = {contender_.alloc(queue, step.bytes), step.bytes, queue};
    } else {
      contender_.free(queue, block);
      block.ptr = nullptr;
    }
  }

 private:
  C& contender_;
  std::vector<typename C::Queue> queues_;
  std::vector<Block<typename C::Queue>> blocks_;
};

// Plays each file of steps, and waits for the device after it. Samples are the nanoseconds of each
// file; or with `singly`, of each allocation in the last one.
template <class C>
Samples play(C& contender, size_t streams, size_t slots, const std::vector<std::string>& files,
             bool singly) {
  Player<C> player(contender, streams, slots);
  const auto work = [&] {
    Samples samples;
    for (const auto& file : files) {
      const auto steps = read_steps(file);
      if (singly && &file == &files.back()) {
        samples.assign(steps.size(), 0);  // so that no page fault comes between the calls
        samples.clear();
        const auto cost = timer_cost();
        for (const auto step : steps) {
          const auto start = now();
          player(step);
          const auto end = now();
          if (step.bytes) samples.push_back(end - start - cost);
        }
      } else {
        const auto start = now();
        for (const auto& step : steps) player(step);
        samples.push_back(now() - start);
      }
      contender.synchronize();
    }
    return samples;
  };
  return pinned(0, work).get();
}

}  // namespace harness
