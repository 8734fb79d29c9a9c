// Which requests go to graphs' pools and `MemPool`s. The library keeps those pools' memory.
#pragma once

#include "captured_frees.hpp"
#include "captures.hpp"
#include "supplier.hpp"

namespace streampool_torch {

class Routes {
  public:
    using Filter = std::function<bool(cudaStream_t)>;

    Routes(Source &source, Ledger &ledger) : source_(source), ledger_(ledger), captures_(source) {}

    void retain(MempoolId_t id, std::shared_ptr<CUDAAllocator> allocator = nullptr) {
        std::optional<streampool_supplier_t> supplier;
        if (allocator) supplier = Supplier::make(std::move(allocator), id, ledger_);
        check(streampool_private_retain(pools(), to_c(id), supplier ? &*supplier : nullptr));
    }

    void release(MempoolId_t id) {
        std::lock_guard lock(mutex_);
        size_t users = streampool_private_users(pools(), to_c(id));
        if (users == 1) ledger_.untrack(id);
        check(streampool_private_release(pools(), to_c(id), &users));
        if (users == 0) captures_.release(id);
        ledger_.note_pools_changed();
    }

    void begin(MempoolId_t id, Filter filter) {
        std::lock_guard lock(mutex_);
        TORCH_CHECK(route_to(id) == routes_.end(), "already recording to this pool");
        sweep();
        const cudaStream_t current = c10::cuda::getCurrentCUDAStream(source_.index).stream();
        if (!filter(current)) captures_.expect(id, current);
        retain(id);
        routes_.emplace_back(id, std::move(filter));
        has_routes_ = true;
    }

    void end(MempoolId_t id) {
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
        const cudaStream_t stream = block.stream.handle;
        std::unique_lock lock(mutex_);
        const auto matches = [&](const Route &route) { return route.second(stream); };
        const auto route = std::find_if(routes_.rbegin(), routes_.rend(), matches);
        if (route == routes_.rend()) return nullptr;
        block.pool = route->first;
        if (source_.is_capturing(stream)) {
            captures_.note_begun(block.pool);
            for (const auto &[pool, ptr] : put_off_.take_ordered(stream)) free(pool, ptr);
        }
        // Getting a slab may take Python's lock, whose holder may be about to free a block.
        lock.unlock();
        Supplier::Call call{block};
        Span found{};
        const auto status =
            streampool_private_alloc(pools(), to_c(block.pool), stream, block.size, &found);
        if (call.error && status != STREAMPOOL_SUCCESS) std::rethrow_exception(call.error);
        check_room(status);
        block.size = found.size;
        return pointer(found.base);
    }

    // Serves `block` from the idle memory of a pool that lends it, or returns null.
    void *borrow(Block &block) {
        streampool_private_id_t lender{};
        Span found{};
        check(streampool_private_borrow(pools(), block.stream.handle, block.size, &lender, &found));
        if (found.base) std::tie(block.pool, block.size) = std::pair(from_c(lender), found.size);
        return pointer(found.base);
    }

    void free(MempoolId_t id, void *ptr) { warn(streampool_private_free(pools(), to_c(id), ptr)); }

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

    // Notes which captures have ended, and makes the frees that waited for that.
    void sweep() {
        std::lock_guard lock(mutex_);
        captures_.sweep();
        if (captures_.any()) return;
        for (const auto &[id, ptr] : put_off_.take_all()) {
            // The stream may have work on the block from before the capture too.
            if (warn(streampool_private_record_use(pools(), source_.no_queue, ptr))) free(id, ptr);
        }
    }

    // Gives `MemPool`s' own allocators the empty slabs of their released pools.
    void shed(const Context &context) {
        sweep();
        ledger_.untrack_emptied();
        Block cause;
        cause.context = context;
        Supplier::Call call{cause};
        warn(streampool_private_shed(pools()));
    }

  private:
    using Route = std::pair<MempoolId_t, Filter>;

    streampool_private_t *pools() const { return source_.private_pools; }

    std::vector<Route>::iterator route_to(MempoolId_t id) {
        return std::ranges::find(routes_, id, &Route::first);
    }

    Source &source_;
    Ledger &ledger_;
    std::atomic<bool> has_routes_{};

    // Taken before the ledger's.
    std::recursive_mutex mutex_;
    Captures captures_;
    CapturedFrees put_off_;
    // The newest that matches a stream wins.
    std::vector<Route> routes_;
};

}  // namespace streampool_torch
