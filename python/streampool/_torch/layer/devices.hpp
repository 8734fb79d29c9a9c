// Allocating and freeing, across the devices that PyTorch has used.
#pragma once

#include <pthread.h>

#include "routes.hpp"

namespace streampool_torch {

struct Device {
    Source source;
    Ledger ledger;
    Routes routes;
    // That of `set_per_process_memory_fraction`.
    std::atomic<double> fraction{1.0};

    Device(DeviceIndex index, History &history)
        : source(index), ledger(source, history), routes(source, ledger) {
        const auto relieve = [](void *self) { return static_cast<Device *>(self)->relieve(); };
        source.private_pools = streampool_private_create(source.pool, relieve, this);
    }

    // Frees what PyTorch can when the pool runs short, such as the tensors that other processes
    // have finished with. Says whether there was anything.
    bool relieve() {
        bool freed = false;
        without_exceptions([&] {
            routes.sweep();
            freed = ledger.untrack_emptied();
            for (const auto &name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
                freed |= c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
            }
        });
        return freed;
    }

    size_t allowed() const {
        return static_cast<size_t>(fraction * static_cast<double>(source.capacity()));
    }

    void set_fraction(double wanted) {
        TORCH_CHECK(0 <= wanted && wanted <= 1, "invalid fraction: ", wanted,
                    ". Set it in [0, 1].");
        fraction = wanted;
        check(streampool_private_set_allowed(source.private_pools,
                                             wanted < 1 ? allowed() : SIZE_MAX));
    }

    size_t free_on_device() const {
        c10::cuda::CUDAGuard guard(source.index);
        c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
        size_t free = 0, total = 0;
        C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
        return free;
    }

    // Tools parse PyTorch's sentences, so these keep their shape, and our explanation follows.
    std::string out_of_memory(size_t size, size_t free, const NoRoom &refusal) {
        using c10::CachingAllocator::format_size;
        const DeviceStats stats = ledger.stats();
        const size_t allocated = stats.allocated_bytes[0].current;
        const size_t reserved = std::max<size_t>(stats.reserved_bytes[0].current, allocated);
        const size_t in_private = ledger.in_private_pools();
        const auto clause = [](bool applies, const char *before, size_t bytes, const char *after) {
            return applies ? before + format_size(bytes) + after : "";
        };
        return c10::str(
            "CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ",
            int{source.index}, " has a total capacity of ", format_size(source.capacity()),
            " of which ", format_size(free), " is free. ",
            clause(fraction < 1, "", allowed(), " allowed; "),
            "Of the allocated memory ", format_size(allocated), " is allocated by PyTorch, ",
            clause(in_private > 0, "with ", in_private,
                   " allocated in private pools (e.g., CUDA Graphs), "),
            "and ", format_size(reserved - allocated),
            " is reserved by PyTorch but unallocated. streampool is ", refusal.explanation);
    }
};

class Devices {
  public:
    History history;
    // In a child of a process that had started CUDA. Its locks may be held for ever.
    static inline bool forked = false;

    int count() const { return count_; }

    void init(int count) {
        if (count_.exchange(count) == 0) pthread_atfork(nullptr, nullptr, [] { forked = true; });
    }

    // Null until the device is first used, so that asking about one gives it no context.
    Device *find(DeviceIndex index) const {
        TORCH_CHECK(0 <= index && index < count_, "Invalid device argument ", int{index},
                    ": did you call init?");
        TORCH_CHECK(!forked,
                    "Cannot use CUDA in a forked subprocess; use the 'spawn' start method");
        return devices_[index].load(std::memory_order_acquire);
    }

    Device &operator[](DeviceIndex index) {
        Device *device = find(index);
        return C10_LIKELY(device) ? *device : open(index);
    }

    void for_each(auto visit) {
        for (DeviceIndex index = 0; index < count_ && !forked; ++index) {
            if (Device *device = find(index)) visit(*device);
        }
    }

    // The device of the block at `ptr`, after calling `visit` on that block.
    Device &with_block(const void *ptr, auto visit) {
        Device *owner = nullptr;
        for_each([&](Device &device) {
            if (!owner && device.ledger.with_block(ptr, visit)) owner = &device;
        });
        TORCH_CHECK(owner, "invalid device pointer: ", ptr);
        return *owner;
    }

