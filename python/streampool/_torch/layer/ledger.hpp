// What PyTorch has on one device: its blocks and slabs, with their statistics and history.
//
// A block is entered after its allocation and leaves before its free, so the pool always has it.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "counters.hpp"
#include "trackers.hpp"

namespace streampool_torch {

struct Block {
    size_t size = 0, requested = 0;
    Stream stream;
    MempoolId_t pool = no_pool;
    Context context;
    // Other streams, whose work up to the free may touch it.
    std::vector<CUDAStream> users;
};

using Blocks = std::vector<std::pair<void *, Block>>;

class Ledger {
    using Stat = c10::CachingAllocator::Stat;

  public:
    Ledger(const Source &source, History &history) : source_(source), history_(history) {}

    void enter(void *ptr, Block &&block) {
        std::lock_guard lock(mutex_);
        counters_.count<&Stat::increase>(block.size, block.requested);
        if (C10_UNLIKELY(history_.is_heard())) {
            const Span span{address(ptr), block.size};
            if (!covers(drawn_, span) && !covers(slabs_, span)) redraw(block.context);
            if (block.pool != no_pool && !covers(slabs_, span)) trackers_.note(span, slabs_);
            note(TraceEntry::ALLOC, ptr, block, block.context);
        }
        tell_profiler(ptr, block.size);
        blocks_.emplace(ptr, std::move(block));
    }

    std::optional<Block> leave(void *ptr, const Context &context) {
        std::lock_guard lock(mutex_);
        const auto found = blocks_.find(ptr);
        if (found == blocks_.end()) return std::nullopt;
        std::optional<Block> block = std::move(found->second);
        blocks_.erase(found);
        counters_.count<&Stat::decrease>(block->size, block->requested);
        if (C10_UNLIKELY(history_.is_heard())) {
            for (const auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED}) {
                note(action, ptr, *block, context ? context : block->context);
            }
        }
        tell_profiler(ptr, -static_cast<int64_t>(block->size));
        return block;
    }

    // Calls `visit` on the block at `ptr`, and says whether there is one.
    bool with_block(const void *ptr, auto visit) {
        std::lock_guard lock(mutex_);
        const auto found = blocks_.find(const_cast<void *>(ptr));
        if (found != blocks_.end()) visit(found->second);
        return found != blocks_.end();
    }

    Blocks blocks_of(MempoolId_t pool) {
        std::lock_guard lock(mutex_);
        Blocks blocks;
        for (const auto &[ptr, block] : blocks_) {
            if (block.pool == pool) blocks.emplace_back(ptr, block);
        }
        return blocks;
    }

    // For the last release of a private pool.
    void untrack(MempoolId_t pool) {
        if (!history_.is_tracked()) return;
        std::lock_guard lock(mutex_);
        trackers_.release(pool, pool_segments(source_, slabs_), blocks_);
    }

    // The same for those of its segments whose blocks have gone since. Says if there were any.
    bool untrack_emptied() {
        std::lock_guard lock(mutex_);
        return trackers_.release_emptied(blocks_);
    }

    void note_pools_changed() {
        std::lock_guard lock(mutex_);
        counters_.note_slabs_changed();
    }

    // For the slabs of `MemPool`s' own allocators.
    void enter_slab(size_t base, Segment slab) {
        std::lock_guard lock(mutex_);
        slab.number = slabs_made_++;
        const Segment &entered = slabs_[base] = std::move(slab);
        counters_.note_slabs_changed();
        redraw(entered.context);
        note(TraceEntry::SEGMENT_ALLOC, base, entered, entered.context);
    }

    void leave_slab(size_t base, const Context &context) {
        std::lock_guard lock(mutex_);
        const Segment &slab = slabs_.at(base);
        note(TraceEntry::SEGMENT_FREE, base, slab, context ? context : slab.context);
        slabs_.erase(base);
        counters_.note_slabs_changed();
    }

