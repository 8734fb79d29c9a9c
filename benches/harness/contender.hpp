// What a contender is: one file with a class of this shape, whose `main` calls `serve<Class>`.
//
//   Class(const Setup&)              a fresh, empty allocator; its destructor gives all memory back
//   Queue queue(Stream)              what its calls are ordered on
//   void* alloc(Queue, size_t)
//   void free(Queue on, const Block<Queue>&)   `on` need not be the queue that allocated it
//   size_t peak_reserved()           0 if it took its memory up front
//   void synchronize()
//
// `Defaults` has those that most contenders share.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

#include "device.hpp"

namespace harness {

struct Setup {
  // The program's argument, which picks a mode or settings.
  std::string mode;
  // Bytes for an allocator that takes its memory up front. With 0 it should grow, if it can.
  size_t room = 0;
  // The most that it may hold, or 0.
  size_t limit = 0;
  // Whether the case asks for `peak_reserved`.
  bool measures_memory = false;
};

template <class Queue>
struct Block {
  void* ptr = nullptr;
  size_t bytes = 0;
  // The queue that allocated it.
  Queue home{};
};

// The contender has no way to run this case. `std::bad_alloc` means that memory ran out, and any
// other exception is a failure.
struct Cannot : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Defaults {
  using Queue = Stream;
  static constexpr bool stream_ordered = true;

  Queue queue(Stream stream) { return stream; }
  void synchronize() { device::synchronize(); }
};

}  // namespace harness
