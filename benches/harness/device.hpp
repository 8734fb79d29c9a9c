// The first CUDA device if WITH_CUDA is defined, or else the host, where there is no work to order.
#pragma once

#include <cstddef>

#ifdef WITH_CUDA

#include <cuda.h>
#include <dlfcn.h>

#include <new>
#include <stdexcept>
#include <string>
#include <vector>

// Calls the driver, and throws on failure. It is opened at run time, so no program links to it.
#define CU(function, ...) CU_VERSIONED(function, __VA_ARGS__)
#define CU_VERSIONED(function, ...)                                                     \
  do {                                                                                  \
    static const auto call = (decltype(&function))harness::device::find(#function);     \
    if (const auto status = call(__VA_ARGS__)) harness::device::fail(#function, status); \
  } while (false)

namespace harness {

using Stream = CUstream;

namespace device {

inline void* find(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = driver ? dlsym(driver, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("found no CUDA driver with ") + name);
  return function;
}

[[noreturn]] inline void fail(const char* name, CUresult status) {
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw std::bad_alloc();
  throw std::runtime_error(std::string(name) + " gave CUDA error " + std::to_string(status));
}

inline constexpr const char* backend = "cuda";

// Makes the primary context current on this thread.
inline CUcontext enter() {
  static const CUcontext context = [] {
    CUcontext context;
    CU(cuInit, 0);
    CU(cuDevicePrimaryCtxRetain, &context, 0);
    return context;
  }();
  CU(cuCtxSetCurrent, context);
  return context;
}

// Streams last as long as the process, since allocators remember them.
inline Stream stream(size_t index) {
  static std::vector<Stream> streams;
  while (streams.size() <= index) {
    CU(cuStreamCreate, &streams.emplace_back(), CU_STREAM_NON_BLOCKING);
  }
  return streams[index];
}

inline void synchronize() { CU(cuCtxSynchronize); }

// Puts one stream's next work after another's work so far.
class Order {
 public:
  Order() { CU(cuEventCreate, &event_, CU_EVENT_DISABLE_TIMING); }
  Order(const Order&) = delete;
  ~Order() { CU(cuEventDestroy, event_); }

  void operator()(Stream first, Stream then) {
    CU(cuEventRecord, event_, first);
    CU(cuStreamWaitEvent, then, event_, 0);
  }

 private:
  CUevent event_;
};

}  // namespace device
}  // namespace harness

#else

namespace harness {

using Stream = void*;

namespace device {

inline constexpr const char* backend = "host";

inline void enter() {}
inline Stream stream(size_t) { return nullptr; }
inline void synchronize() {}

struct Order {
  void operator()(Stream, Stream) {}
};

}  // namespace device
}  // namespace harness

#endif