    // The pool's block or the foreign slab that holds the block at `ptr`, and which of them it is.
    std::pair<Span, bool> home_of(const void *ptr) {
        std::lock_guard lock(mutex_);
        const Block &block = blocks_.at(const_cast<void *>(ptr));
        const Span span{address(ptr), block.size};
        if (!covers(slabs_, span)) return {span, false};
        const auto slab = first_past(slabs_, span.base);
        return {{slab->first, slab->second.size}, true};
    }

    DeviceStats stats() {
        std::lock_guard lock(mutex_);
        return counters_.read(source_, slabs_);
    }

    void reset_peaks() {
        std::lock_guard lock(mutex_);
        counters_.reset_peaks(source_, slabs_);
    }

    void reset_totals() {
        std::lock_guard lock(mutex_);
        counters_.reset_totals(source_, slabs_);
    }

    // Counts where PyTorch's own allocator would have waited for all streams, to give memory back.
    void note_release(bool as_retry) {
        std::lock_guard lock(mutex_);
        counters_.count_release(as_retry);
    }

    size_t in_private_pools() {
        std::lock_guard lock(mutex_);
        size_t bytes = source_.stats().graph_owned;
        for (const auto &[_, slab] : slabs_) bytes += slab.size;
        return bytes;
    }

    void note_out_of_memory(const Block &wanted, size_t device_free) {
        std::lock_guard lock(mutex_);
        counters_.count_out_of_memory();
        note(TraceEntry::OOM, pointer(device_free), wanted, wanted.context);
        c10::reportOutOfMemoryToProfiler(wanted.size, counters_.allocated(),
                                         source_.stats().reserved, {c10::kCUDA, source_.index});
    }

    // Brings the history's segments up to date, or takes them as its start if it is new.
    void note_segments(bool as_start, const Context &context = nullptr) {
        std::lock_guard lock(mutex_);
        if (as_start) drawn_ = pool_segments(source_, slabs_);
        redraw(context);
    }

    // Calls `visit` with all segments and all blocks, at one moment of the history.
    void inspect(auto visit) {
        std::lock_guard lock(mutex_);
        redraw(nullptr);
        Segments segments = history_.is_enabled() ? drawn_ : pool_segments(source_, slabs_);
        segments.insert(slabs_.begin(), slabs_.end());
        visit(segments, blocks_);
    }

    void note_snapshot(MempoolId_t pool) {
        std::lock_guard lock(mutex_);
        const Span active{0, static_cast<size_t>(counters_.allocated())};
        history_.note(TraceEntry::SNAPSHOT, source_.index, active, nullptr, pool, nullptr);
    }

  private:
    void note(History::Action action, void *ptr, const Block &block, const Context &context) {
        const Span span{address(ptr), block.requested};
        history_.note(action, source_.index, span, block.stream.handle, block.pool, context);
    }

    void note(History::Action action, size_t base, const Segment &segment, const Context &context) {
        const Span span{base, segment.size};
        history_.note(action, source_.index, span, segment.stream, segment.pool, context);
    }

    // PyTorch's viewer replays the history, and needs each block to lie in a segment all the while.
    void redraw(const Context &context) {
        if (!history_.is_enabled()) return;
        Segments now = pool_segments(source_, slabs_);
        for (const auto &[base, gone] : without(drawn_, now)) {
            note(TraceEntry::SEGMENT_UNMAP, base, gone, context);
        }
        for (const auto &[base, added] : without(now, drawn_)) {
            note(TraceEntry::SEGMENT_MAP, base, added, context);
        }
        drawn_ = std::move(now);
    }

    void tell_profiler(void *ptr, int64_t change) {
        if (C10_LIKELY(!c10::memoryProfilingEnabled())) return;
        c10::reportMemoryUsageToProfiler(ptr, change, counters_.allocated(),
                                         source_.stats().reserved, {c10::kCUDA, source_.index});
    }

    const Source &source_;
    History &history_;

    std::mutex mutex_;
    ska::flat_hash_map<void *, Block> blocks_;
    Counters counters_;
    Segments slabs_;
    int32_t slabs_made_ = 0;
    // The pool's segments as the history last told of them.
    Segments drawn_;
    Trackers trackers_{source_, history_};
};

}  // namespace streampool_torch
