// The pool's memory and the slabs of `MemPool`s' own allocators, as segments for PyTorch's tools.
#pragma once

#include "source.hpp"

namespace streampool_torch {

struct Segment {
    size_t size = 0;
    bool small = false;
    MempoolId_t pool = no_pool;
    // The rest is for slabs. Any stream may have the other segments' memory.
    cudaStream_t stream = nullptr;
    // It came from a `MemPool`'s own allocator, and not from our pool.
    bool foreign = false;
    // NCCL registers slabs in this order, which must be the same on every rank.
    int32_t number = 0;
    Context context = nullptr;
};

// By address. None overlaps another.
using Segments = std::map<size_t, Segment>;

// The first segment that ends after `address`.
inline Segments::const_iterator first_past(const Segments &segments, size_t address) {
    auto found = segments.upper_bound(address);
    if (found == segments.begin()) return found;
    const auto before = std::prev(found);
    return before->first + before->second.size > address ? before : found;
}

inline bool covers(const Segments &segments, Span span) {
    const auto found = first_past(segments, span.base);
    return found != segments.end() && found->first <= span.base &&
           span.base + span.size <= found->first + found->second.size;
}

// The parts of `segments` that are outside `holes`.
inline Segments without(const Segments &segments, const Segments &holes) {
    Segments parts;
    for (const auto &[base, segment] : segments) {
        const size_t end = base + segment.size;
        size_t from = base;
        for (auto hole = first_past(holes, base); from < end; ++hole) {
            const bool inside = hole != holes.end() && hole->first < end;
            const size_t to = inside ? hole->first : end;
            if (from < to) (parts[from] = segment).size = to - from;
            if (!inside) break;
            from = hole->first + hole->second.size;
        }
    }
    return parts;
}

// The pool's memory, but for what `MemPool`s' own allocators took from it.
inline Segments pool_segments(const Source &source, const Segments &slabs) {
    Segments all;
    const auto add = [](void *all, Span span, bool small, streampool_private_id_t id) {
        static_cast<Segments *>(all)->emplace(span.base, Segment{span.size, small, from_c(id)});
    };
    check(streampool_private_segments(source.private_pools, add, &all));
    return without(all, slabs);
}

}  // namespace streampool_torch
