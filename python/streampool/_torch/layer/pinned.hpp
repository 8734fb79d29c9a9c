// PyTorch's pinned tensors, on the default pools of host memory.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include "devices.hpp"

namespace streampool_torch {

// PyTorch's own allocator keeps what is pinned during a capture, since a graph may hold that for good.
class PinnedAllocator : public at::HostAllocator {
  public:
    // There is one, which is never destroyed.
    PinnedAllocator(Devices &devices, at::HostAllocator &native)
        : devices_(devices), native_(native) {
        instance = this;
    }

    c10::DataPtr allocate(size_t size) override {
        if (size == 0 || devices_.count() == 0 || Devices::forked) return native_.allocate(size);
        // Every device reaches pinned memory, so it should not give one more a context.
        const auto in_use = c10::cuda::getDeviceIndexWithPrimaryContext();
        Source &source = devices_[in_use.value_or(c10::cuda::current_device())].source;
        if (routes_ > 0) return native_.allocate(size);

        streampool_request_t request{};
        request.struct_size = sizeof request;
        request.size = size;
        // Direct reads from a disk count on this, as PyTorch's own blocks have it.
        request.alignment = size >= disk_alignment ? disk_alignment : 0;
        void *ptr = nullptr;
        const auto status = streampool_alloc_with(pool_of(source), source.no_queue, &request, &ptr);
        TORCH_CHECK_WITH(OutOfMemoryError, status != STREAMPOOL_OUT_OF_MEMORY,
                         "Pinned host memory: streampool is ", streampool_last_error());
        check(status);
        warn(streampool_framework_attribute(pool_of(source), ptr, size));
        std::lock_guard lock(mutex_);
        blocks_[address(ptr)] = {size, &source, {}};
        stats_.active_requests.increase(1);
        stats_.active_bytes.increase(size);
        return {ptr, ptr, [](void *block) { instance->free(block); }, c10::kCPU};
    }

    // The block is not reused before the work that this stream has at its free is done.
    bool record_event(void *ptr, void *context, c10::Stream stream) override {
        std::unique_lock lock(mutex_);
        const auto next = blocks_.upper_bound(address(ptr));
        Pinned *block = next == blocks_.begin() ? nullptr : &std::prev(next)->second;
        if (!block || address(ptr) - std::prev(next)->first >= block->size) {
            lock.unlock();
            return native_.record_event(ptr, context, stream);
        }
        const CUDAStream user(stream);
        if (!std::ranges::count(block->users, user)) block->users.push_back(user);
        return true;
    }

    void empty_cache() override {
        native_.empty_cache();
        for (streampool_pool_t *pool : pools()) warn(streampool_framework_empty_cache(pool));
    }

    at::HostStats get_stats() override {
        size_t reserved = 0;
        for (streampool_pool_t *pool : pools()) reserved += stats_of(pool).reserved;
        at::HostStats all = native_.get_stats();
        std::lock_guard lock(mutex_);
        const int64_t change = reserved - stats_.allocated_bytes.current;
        change > 0 ? stats_.allocated_bytes.increase(change)
                   : stats_.allocated_bytes.decrease(-change);
        stats_.num_host_alloc += change > 0;
        stats_.num_host_free += change < 0;
        stats_.allocations = stats_.active_requests;
        for (const auto figure : figures) {
            for (const auto part : {&Stat::current, &Stat::peak, &Stat::allocated, &Stat::freed}) {
                all.*figure.*part += stats_.*figure.*part;
            }
        }
        all.num_host_alloc += stats_.num_host_alloc;
        all.num_host_free += stats_.num_host_free;
        return all;
    }

    void reset_accumulated_stats() override {
        get_stats();
        native_.reset_accumulated_stats();
        std::lock_guard lock(mutex_);
        for (const auto figure : figures) (stats_.*figure).reset_accumulated();
        stats_.num_host_alloc = stats_.num_host_free = 0;
    }

    void reset_peak_stats() override {
        get_stats();
        native_.reset_peak_stats();
        std::lock_guard lock(mutex_);
        for (const auto figure : figures) (stats_.*figure).reset_peak();
    }

    void begin_allocate_to_pool(MempoolId_t id, std::function<bool(c10::Stream)> filter) override {
        native_.begin_allocate_to_pool(id, std::move(filter));
        ++routes_;
    }
    void end_allocate_to_pool(MempoolId_t id) override {
        native_.end_allocate_to_pool(id);
        --routes_;
    }
    void release_pool(MempoolId_t id) override { native_.release_pool(id); }

    void copy_data(void *dst, const void *src, size_t size) const override {
        default_copy_data(dst, src, size);
    }

  private:
    using Stat = c10::CachingAllocator::Stat;

    struct Pinned {
        size_t size;
        Source *source;
        std::vector<CUDAStream> users;
    };

    static constexpr size_t disk_alignment = 4096;
    static constexpr std::array figures{&at::HostStats::active_requests, &at::HostStats::active_bytes,
                                        &at::HostStats::allocations, &at::HostStats::allocated_bytes};
    static inline PinnedAllocator *instance = nullptr;

    static streampool_pool_t *pool_of(const Source &source) {
        streampool_pool_t *pool = nullptr;
        check(streampool_default_pool(source.device, STREAMPOOL_KIND_HOST, &pool));
        return pool;
    }

    std::vector<streampool_pool_t *> pools() {
        std::vector<streampool_pool_t *> all;
        devices_.for_each([&](Device &device) { all.push_back(pool_of(device.source)); });
        return all;
    }

    void free(void *ptr) {
        if (Devices::forked) return;
        std::unique_lock lock(mutex_);
        const Pinned block = std::move(blocks_.extract(address(ptr)).mapped());
        stats_.active_requests.decrease(1);
        stats_.active_bytes.decrease(block.size);
        lock.unlock();
        const auto declare = [&](const auto *queue) { return streampool_record_use(queue, ptr); };
        for (const CUDAStream user : block.users) {
            if (!devices_[user.device_index()].source.declare_use(user, declare)) return;
        }
        warn(streampool_free_idle(block.source->device, ptr));
    }

    Devices &devices_;
    at::HostAllocator &native_;
    // Captures in progress.
    std::atomic<int> routes_{};

    std::mutex mutex_;
    std::map<size_t, Pinned> blocks_;
    at::HostStats stats_;
};

}  // namespace streampool_torch
