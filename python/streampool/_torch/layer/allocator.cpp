// PyTorch's `CUDAAllocator`, on streampool. This is the layer's one translation unit.

#include <c10/core/impl/GPUTrace.h>

#include "older.hpp"
#include "sharing.hpp"
#include "snapshot.hpp"

// Earlier releases do not say when a capture pins memory, so they keep their own allocator for it.
#if SINCE_TORCH(11)
#include "pinned.hpp"
#endif

// A method that newer releases declare overrides theirs without saying so. Where it is known to be
// there, saying so catches a change of signature.
#if SINCE_TORCH(16)
#define NEWER override
#else
#define NEWER
#endif

namespace streampool_torch {
namespace {

// Never destroyed, since tensors are freed until the process ends.
Devices &devices = *new Devices;

// With caching off, PyTorch's memory comes straight from the runtime, as it does natively.
std::atomic<bool> caching = [] {
    const char *off = std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING");
    return !off || std::strcmp(off, "1") != 0;
}();
std::atomic<bool> was_uncached = false;

void delete_block(void *ptr) {
    // PyTorch's race detector forgets a block's uses here. It must do so before the next owner's.
    const auto *tracer = c10::impl::GPUTrace::get_trace();
    if (C10_UNLIKELY(tracer) && ptr) {
        (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, address(ptr));
    }
    if (C10_LIKELY(devices.free(ptr))) return;
    TORCH_CHECK(was_uncached, "invalid device pointer: ", ptr);
    C10_CUDA_CHECK_WARN(cudaFree(ptr));
}

// `stream` is a `CUDAStream` or a handle.
void *new_block(DeviceIndex index, auto stream, size_t size) {
    if (size == 0) return nullptr;
    void *ptr = nullptr;
    if (C10_LIKELY(caching.load(std::memory_order_relaxed))) {
        Device &device = devices[index];
        ptr = devices.alloc(device, device.source.stream_of(stream), size);
    } else {
        was_uncached = true;
        C10_CUDA_CHECK(cudaMalloc(&ptr, size));
    }
    const auto *tracer = c10::impl::GPUTrace::get_trace();
    if (C10_UNLIKELY(tracer)) (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, address(ptr));
    return ptr;
}

streampool_private_t *private_pools(DeviceIndex index) {
    return devices[index].source.private_pools;
}

c10::DataPtr owning(void *ptr, DeviceIndex index) {
    return {ptr, ptr, delete_block, {c10::kCUDA, index}};
}

// The blocks that a private pool had when a graph of a tree had just been captured.
struct Checkpoint : AllocatorState {
    MempoolId_t pool;
    Blocks blocks;
};

struct Allocator : AllocatorBase {
    std::string name() override { return "streampool"; }
    void init(int count) override { devices.init(count); }
    bool initialized() override { return devices.count() > 0; }
    void enable(bool value) override { caching = value; }
    bool isEnabled() const override { return caching; }

    // Blocks

    c10::DataPtr allocate(size_t size) override {
        const DeviceIndex index = c10::cuda::current_device();
        return owning(new_block(index, c10::cuda::getCurrentCUDAStream(index), size), index);
    }
    void *raw_alloc(size_t size) override { return allocate(size).release_context(); }
    void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        return new_block(c10::cuda::current_device(), stream, size);
    }
    void raw_delete(void *ptr) override { delete_block(ptr); }
    c10::DeleterFnPtr raw_deleter() const override { return delete_block; }

    using CUDAAllocator::recordStream;
    void recordStream(const c10::DataPtr &data, CUDAStream user) override {
        // We never see the free of memory that a tensor only views.
        if (data.get_deleter() != delete_block || !data.get()) return;
        Device *device = devices.find(data.device().index());
        if (!device) return;
        device->ledger.with_block(data.get(), [&](Block &block) {
            const bool own = user.device() == data.device() && user.stream() == block.stream.handle;
            if (!own && !std::ranges::count(block.users, user)) block.users.push_back(user);
        });
    }
    void *getBaseAllocation(void *ptr, size_t *size) override {
        const Span home = devices.with_block(ptr, [](Block &) {}).ledger.home_of(ptr).first;
        if (size) *size = home.size;
        return pointer(home.base);
    }

    // Limits and statistics

