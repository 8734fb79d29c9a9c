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
        if (is_capturing(origin)) return;
        streampool_queue_t *queue = nullptr;
        streampool_graph_memory_t *memory = nullptr;
        streampool_capture_t *announcement = nullptr;
        Capture capture{pool, origin};
        check(source_.wrap(origin, true, &queue));
        capture.queue.reset(queue);
        check(streampool_graph_memory_create(source_.device, &memory));
        capture.memory.reset(memory);
        check(streampool_capture_announce(memory, queue, &announcement));
        capture.announcement.reset(announcement);
        open_.push_back(std::move(capture));
    }

    // Notes that the captures to `pool` have begun, so that they are over once they are not seen.
    void note_begun(MempoolId_t pool) {
        for (Capture &capture : open_) capture.begun |= capture.pool == pool;
    }

    // Ends the announcements of finished captures. PyTorch does not always tell of a failed one.
    void sweep() {
        open_.remove_if([](Capture &capture) {
            if (!capture.begun || is_capturing(capture.origin)) return false;
            capture.announcement.reset();
            // The graph's own memory is its private pool's, so this is only what the capture freed.
            warn(streampool_graph_memory_release(capture.memory.get(), capture.queue.get()));
            return true;
        });
    }

  private:
    struct Capture {
        MempoolId_t pool;
        cudaStream_t origin;
        bool begun = false;
        OwnedQueue queue = nullptr;
        Owned<streampool_graph_memory_t, streampool_graph_memory_destroy> memory = nullptr;
        Owned<streampool_capture_t, streampool_capture_end> announcement = nullptr;
    };

    Source &source_;
    std::list<Capture> open_;
};

}  // namespace streampool_torch
