// PyTorch's caching allocator. PYTORCH_CUDA_ALLOC_CONF turns expandable segments on.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include "harness.hpp"

namespace caching = c10::cuda::CUDACachingAllocator;

struct PyTorch {
  PyTorch() { caching::init(c10::cuda::device_count()); }

  void* alloc(size_t bytes, cudaStream_t stream) {
    return caching::raw_alloc_with_stream(bytes, stream);
  }

  // A block always returns to the stream that allocated it.
  void free(void* ptr, cudaStream_t) { caching::raw_delete(ptr); }

  size_t peak_reserved() {
    // A row must not carry the name of a mode that did not run.
    const char* settings = std::getenv("PYTORCH_CUDA_ALLOC_CONF");
    const bool wanted = settings && std::string(settings) == "expandable_segments:True";
    for (const auto& segment : caching::snapshot().segments) {
      if (segment.is_expandable != wanted) throw std::runtime_error("PyTorch ignored its mode");
    }
    const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return caching::getDeviceStats(0).reserved_bytes[all].peak;
  }
};

int main() { return harness::serve<PyTorch>(); }
