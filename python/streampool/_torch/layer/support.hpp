// Names and status checks that the whole layer uses.
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/api/include/torch/version.h>

#include <algorithm>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "framework.h"

// Whether PyTorch is release 2.`minor` or a later one.
#define SINCE_TORCH(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= minor)

namespace streampool_torch {

using namespace c10::cuda::CUDACachingAllocator;
using namespace c10::CachingDeviceAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;

using Context = std::shared_ptr<c10::GatheredContext>;
using Span = streampool_span_t;

// The id under which PyTorch knows memory that is in no private pool.
constexpr MempoolId_t no_pool{0, 0};

// PyTorch's statistics put blocks up to this size in their "small pool".
constexpr size_t small_size = 1 << 20;

// A request found no room. It becomes PyTorch's error once nothing else can be tried.
struct NoRoom {
    std::string explanation;
};

inline void check(streampool_status_t status) {
    TORCH_CHECK(status == STREAMPOOL_SUCCESS, "streampool: ", streampool_last_error());
}

inline void check_room(streampool_status_t status) {
    if (C10_UNLIKELY(status == STREAMPOOL_OUT_OF_MEMORY)) throw NoRoom{streampool_last_error()};
    check(status);
}

// For calls made in destructors, which may run after the driver has shut down.
inline bool warn(streampool_status_t status) {
    if (status != STREAMPOOL_SUCCESS && status != STREAMPOOL_SHUT_DOWN) {
        TORCH_WARN("streampool: ", streampool_last_error());
    }
    return status == STREAMPOOL_SUCCESS;
}

// For what the library calls, since an exception cannot pass through it.
inline void without_exceptions(auto work) {
    try {
        work();
    } catch (const std::exception &error) {
        TORCH_WARN("streampool: ", error.what());
    }
}

inline streampool_stats_t stats_of(const streampool_pool_t *pool) {
    streampool_stats_t stats{};
    stats.struct_size = sizeof stats;
    check(streampool_pool_stats(pool, &stats));
    return stats;
}

inline streampool_private_id_t to_c(MempoolId_t id) { return {id.first, id.second}; }
inline MempoolId_t from_c(streampool_private_id_t id) { return {id.first, id.second}; }

inline size_t address(const void *ptr) { return reinterpret_cast<size_t>(ptr); }
inline void *pointer(size_t address) { return reinterpret_cast<void *>(address); }

template <auto destroy>
struct Destroy {
    void operator()(auto *handle) const { warn(destroy(handle)); }
};

template <class T, auto destroy>
using Owned = std::unique_ptr<T, Destroy<destroy>>;
using OwnedQueue = Owned<streampool_queue_t, streampool_queue_destroy>;

}  // namespace streampool_torch
