// A device's default pool, and PyTorch's streams as its queues.
#pragma once

#include "support.hpp"

// The tests run the layer on the simulator.
#ifndef STREAMPOOL_LAYER_BACKEND
#define STREAMPOOL_LAYER_BACKEND "cuda"
#endif

namespace streampool_torch {

// One of PyTorch's own streams. They are never destroyed, so they can be registered.
struct Registered {
    std::atomic<streampool_queue_t *> for_blocks{};
    // Fenced at each free. NCCL's streams are only ever seen as uses, and a late event there could
    // sit behind a collective that waits for whoever wants the memory.
    std::atomic<streampool_queue_t *> for_uses{};
};

// The stream that a block was allocated on.
struct Stream {
    cudaStream_t handle = nullptr;
    // Null for an external stream, which may be destroyed before its blocks are freed.
    Registered *registered = nullptr;
    // Tells an external stream from a later one with the same handle. It is 0 if unknown.
    uint64_t id = 0;
};

class Source {
  public:
    const DeviceIndex index;
    streampool_device_t *device = nullptr;
    streampool_pool_t *pool = nullptr;
    streampool_queue_t *no_queue = nullptr;
    // `Device` makes them.
    streampool_private_t *private_pools = nullptr;

    explicit Source(DeviceIndex index) : index(index) {
        check(streampool_device_get(STREAMPOOL_LAYER_BACKEND, index, &device));
        check(streampool_default_pool(device, STREAMPOOL_KIND_DEVICE, &pool));
        check(streampool_no_queue(device, &no_queue));
    }

    bool is_capturing(cudaStream_t handle) const {
        return streampool_framework_stream_state(device, handle).capturing;
    }

    Stream stream_of(CUDAStream stream) {
        // PyTorch numbers its default stream 0 and its others oddly. Even ids are handles.
        const cudaStream_t handle = stream.stream();
        if (stream.id() != 0 && stream.id() % 2 == 0) return {handle, nullptr, id_of(handle)};
        thread_local std::pair<const Source *, Stream> last;
        if (last.first != this || last.second.handle != handle) {
            std::lock_guard lock(mutex_);
            last = {this, {handle, &streams_[handle]}};
        }
        return last.second;
    }

    Stream stream_of(cudaStream_t handle) {
        const CUDAStream current = c10::cuda::getCurrentCUDAStream(index);
        if (current.stream() == handle) return stream_of(current);
        std::lock_guard lock(mutex_);
        const auto known = streams_.find(handle);
        if (known == streams_.end()) return {handle, nullptr, id_of(handle)};
        return {handle, &known->second};
    }

    void *alloc(const Stream &stream, size_t size) {
        void *ptr = nullptr;
        const auto *queue = queue_of(stream, &Registered::for_blocks);
        check_room(streampool_framework_alloc(pool, queue, stream.handle, size, &ptr));
        return ptr;
    }

    void free(const Stream &stream, void *ptr) {
        streampool_status_t status = STREAMPOOL_UNAVAILABLE;
        if (stream.registered || is_current(stream)) {
            const auto *queue = queue_of(stream, &Registered::for_blocks);
            status = streampool_framework_free(pool, queue, stream.handle, ptr);
        }
        // The stream may be gone, or in a capture that has failed.
        if (C10_UNLIKELY(status != STREAMPOOL_SUCCESS)) {
            warn(streampool_framework_free_absent(pool, stream.id, ptr));
        }
    }

    // Calls `declare` with a queue that stands for the work now on `user`. If the stream cannot be
    // named, all of its device's work stands for it. If that fails too, the block must not be reused.
    bool declare_use(CUDAStream user, auto declare) {
        return with_user(user, declare) == STREAMPOOL_SUCCESS || warn(declare(no_queue));
    }

    streampool_status_t wrap(cudaStream_t handle, streampool_queue_options_t options,
                             streampool_queue_t **queue) {
        options.struct_size = sizeof options;
        return streampool_queue_wrap(device, handle, STREAMPOOL_BORROWED, &options, queue);
    }

    size_t capacity() const {
        streampool_device_info_t info{};
        info.struct_size = sizeof info;
        check(streampool_device_info(device, &info));
        return info.total_memory;
    }

    streampool_stats_t stats() const { return stats_of(pool); }

    void trim() { warn(streampool_framework_empty_cache(pool)); }

  private:
    using Role = std::atomic<streampool_queue_t *> Registered::*;

    streampool_status_t with_user(CUDAStream user, auto declare) {
        const Stream stream = stream_of(user);
        if (const auto *queue = queue_of(stream, &Registered::for_uses)) return declare(queue);
        streampool_queue_t *bare = nullptr;
        const auto status = streampool_queue_bare(device, stream.handle, &bare);
        return status == STREAMPOOL_SUCCESS ? declare(OwnedQueue(bare).get()) : status;
    }

    // Null if the stream must be passed bare: it is external, or was first met in a capture.
    const streampool_queue_t *queue_of(const Stream &stream, Role role) {
        if (!stream.registered) return nullptr;
        const auto *queue = (stream.registered->*role).load(std::memory_order_acquire);
        return C10_LIKELY(queue) || is_capturing(stream.handle) ? queue : register_for(stream, role);
    }

    C10_NOINLINE const streampool_queue_t *register_for(const Stream &stream, Role role) {
        std::lock_guard lock(mutex_);
        auto &slot = stream.registered->*role;
        streampool_queue_t *queue = nullptr;
        streampool_queue_options_t options{};
        options.undeclared_uses = role == &Registered::for_blocks;
        options.no_late_fences = role == &Registered::for_uses;
        if (!slot && warn(wrap(stream.handle, options, &queue))) slot = queue;
        return slot;
    }

    uint64_t id_of(cudaStream_t handle) const {
        return streampool_framework_stream_state(device, handle).id;
    }

    // Being current is the only sign that an external stream is still alive.
    bool is_current(const Stream &stream) const {
        return stream.id != 0 && c10::cuda::getCurrentCUDAStream(index).stream() == stream.handle &&
               id_of(stream.handle) == stream.id;
    }

    std::mutex mutex_;
    std::map<cudaStream_t, Registered> streams_;
};

}  // namespace streampool_torch
