// Tells the allocator's trackers of private pools' segments. NCCL registers those of a `MemPool`.
#pragma once

#include "history.hpp"
#include "segments.hpp"

namespace streampool_torch {

// The ledger's lock guards it. A `blocks` argument is that ledger's map, by address.
class Trackers {
  public:
    Trackers(const Source &source, History &history) : source_(source), history_(history) {}

    // For a new block of a private pool, which may be the first of its segment.
    void note(Span block, const Segments &foreign) {
        if (!history_.is_tracked() || covers(told_, block)) return;
        const Segments all = pool_segments(source_, foreign);
        const auto &[base, segment] = *first_past(all, block.base);
        const bool is_new = told_.insert_or_assign(base, segment).second;
        if (is_new) tell(TraceEntry::SEGMENT_ALLOC, base, segment);
    }

    // A segment with live blocks stays registered, so its memory must stay in place.
    void release(MempoolId_t pool, const Segments &all, const auto &blocks) {
        std::erase_if(told_, [&](const auto &it) { return it.second.pool == pool; });
        for (const auto &[base, segment] : all) {
            if (segment.pool == pool) released_[base] = segment;
        }
        for (const auto &[ptr, block] : blocks) {
            streampool_pin_t *pin = nullptr;
            if (block.pool != pool || !covers(released_, {address(ptr), 1})) continue;
            // A block that is asleep has no memory to keep.
            if (streampool_pin_create(source_.device, ptr, &pin) != STREAMPOOL_SUCCESS) continue;
            pins_.emplace(segment_of(ptr), OwnedPin(pin));
        }
        release_emptied(blocks);
    }

    bool release_emptied(const auto &blocks) {
        if (released_.empty()) return false;
        Segments empty = released_;
        for (const auto &[ptr, block] : blocks) {
            const bool is_inside = block.pool != no_pool && covers(released_, {address(ptr), 1});
            if (is_inside) empty.erase(segment_of(ptr));
        }
        for (const auto &[base, segment] : empty) {
            tell(TraceEntry::SEGMENT_FREE, base, segment);
            released_.erase(base);
            pins_.erase(base);
        }
        return !empty.empty();
    }

  private:
    using OwnedPin = Owned<streampool_pin_t, streampool_pin_destroy>;

    size_t segment_of(void *ptr) const { return first_past(released_, address(ptr))->first; }

    void tell(History::Action action, size_t base, const Segment &segment) {
        history_.tell_trackers(action, source_.index, {base, segment.size}, segment.pool);
    }

    const Source &source_;
    History &history_;
    // The segments of pools that have users, and of those that have been released.
    Segments told_, released_;
    // By the base of a released segment.
    std::multimap<size_t, OwnedPin> pins_;
};

}  // namespace streampool_torch
