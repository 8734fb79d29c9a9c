// Memory history, and those who listen to the same events.
#pragma once

#include <c10/util/ApproximateClock.h>

#include "support.hpp"

namespace streampool_torch {

class History {
  public:
    using Action = TraceEntry::Action;

    // What this thread's entries are labelled with.
    static inline thread_local std::vector<std::string> compile_contexts;
    static inline thread_local std::string user_metadata;

    bool is_enabled() const { return enabled_.load(std::memory_order_relaxed); }
    bool is_heard() const { return is_enabled() || is_tracked(); }
    bool is_tracked() const { return tracked_.load(std::memory_order_relaxed); }

    void configure(bool enabled, CreateContextFn recorder, size_t most, RecordContext when,
                   bool clear, [[maybe_unused]] const std::vector<std::string> &skipped) {
        TORCH_CHECK(when == RecordContext::NEVER || recorder, "stacks need a recorder");
        uint32_t skip = 0;
#if SINCE_TORCH(11)
        for (const auto &name : skipped) skip |= 1u << parseTraceEntryAction(name);
#endif
        std::lock_guard lock(mutex_);
        skipped_ = skip;
        most_ = std::max<size_t>(most, 1);
        when_ = enabled ? when : RecordContext::NEVER;
        if (enabled) recorder_ = recorder;
        enabled_ = enabled;
        if (!enabled || clear) {
            traces_.clear();
            annotations_.clear();
        }
    }

    void attach(AllocatorTraceTracker tracker) {
        std::lock_guard lock(mutex_);
        trackers_.push_back(std::move(tracker));
        tracked_ = true;
    }

    // The caller's stack, if it is wanted at `level`. It may take Python's lock, so hold no other.
    Context gather(RecordContext level) const {
        if (C10_LIKELY(when_.load(std::memory_order_relaxed) < level)) return nullptr;
        const CreateContextFn recorder = recorder_;
        return recorder ? recorder() : nullptr;
    }

    void note(Action action, DeviceIndex device, Span span, cudaStream_t stream, MempoolId_t pool,
              const Context &context,
              [[maybe_unused]] const std::string &metadata = user_metadata) {
        TraceEntry entry(action, device, span.base, span.size, stream, pool,
                         c10::getApproximateTime(),
                         when_ >= RecordContext::ALLOC ? context : nullptr,
                         compile_contexts.empty() ? "N/A" : compile_contexts.back());
#if SINCE_TORCH(10)
        entry.user_metadata_ = metadata;
#endif
        std::lock_guard lock(mutex_);
        for (const auto &tracker : trackers_) tracker(entry);
        if (enabled_ && !(skipped_ >> action & 1)) keep(traces_[device], std::move(entry));
    }

    // For an event that the history has in another form.
    void tell_trackers(Action action, DeviceIndex device, Span span, MempoolId_t pool) {
        const TraceEntry entry(action, device, span.base, span.size, nullptr, pool,
                               c10::getApproximateTime());
        std::lock_guard lock(mutex_);
        for (const auto &tracker : trackers_) tracker(entry);
    }

    void annotate(DeviceIndex device, const std::vector<std::pair<std::string, std::string>> &all) {
        AnnotationEntry entry(device, c10::getApproximateTime());
        for (const auto &[name, value] : all) entry.recordUserMetadata(name, value);
        std::lock_guard lock(mutex_);
        keep(annotations_, std::move(entry));
    }

    void copy_to(SnapshotInfo &snapshot) {
        const auto nanoseconds = clock_.makeConverter();
        const auto copy = [&](const auto &entries, auto &copies) {
            copies.assign(entries.begin(), entries.end());
            for (auto &copy : copies) copy.time_.t_ = nanoseconds(copy.time_.approx_t_) / 1000;
        };
        std::lock_guard lock(mutex_);
        for (const auto &[device, trace] : traces_) copy(trace, snapshot.device_traces.at(device));
        copy(annotations_, snapshot.external_annotations);
    }

  private:
    template <class Entry>
    void keep(std::deque<Entry> &entries, Entry entry) {
        entries.push_back(std::move(entry));
        while (entries.size() > most_) entries.pop_front();
    }

    std::atomic<bool> enabled_{}, tracked_{};
    std::atomic<RecordContext> when_{RecordContext::NEVER};
    std::atomic<CreateContextFn> recorder_{};
    c10::ApproximateClockToUnixTimeConverter clock_;

    std::mutex mutex_;
    size_t most_ = 1;
    uint32_t skipped_ = 0;
    std::vector<AllocatorTraceTracker> trackers_;
    std::map<DeviceIndex, std::deque<TraceEntry>> traces_;
    std::deque<AnnotationEntry> annotations_;
};

}  // namespace streampool_torch
