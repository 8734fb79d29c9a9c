// Graphs' pools and `MemPool`s: an arena each, on slabs of the device's pool or of the user's.
#pragma once

#include <c10/util/ScopeExit.h>

#include "captured_frees.hpp"
#include "captures.hpp"
#include "fraction.hpp"

namespace streampool_torch {

class PrivatePools {
  public:
    using Filter = std::function<bool(cudaStream_t)>;

    PrivatePools(Source &source, Ledger &ledger, Fraction &fraction)
        : source_(source), ledger_(ledger), fraction_(fraction), captures_(source) {}

    void retain(MempoolId_t id, std::shared_ptr<CUDAAllocator> supplier = nullptr) {
        std::lock_guard lock(mutex_);
        Pool &pool = pools_[id];
        if (pool.users++ == 0 && supplier) pool.supplier = std::move(supplier);
    }

    void release(MempoolId_t id) {
        std::lock_guard lock(mutex_);
        Pool &pool = find(id);
        TORCH_CHECK(pool.users > 0, "the pool has been released already");
        if (--pool.users == 0) captures_.release(id);
        if (!pool.supplier) shed(id);
    }

    int users(MempoolId_t id) {
        std::lock_guard lock(mutex_);
        return find(id).users;
    }

    void set_use_on_oom(MempoolId_t id, bool wanted) {
        std::lock_guard lock(mutex_);
        find(id).use_on_oom = wanted;
    }

    void set_no_split(MempoolId_t id) {
        std::lock_guard lock(mutex_);
        find(id).no_split = true;
    }

    void begin_route(MempoolId_t id, Filter filter) {
        std::lock_guard lock(mutex_);
        TORCH_CHECK(route_to(id) == routes_.end(), "already recording to this pool");
        sweep();
        const cudaStream_t current = c10::cuda::getCurrentCUDAStream(source_.index).stream();
        if (!filter(current)) captures_.expect(id, current);
        retain(id);
        routes_.emplace_back(id, std::move(filter));
        has_routes_ = true;
    }

    void end_route(MempoolId_t id) {
        std::lock_guard lock(mutex_);
        const auto route = route_to(id);
        TORCH_CHECK(route != routes_.end(), "not currently recording to this pool");
        routes_.erase(route);
        has_routes_ = !routes_.empty();
        captures_.note_begun(id);
        sweep();
    }

    // Serves `block` from the pool that its stream is routed to, or returns null if there is none.
    void *alloc_routed(Block &block) {
        if (C10_LIKELY(!has_routes_.load(std::memory_order_relaxed))) return nullptr;
        std::unique_lock lock(mutex_);
        const auto matches = [&](const Route &route) { return route.second(block.stream.handle); };
        const auto route = std::find_if(routes_.rbegin(), routes_.rend(), matches);
        if (route == routes_.rend()) return nullptr;
        const MempoolId_t id = block.pool = route->first;
        if (source_.is_capturing(block.stream.handle)) {
            captures_.note_begun(id);
            for (const auto &[pool, ptr] : put_off_.take_ordered(block.stream.handle)) {
                free(pool, ptr);
            }
        }
        Span found = take(id, block);
        if (!found.base) {
            const auto supplier = find(id).supplier;
            // Getting a slab may take Python's lock, whose holder may be about to free a block.
            lock.unlock();
            const Span slab{address(new_slab(supplier.get(), found.size)), found.size};
            lock.lock();
            add_slab(id, block, slab);
            found = take(id, block);
        }
        return pointer(found.base);
    }

    // Serves `block` from the idle memory of a pool that allows it, or returns null.
    void *alloc_spare(Block &block) {
        std::lock_guard lock(mutex_);
        for (const auto &[id, pool] : pools_) {
            if (const size_t base = pool.use_on_oom ? take(id, block).base : 0)
                return pointer(base);
        }
        return nullptr;
    }

    void alloc_at(void *ptr, const Block &block) {
        std::lock_guard lock(mutex_);
        const Span span{address(ptr), block.size};
        check(streampool_framework_arena_alloc_at(arena_of(block.pool), span));
    }

    streampool_status_t record_use(MempoolId_t id, const streampool_queue_t *queue, void *ptr) {
        std::lock_guard lock(mutex_);
        return streampool_framework_arena_record_use(arena_of(id), queue, ptr);
    }

    void free(MempoolId_t id, void *ptr) {
        std::lock_guard lock(mutex_);
        warn(streampool_framework_arena_free(arena_of(id), ptr));
        if (!find(id).supplier) shed(id);
    }

    bool is_captured(CUDAStream user) {
        std::lock_guard lock(mutex_);
        return user.device_index() == source_.index && captures_.any() &&
               source_.is_capturing(user.stream());
    }