    void emptyCache(MempoolId_t pool) override {
        const Context context = devices.history.gather(RecordContext::ALL);
        devices.for_each([&](Device &device) {
            device.routes.shed(context);
            // A released pool's pages have gone to the device's pool, which any library can draw on.
            if (pool != no_pool) return;
            device.source.trim();
            device.ledger.note_release(false);
            device.ledger.note_segments(false, context);
        });
    }
    double getMemoryFraction(DeviceIndex index) override { return devices[index].fraction; }
    void setMemoryFraction(double fraction, DeviceIndex index) override {
        devices[index].set_fraction(fraction);
    }
    // The largest workspace that cuDNN should try.
    void cacheInfo(DeviceIndex index, size_t *largest) override {
        Device &device = devices[index];
        const streampool_stats_t pool = device.source.stats();
        if (*largest == 0) *largest = device.free_on_device();
        *largest = std::max(*largest, pool.cached + pool.pending);
    }
    DeviceStats getDeviceStats(DeviceIndex index) override {
        Device *device = devices.find(index);
        if (!device) return {};
        warn(streampool_framework_release_excess(device->source.pool));
        return device->ledger.stats();
    }
    void resetAccumulatedStats(DeviceIndex index) override {
        if (Device *device = devices.find(index)) device->ledger.reset_totals();
    }
    void resetPeakStats(DeviceIndex index) override {
        if (Device *device = devices.find(index)) device->ledger.reset_peaks();
    }
    // No segment belongs to one stream.
    std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override { return {}; }

    // Private pools

    void createOrIncrefPool(DeviceIndex index, MempoolId_t pool,
                            std::shared_ptr<CUDAAllocator> supplier) override {
        devices[index].routes.retain(pool, std::move(supplier));
    }
    void releasePool(DeviceIndex index, MempoolId_t pool) override {
        if (!Devices::forked) devices[index].routes.release(pool);
    }
    int getPoolUseCount(DeviceIndex index, MempoolId_t pool) override {
        return static_cast<int>(streampool_private_users(private_pools(index), to_c(pool)));
    }
    void setUseOnOOM(DeviceIndex index, MempoolId_t pool, bool wanted) override {
        if (Devices::forked) return;
        check(streampool_private_set_lends(private_pools(index), to_c(pool), wanted));
    }
    void setNoSplit(DeviceIndex index, MempoolId_t pool) override {
        check(streampool_private_set_undivided(private_pools(index), to_c(pool)));
    }
    void beginAllocateToPool(DeviceIndex index, MempoolId_t pool, Routes::Filter filter) override {
        devices[index].routes.begin(pool, std::move(filter));
    }
    void endAllocateToPool(DeviceIndex index, MempoolId_t pool) override {
        devices[index].routes.end(pool);
    }

    // Graph trees

    bool checkPoolLiveAllocations(DeviceIndex index, MempoolId_t pool,
                                  const std::unordered_set<void *> &expected) override {
        const Blocks blocks = devices[index].ledger.blocks_of(pool);
        const auto is_expected = [&](const auto &block) { return expected.contains(block.first); };
        return blocks.size() == expected.size() && std::ranges::all_of(blocks, is_expected);
    }
    std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex index,
                                                       MempoolId_t pool) override {
        TORCH_CHECK(getPoolUseCount(index, pool) > 0, "the pool has been released");
        auto checkpoint = std::make_shared<Checkpoint>();
        checkpoint->pool = pool;
        checkpoint->blocks = devices[index].ledger.blocks_of(pool);
        for (auto &[_, block] : checkpoint->blocks) block.users.clear();
        return checkpoint;
    }
    CheckpointDelta setCheckpointPoolState(DeviceIndex index,
                                           std::shared_ptr<AllocatorState> state) override {
        const auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
        TORCH_CHECK(checkpoint, "the checkpoint is another allocator's");
        TORCH_CHECK(getPoolUseCount(index, checkpoint->pool) > 0, "the pool has been released");
        Device &device = devices[index];
        CheckpointDelta delta;
        for (const auto &[ptr, _] : device.ledger.blocks_of(checkpoint->pool)) {
            devices.free(ptr);
            delta.ptrs_freed.push_back(ptr);
        }
        for (const auto &[ptr, block] : checkpoint->blocks) {
            check(streampool_private_alloc_at(private_pools(index), to_c(block.pool),
                                              block.stream.handle, {address(ptr), block.size}));
            device.ledger.enter(ptr, Block(block));
            delta.dataptrs_allocd.push_back(owning(ptr, index));
        }
        return delta;
    }

    // Other devices and processes

