// Announcing PyTorch's graph captures, so that the pool records no late event in one.
#pragma once

#include "source.hpp"

namespace streampool_torch {

// PyTorch names no capture to its allocator in time. What it does is to start a route to a private
// pool that the current stream does not match yet, and then to capture that stream.
class Captures {
  public:
    explicit Captures(Source &source) : source_(source) {}

    bool any() const { return !open_.empty(); }

    void expect(MempoolId_t pool, cudaStream_t origin) {
        // The body of a conditional node is captured inside its graph's capture.
        if (source_.is_capturing(origin)) return;
        streampool_queue_t *queue = nullptr;
        streampool_capture_t *announcement = nullptr;
        Capture capture{pool, origin};
        check(source_.wrap(origin, {}, &queue));
        capture.queue.reset(queue);
        check(streampool_capture_announce(memory_of(pool), queue, &announcement));
        capture.announcement.reset(announcement);
        open_.push_back(std::move(capture));
    }

    // Notes that the captures to `pool` have begun, so that they are over once they are not seen.
    void note_begun(MempoolId_t pool) {
        for (Capture &capture : open_) capture.begun |= capture.pool == pool;
    }

    // Ends the announcements of finished captures. PyTorch does not always tell of a failed one.
    void sweep() {
        open_.remove_if([&](Capture &it) { return it.begun && !source_.is_capturing(it.origin); });
    }

    // No graph of `pool` will be replayed again.
    void release(MempoolId_t pool) { memories_.erase(pool); }

  private:
    struct Capture {
        MempoolId_t pool;
        cudaStream_t origin;
        bool begun = false;
        OwnedQueue queue = nullptr;
        Owned<streampool_capture_t, streampool_capture_end> announcement = nullptr;
    };

    streampool_graph_memory_t *memory_of(MempoolId_t pool) {
        auto &slot = memories_[pool];
        if (!slot) {
            streampool_graph_memory_t *memory = nullptr;
            check(streampool_graph_memory_create(source_.device, &memory));
            slot.reset(memory);
        }
        return slot.get();
    }

    Source &source_;
    // What graphs touch outside their private pool, such as another library's temporaries.
    std::map<MempoolId_t, Owned<streampool_graph_memory_t, streampool_graph_memory_destroy>>
        memories_;
    std::list<Capture> open_;
};

}  // namespace streampool_torch
