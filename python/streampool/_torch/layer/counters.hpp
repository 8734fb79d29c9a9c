// PyTorch's statistics. Those of blocks are counted here, so that their peaks are exact.
#pragma once

#include "segments.hpp"

namespace streampool_torch {

class Counters {
    using Stat = c10::CachingAllocator::Stat;
    using StatArray = c10::CachingAllocator::StatArray;
    using Totals = std::array<int64_t, 3>;
    // The places in a `StatArray`.
    enum { all, small, large };

  public:
    int64_t allocated() const { return stats_.allocated_bytes[all].current; }
    void count_out_of_memory() { ++stats_.num_ooms; }

    void count_release(bool as_retry) {
        ++releases_;
        retries_ += as_retry;
    }

    template <void (Stat::*change)(size_t)>
    void count(size_t size, size_t requested) {
        for (const auto kind : {all, size <= small_size ? small : large}) {
            (stats_.allocation[kind].*change)(1);
            (stats_.allocated_bytes[kind].*change)(size);
            (stats_.requested_bytes[kind].*change)(requested);
        }
    }

    // Makes the next reading list the segments, though the pool itself may not have changed.
    void note_slabs_changed() { layout_.reset(); }

    DeviceStats read(const Source &source, const Segments &slabs) {
        const streampool_stats_t pool = source.stats();
        // Listing segments takes time for each block, and they change seldom.
        const std::array<uint64_t, 4> layout{pool.reserved, pool.page_calls, pool.moves,
                                             pool.growths};
        if (std::exchange(layout_, layout) != layout)
            measure(pool_segments(source, slabs), slabs);
        Stat &reserved = stats_.reserved_bytes[all];
        reserved.peak = std::max<int64_t>(reserved.peak, pool.peak_reserved + least_foreign_);
        stats_.num_device_alloc = pool.growths - before_.growths;
        const int64_t host_waits = pool.host_waits - before_.host_waits;
        stats_.num_alloc_retries = retries_ + host_waits;
        stats_.num_sync_all_streams = releases_ + host_waits;
        // The pool takes a block back at its free, even if another stream's work is yet to run.
        stats_.active = stats_.allocation;
        stats_.active_bytes = stats_.allocated_bytes;
        stats_.max_split_size = -1;
        return stats_;
    }

    void reset_peaks(const Source &source, const Segments &slabs) {
        check(streampool_pool_reset_peaks(source.pool));
        read(source, slabs);
        least_foreign_ = foreign_;
        for_each_stat([](Stat &stat) { stat.reset_peak(); });
    }

    void reset_totals(const Source &source, const Segments &slabs) {
        read(source, slabs);
        before_ = source.stats();
        stats_.num_ooms = stats_.num_device_free = releases_ = retries_ = 0;
        for_each_stat([](Stat &stat) { stat.reset_accumulated(); });
    }

  private:
    static void move_to(StatArray &stats, const Totals &totals) {
        for (const auto kind : {all, small, large}) {
            const int64_t change = totals[kind] - stats[kind].current;
            change > 0 ? stats[kind].increase(change) : stats[kind].decrease(-change);
        }
    }

    // Calls `visit` with the figures for each private pool, in the releases that have them.
    static void with_private_pools(auto &stats, auto visit) {
        if constexpr (requires { stats.reserved_bytes_by_private_pools; }) {
            visit(stats.reserved_bytes_by_private_pools);
        }
    }

    void measure(const Segments &shared, const Segments &slabs) {
        Totals count{}, bytes{};
        std::map<MempoolId_t, Totals> by_pool;
        foreign_ = 0;
        for (const Segments *segments : {&shared, &slabs}) {
            for (const auto &[_, segment] : *segments) {
                foreign_ += segment.foreign ? segment.size : 0;
                for (const auto kind : {all, segment.small ? small : large}) {
                    count[kind] += 1;
                    bytes[kind] += segment.size;
                    if (segment.pool != no_pool) by_pool[segment.pool][kind] += segment.size;
                }
            }
        }
        least_foreign_ = std::min(least_foreign_, foreign_);
        stats_.num_device_free += bytes[all] < stats_.reserved_bytes[all].current;
        move_to(stats_.segment, count);
        move_to(stats_.reserved_bytes, bytes);
        with_private_pools(stats_, [&](auto &pools) {
            for (const auto &[id, _] : by_pool) pools[id];
            for (auto &[id, stats] : pools) move_to(stats, by_pool[id]);
        });
    }

    void for_each_stat(auto visit) {
        for (StatArray *stats : {&stats_.allocation, &stats_.allocated_bytes, &stats_.segment,
                                 &stats_.requested_bytes, &stats_.reserved_bytes}) {
            std::ranges::for_each(*stats, visit);
        }
        with_private_pools(stats_, [&](auto &pools) {
            for (auto &[_, stats] : pools) std::ranges::for_each(stats, visit);
        });
    }

    DeviceStats stats_;
    int64_t releases_ = 0, retries_ = 0;
    std::optional<std::array<uint64_t, 4>> layout_;
    // The pool's figures when the totals were last reset.
    streampool_stats_t before_{};
    // Bytes in foreign slabs: now, and throughout the time that the pool's peak covers.
    int64_t foreign_ = 0, least_foreign_ = 0;
};

}  // namespace streampool_torch
