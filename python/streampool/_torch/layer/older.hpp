// Gives the `CUDAAllocator` of PyTorch 2.9 and 2.10 the methods that 2.11 has.
#pragma once

#include "support.hpp"

namespace streampool_torch {

#if SINCE_TORCH(11)
using AllocatorBase = CUDAAllocator;
#else

#if !SINCE_TORCH(10)
struct StreamSegmentSize {};
#endif

struct AllocatorBase : CUDAAllocator {
    virtual SnapshotInfo snapshot(MempoolId_t, bool with_history) = 0;
    SnapshotInfo snapshot(MempoolId_t pool) final { return snapshot(pool, true); }

    virtual void createOrIncrefPool(DeviceIndex, MempoolId_t, std::shared_ptr<CUDAAllocator>) = 0;
    void createOrIncrefPool(DeviceIndex index, MempoolId_t pool, CUDAAllocator *supplier) final {
        // In these releases the user keeps it alive, so the pointer owns nothing.
        createOrIncrefPool(index, pool, {std::shared_ptr<void>(), supplier});
    }

    virtual void setUseOnOOM(DeviceIndex, MempoolId_t, bool wanted) = 0;
    void setUseOnOOM(DeviceIndex index, MempoolId_t pool) final { setUseOnOOM(index, pool, true); }

    virtual void recordHistory(bool, CreateContextFn, size_t, RecordContext, bool clear,
                               const std::vector<std::string> &skipped) = 0;
    void recordHistory(bool enabled, CreateContextFn recorder, size_t most, RecordContext when,
                       bool clear) final {
        recordHistory(enabled, recorder, most, when, clear, {});
    }

#if !SINCE_TORCH(10)
    virtual std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) = 0;
    virtual void setNoSplit(DeviceIndex, MempoolId_t) = 0;
    virtual void setUserMetadata(const std::string &) = 0;
    virtual std::string getUserMetadata() = 0;
#endif
};
#endif

}  // namespace streampool_torch
