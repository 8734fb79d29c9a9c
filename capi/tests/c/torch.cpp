// The callbacks have the types that PyTorch's header asks for, and a failure throws.

#define C10_CUDA_NO_CMAKE_CONFIGURE_FILE
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <stdexcept>
#include <string_view>

#include "streampool.h"

using Allocator = torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator;

// Unevaluated, since the class itself is in a library that needs a GPU's.
static_assert(std::is_constructible_v<Allocator, decltype(streampool_torch_alloc) *,
                                      decltype(streampool_torch_free) *>);
static_assert(std::is_invocable_v<decltype(&Allocator::set_record_stream_fn), Allocator &,
                                  decltype(streampool_torch_record_stream) *>);
static_assert(std::is_invocable_v<decltype(&Allocator::set_reset_fn), Allocator &,
                                  decltype(streampool_torch_empty_cache) *>);

int main() {
    try {
        streampool_torch_alloc(size_t{1} << 40, 0, nullptr);
    } catch (const std::runtime_error &error) {
        bool says_why = std::string_view(error.what()).find("out of memory.") != std::string::npos;
        return says_why && streampool_torch_alloc(1, 0, nullptr) ? 0 : 1;
    }
    return 2;
}