    void attach(OutOfMemoryObserver observer) {
        std::lock_guard lock(mutex_);
        observers_.push_back(std::move(observer));
    }

    void *alloc(Device &device, Stream stream, size_t requested) {
        TORCH_CHECK_WITH(OutOfMemoryError, requested < size_t{1} << 60,
                         "CUDA out of memory. Tried to allocate more than 1EB memory.");
        // PyTorch counts in these units, and its kernels may rely on them.
        const size_t size = (requested + 511) / 512 * 512;
        Block block{size, requested, stream, no_pool, history.gather(RecordContext::STATE), {}};
        void *ptr = nullptr;
        try {
            ptr = device.routes.alloc_routed(block);
            if (C10_LIKELY(!ptr)) ptr = device.source.alloc(block.stream, block.size);
        } catch (const NoRoom &refusal) {
            ptr = borrow_or_throw(device, block, refusal);
        }
        device.ledger.enter(ptr, std::move(block));
        return ptr;
    }

    // Says whether `ptr` was a block of ours.
    bool free(void *ptr) {
        if (!ptr || forked) return true;
        const Context context = history.gather(RecordContext::ALL);
        // A thread mostly stays with one device, whose lock is then the only one taken.
        thread_local int likely = 0;
        for (int left = count_, index = likely; left > 0; --left, index = (index + 1) % count_) {
            Device *device = devices_[index].load(std::memory_order_acquire);
            if (auto block = device ? device->ledger.leave(ptr, context) : std::nullopt) {
                likely = index;
                give_back(*device, ptr, *block);
                return true;
            }
        }
        return false;
    }

  private:
    Device &open(DeviceIndex index) {
        std::lock_guard lock(mutex_);
        if (Device *device = devices_[index]) return *device;
        // Natively the first tensor makes the context current, and other libraries count on that.
        if (index == c10::cuda::current_device()) C10_CUDA_CHECK(cudaSetDevice(index));
        // Never destroyed, since the pool may call it back.
        Device *device = new Device(index, history);
#if SINCE_TORCH(10)
        const double fraction = CUDAAllocatorConfig::per_process_memory_fraction();
        if (fraction < 1) device->set_fraction(fraction);
#endif
        device->ledger.note_segments(true);
        devices_[index] = device;
        return *device;
    }

    // The pool has tried all that it can. What is left is another pool's idle memory, or the error.
    C10_NOINLINE void *borrow_or_throw(Device &device, Block &block, const NoRoom &refusal) {
        void *spare = block.pool == no_pool ? device.routes.borrow(block) : nullptr;
        if (spare) return spare;

        device.ledger.note_release(true);
        const size_t free = device.free_on_device();
        device.ledger.note_out_of_memory(block, free);
        std::unique_lock lock(mutex_);
        const auto observers = observers_;
        lock.unlock();
        for (const auto &observe : observers) {
            observe(device.source.index, block.size, device.allowed(), free);
        }
        TORCH_CHECK_WITH(OutOfMemoryError, false, device.out_of_memory(block.size, free, refusal));
    }

    void give_back(Device &device, void *ptr, const Block &block) {
        const auto declare = [&](const streampool_queue_t *queue) {
            if (block.pool == no_pool) return streampool_record_use(queue, ptr);
            return streampool_private_record_use(device.source.private_pools, queue, ptr);
        };
        std::vector<CUDAStream> captured;
        for (const CUDAStream user : block.users) {
            if (block.pool != no_pool && device.routes.is_captured(user)) {
                captured.push_back(user);
                continue;
            }
            if (!(*this)[user.device_index()].source.declare_use(user, declare)) return;
        }
        if (C10_LIKELY(block.pool == no_pool)) return device.source.free(block.stream, ptr);
        if (!captured.empty()) return device.routes.free_captured(ptr, block, captured);
        device.routes.free(block.pool, ptr);
    }

    std::atomic<int> count_{};
    std::array<std::atomic<Device *>, C10_COMPILE_TIME_MAX_GPUS> devices_{};
    std::mutex mutex_;
    std::vector<OutOfMemoryObserver> observers_;
};

}  // namespace streampool_torch