    // For a block that these other streams of a capture used.
    void free_captured(void *ptr, const Block &block, const std::vector<CUDAStream> &users) {
        std::lock_guard lock(mutex_);
        put_off_.add(ptr, block, users);
    }

    // Gives back the empty slabs of released pools, and says whether there were any. A supplier's
    // wait until here, as natively, since freeing one may block or break a capture.
    bool shed_all(const Context &context) {
        std::lock_guard lock(mutex_);
        sweep();
        bool any = false;
        for (auto pool = pools_.begin(); pool != pools_.end();) {
            any |= shed((pool++)->first, context);
        }
        return any;
    }

  private:
    struct Pool {
        int users = 0;
        size_t slabs = 0;
        bool use_on_oom = false, no_split = false;
        std::shared_ptr<CUDAAllocator> supplier;
        Owned<streampool_arena_t, streampool_framework_arena_destroy> arena;
    };
    using Route = std::pair<MempoolId_t, Filter>;

    Pool &find(MempoolId_t id) {
        const auto found = pools_.find(id);
        TORCH_CHECK(found != pools_.end(), "there is no pool (", id.first, ", ", id.second, ")");
        return found->second;
    }

    std::vector<Route>::iterator route_to(MempoolId_t id) {
        return std::ranges::find(routes_, id, &Route::first);
    }

    void sweep() {
        captures_.sweep();
        if (captures_.any()) return;
        for (const auto &[id, ptr] : put_off_.take_all()) {
            // The stream may have work on the block from before the capture too.
            if (warn(record_use(id, source_.no_queue, ptr))) free(id, ptr);
        }
    }

    // Made on first use, since PyTorch gives a pool its options after making it.
    streampool_arena_t *arena_of(MempoolId_t id) {
        Pool &pool = find(id);
        if (!pool.arena) {
            streampool_arena_t *arena = nullptr;
            check(streampool_framework_arena_create(source_.pool, pool.supplier != nullptr,
                                                    pool.no_split, &arena));
            pool.arena.reset(arena);
        }
        return pool.arena.get();
    }

    Span take(MempoolId_t id, Block &block) {
        Span found{};
        check(streampool_framework_arena_alloc(arena_of(id), block.stream.handle, block.size,
                                               &found));
        if (found.base) std::tie(block.pool, block.size) = std::pair(id, found.size);
        return found;
    }

    void *new_slab(CUDAAllocator *supplier, size_t size) {
        void *base = nullptr;
        if (supplier) {
            c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
            fraction_.add_foreign(size);
            const auto refund = c10::make_scope_exit([&] {
                if (!base) fraction_.remove_foreign(size);
            });
            base = supplier->raw_alloc(size);
            if (!base) throw NoRoom{"out of memory: the MemPool's own allocator gave none"};
        } else {
            // A graph may be replayed on any stream, so no earlier work may be left on the slab.
            check_room(streampool_alloc(source_.pool, source_.no_queue, size, &base));
        }
        return base;
    }

    void add_slab(MempoolId_t id, const Block &block, Span slab) {
        Pool &pool = find(id);
        const cudaStream_t stream = block.stream.handle;
        check(streampool_framework_arena_add_slab(arena_of(id), stream, block.size, slab));
        ++pool.slabs;
        ledger_.enter_slab(slab.base, {.size = slab.size,
                                       .small = block.size <= small_size,
                                       .pool = id,
                                       .stream = stream,
                                       .foreign = pool.supplier != nullptr,
                                       .context = block.context});
    }

    bool shed(MempoolId_t id, const Context &context = nullptr) {
        Pool &pool = find(id);
        if (pool.users > 0 || (pool.supplier && captures_.any())) return false;
        const size_t before = pool.slabs;
        Span slab{};
        while (pool.slabs > 0 &&
               warn(streampool_framework_arena_take_empty_slab(pool.arena.get(), &slab)) &&
               slab.base) {
            ledger_.leave_slab(slab.base, context);
            --pool.slabs;
            if (!pool.supplier) {
                warn(streampool_framework_free_absent(source_.pool, 0, pointer(slab.base)));
            } else if (warn(streampool_device_synchronize(source_.device))) {
                pool.supplier->raw_delete(pointer(slab.base));
                fraction_.remove_foreign(slab.size);
            }
        }
        const bool any = pool.slabs < before;
        if (pool.slabs == 0) pools_.erase(id);
        return any;
    }

    Source &source_;
    Ledger &ledger_;
    Fraction &fraction_;
    std::atomic<bool> has_routes_{};

    // Taken before the ledger's. A supplier may call back into PyTorch.
    std::recursive_mutex mutex_;
    Captures captures_;
    std::map<MempoolId_t, Pool> pools_;
    CapturedFrees put_off_;
    // The newest that matches a stream wins.
    std::vector<Route> routes_;
};

}  // namespace streampool_torch