    void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
        c10::cuda::CUDAGuard guard(user);
        const cudaError_t error = cudaDeviceEnablePeerAccess(owner, 0);
        if (error == cudaErrorPeerAccessAlreadyEnabled) {
            (void)cudaGetLastError();
        } else {
            C10_CUDA_CHECK(error);
        }
        check(streampool_pool_allow_peer(devices[owner].source.pool, devices[user].source.device));
    }
    cudaError_t memcpyAsync(void *dst, int dst_device, const void *src, int src_device, size_t size,
                            cudaStream_t stream, bool peers) override {
        // Without peer access, only the second call can copy mapped pages between devices.
        return peers || dst_device == src_device
                   ? cudaMemcpyAsync(dst, src, size, cudaMemcpyDeviceToDevice, stream)
                   : cudaMemcpyPeerAsync(dst, dst_device, src, src_device, size, stream);
    }
    void copy_data(void *dst, const void *src, size_t size) const override {
        C10_CUDA_CHECK(cudaMemcpy(dst, src, size, cudaMemcpyDeviceToDevice));
    }
    ShareableHandle shareIpcHandle(void *ptr) override { return export_block(devices, ptr); }
    std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
        return import_block(devices, handle);
    }

    // History

    SnapshotInfo snapshot(MempoolId_t pool, bool with_history) override {
        return take_snapshot(devices, pool, with_history);
    }
    bool isHistoryEnabled() override { return devices.history.is_enabled(); }
    void recordHistory(bool enabled, CreateContextFn recorder, size_t most, RecordContext when,
                       bool clear, const std::vector<std::string> &skipped) override {
        const bool starts = enabled && (clear || !isHistoryEnabled());
        devices.for_each([&](Device &device) { device.ledger.note_segments(starts); });
        devices.history.configure(enabled, recorder, most, when, clear, skipped);
    }
    void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &all) override {
        if (isHistoryEnabled()) devices.history.annotate(c10::cuda::current_device(), all);
    }
    void pushCompileContext(std::string &name) override {
        History::compile_contexts.push_back(name);
    }
    void popCompileContext() override {
        if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
    }
    bool supportsUserMetadata() NEWER { return true; }
    void setUserMetadata(const std::string &text) override { History::user_metadata = text; }
    std::string getUserMetadata() override { return History::user_metadata; }
    Context getContextForPointer(const void *ptr) NEWER {
        Context context;
        devices.for_each([&](Device &device) {
            device.ledger.with_block(ptr, [&](Block &block) { context = block.context; });
        });
        return context;
    }
    void annotateMemory(const void *ptr, const std::string &text) NEWER {
        annotate<TraceEntry>(ptr, text);
    }
    void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
        // NCCL's tracker registers each segment, which must then be one allocation of the driver's.
        streampool_framework_prefer_private_slabs();
        devices.history.attach(std::move(tracker));
    }
    void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
        devices.attach(std::move(observer));
    }
    // No request is refused ahead of time, so there is nothing to observe.
    void attachOomRejectionObserver(std::function<void(int64_t, size_t, size_t, size_t)>) NEWER {}

  private:
    template <class Entry>
    static void annotate(const void *ptr, const std::string &text) {
        if constexpr (requires { Entry::ANNOTATE; }) {
            const Context context = devices.history.gather(RecordContext::ALLOC);
            Block found;
            Device &device = devices.with_block(ptr, [&](Block &block) { found = block; });
            devices.history.note(Entry::ANNOTATE, device.source.index,
                                 {address(ptr), found.requested}, found.stream.handle, found.pool,
                                 context, text);
        }
    }
};

}  // namespace
}  // namespace streampool_torch

#if SINCE_TORCH(11)
// These are in a library that the layer's tests do without.
namespace at {
[[gnu::weak]] void setHostAllocator(DeviceType, HostAllocator *, uint8_t);
[[gnu::weak]] HostAllocator *getHostAllocator(DeviceType);
}  // namespace at
#endif

// Makes the layer PyTorch's allocator, unless the present one has started. Calls no driver.
extern "C" C10_EXPORT bool streampool_torch_layer_install() {
    using namespace streampool_torch;
    if (get()->initialized()) return false;
    static CUDAAllocator *ours = new Allocator;
    allocator.store(ours);
    // `torch.accelerator` and storages look here instead, where the highest priority wins.
    c10::SetAllocator(c10::kCUDA, ours, UINT8_MAX);
#if SINCE_TORCH(11)
    if (at::getHostAllocator) {
        static auto *pinned = new PinnedAllocator(devices, *at::getHostAllocator(c10::kCUDA));
        at::setHostAllocator(c10::kCUDA, pinned, UINT8_MAX);
    }
#endif
    return true;
}
