// Frees of blocks that other streams of a capture have used. A captured event cannot be asked
// about, so each waits for the capture's end, or with PyTorch's
// `graph_capture_record_stream_reuse`, for the graph itself to order it.
#pragma once

#include <unordered_set>

#include "ledger.hpp"

namespace streampool_torch {

class CapturedFrees {
  public:
    using Freed = std::vector<std::pair<MempoolId_t, void *>>;

    void add(void *ptr, const Block &block, const std::vector<CUDAStream> &users) {
        const bool reuse = CUDAAllocatorConfig::graph_capture_record_stream_reuse();
        Ends uses = reuse ? ends_of(users) : Ends{};
        if (uses.capture == 0) return until_the_end_.push_back({block.pool, ptr});
        auto &frees = by_stream_[{uses.capture, block.stream.handle}].frees;
        frees.push_back({block.pool, ptr, std::move(uses.nodes)});
    }

    // Takes the frees of `stream`'s blocks whose uses come before all of its later work.
    Freed take_ordered(cudaStream_t stream) {
        if (by_stream_.empty()) return {};
        Ends ends = ends_of(stream);
        const auto found = by_stream_.find({ends.capture, stream});
        if (found == by_stream_.end() || found->second.frees.empty()) return {};
        auto &[frees, ancestors] = found->second;
        while (!ends.nodes.empty()) {
            const Node node = ends.nodes.back();
            ends.nodes.pop_back();
            if (ancestors.insert(node).second) add_parents(node, ends.nodes);
        }
        Freed ordered;
        const auto is_ancestor = [&seen = ancestors](Node node) { return seen.contains(node); };
        frees.remove_if([&](const Free &free) {
            if (!std::ranges::all_of(free.last_uses, is_ancestor)) return false;
            ordered.emplace_back(free.pool, free.ptr);
            return true;
        });
        return ordered;
    }

    // For when no capture is left.
    Freed take_all() {
        for (const auto &[_, stream] : std::exchange(by_stream_, {})) {
            for (const Free &free : stream.frees) until_the_end_.emplace_back(free.pool, free.ptr);
        }
        return std::exchange(until_the_end_, {});
    }

  private:
    using Node = cudaGraphNode_t;

    struct Free {
        MempoolId_t pool;
        void *ptr;
        std::vector<Node> last_uses;
    };

    struct OfStream {
        std::list<Free> frees;
        // The nodes that the stream's next work is known to come after.
        std::unordered_set<Node> ancestors;
    };

    // A stream's capture, or 0, and the nodes that its next work will depend on.
    struct Ends {
        uint64_t capture = 0;
        std::vector<Node> nodes;
    };

    static Ends ends_of(cudaStream_t stream) {
        auto status = cudaStreamCaptureStatusNone;
        unsigned long long id = 0;
        const Node *nodes = nullptr;
        size_t count = 0;
#if CUDART_VERSION >= 13000
        const cudaGraphEdgeData *edges = nullptr;
        const auto error =
            cudaStreamGetCaptureInfo(stream, &status, &id, nullptr, &nodes, &edges, &count);
#else
        const auto error = cudaStreamGetCaptureInfo(stream, &status, &id, nullptr, &nodes, &count);
#endif
        if (error != cudaSuccess) (void)cudaGetLastError();
        if (error != cudaSuccess || status != cudaStreamCaptureStatusActive) return {};
        return {id, {nodes, nodes + count}};
    }

    // The same for several streams of one device, if they are all in one capture.
    static Ends ends_of(const std::vector<CUDAStream> &streams) {
        // A free may be on a thread that has no context yet.
        c10::cuda::CUDAGuard guard(streams.front().device_index());
        Ends all{ends_of(streams.front().stream()).capture, {}};
        for (const CUDAStream stream : streams) {
            const Ends ends = ends_of(stream.stream());
            if (ends.capture != all.capture) return {};
            all.nodes.insert(all.nodes.end(), ends.nodes.begin(), ends.nodes.end());
        }
        return all;
    }

    // A node whose parents cannot be had only keeps blocks waiting.
    static void add_parents(Node node, std::vector<Node> &nodes) {
        const auto get = [&](Node *parents, size_t *count) {
#if CUDART_VERSION >= 13000
            std::vector<cudaGraphEdgeData> edges(*count);
            return cudaGraphNodeGetDependencies(node, parents, parents ? edges.data() : nullptr,
                                                count);
#else
            return cudaGraphNodeGetDependencies(node, parents, count);
#endif
        };
        size_t count = 0;
        cudaError_t error = get(nullptr, &count);
        std::vector<Node> parents(count);
        if (error == cudaSuccess && count > 0) error = get(parents.data(), &count);
        if (error != cudaSuccess) return (void)cudaGetLastError();
        nodes.insert(nodes.end(), parents.begin(), parents.end());
    }

    Freed until_the_end_;
    // By capture, and by the stream that allocated the blocks.
    std::map<std::pair<uint64_t, cudaStream_t>, OfStream> by_stream_;
};

}  // namespace streampool_torch
