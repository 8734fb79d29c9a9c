// Snapshots, in the form that PyTorch's viewer reads.
#pragma once

#include "devices.hpp"

namespace streampool_torch {

using BlocksByAddress = std::map<size_t, const Block *>;

// A segment, tiled with its blocks and the gaps between them.
inline SegmentInfo describe(DeviceIndex device, size_t base, const Segment &segment,
                            const BlocksByAddress &blocks) {
    SegmentInfo info;
    info.device = device;
    info.address = base;
    info.total_size = segment.size;
    info.stream = segment.stream;
    info.is_large = !segment.small;
    info.is_expandable = !segment.foreign;
    info.owner_private_pool_id = segment.pool;
#if SINCE_TORCH(11)
    info.registration_counter = segment.number;
#endif
    info.context_when_allocated = segment.context;

    size_t at = base;
    const auto skip_to = [&](size_t address) {
        if (at < address) info.blocks.emplace_back().size = address - at;
    };
    const auto end = blocks.lower_bound(base + segment.size);
    for (const auto &[address, block] : std::ranges::subrange(blocks.lower_bound(base), end)) {
        skip_to(address);
        BlockInfo &tile = info.blocks.emplace_back();
        tile.size = block->size;
        tile.requested_size = block->requested;
        tile.allocated = tile.active = true;
        tile.context_when_allocated = block->context;
        info.active_size = info.allocated_size += block->size;
        info.requested_size += block->requested;
        at = address + block->size;
    }
    skip_to(base + segment.size);
    return info;
}

inline SnapshotInfo take_snapshot(Devices &devices, MempoolId_t pool, bool with_history) {
    SnapshotInfo snapshot{};
    devices.for_each([&](Device &device) {
        device.ledger.inspect([&](const Segments &segments, const auto &unordered) {
            BlocksByAddress blocks;
            for (const auto &[ptr, block] : unordered) blocks[address(ptr)] = &block;
            for (const auto &[base, segment] : segments) {
                if (pool != no_pool && pool != segment.pool) continue;
                snapshot.segments.push_back(describe(device.source.index, base, segment, blocks));
            }
        });
    });
    if (with_history) {
        snapshot.device_traces.resize(devices.count());
        devices.history.copy_to(snapshot);
    }
    // As natively, a snapshot shows only in the traces of later ones.
    devices.for_each([&](Device &device) { device.ledger.note_snapshot(pool); });
    AllocatorConfigInfo &config = snapshot.config_metadata;
    config.max_split_size = SIZE_MAX;
    config.expandable_segments = true;
    config.pinned_num_register_threads = CUDAAllocatorConfig::pinned_num_register_threads();
    config.pinned_use_host_register = CUDAAllocatorConfig::pinned_use_cuda_host_register();
    return snapshot;
}

}  // namespace streampool_torch
