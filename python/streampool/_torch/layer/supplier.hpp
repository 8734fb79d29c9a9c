// A `MemPool`'s own allocator, as the library calls it.
#pragma once

#include "ledger.hpp"

namespace streampool_torch {

class Supplier {
  public:
    // What this thread's call into the library is for. An exception waits here until that returns.
    struct Call {
        const Block &block;
        std::exception_ptr error = nullptr;
        Call *outer = std::exchange(current_, this);

        ~Call() { current_ = outer; }
    };

    static streampool_supplier_t make(std::shared_ptr<CUDAAllocator> allocator, MempoolId_t pool,
                                      Ledger &ledger) {
        return {new Supplier(std::move(allocator), pool, ledger),
                [](void *it, size_t size) { return static_cast<Supplier *>(it)->alloc(size); },
                [](void *it, void *slab) { static_cast<Supplier *>(it)->free(slab); },
                [](void *it) { delete static_cast<Supplier *>(it); }};
    }

  private:
    Supplier(std::shared_ptr<CUDAAllocator> allocator, MempoolId_t pool, Ledger &ledger)
        : allocator_(std::move(allocator)), pool_(pool), ledger_(ledger) {}

    void *alloc(size_t size) {
        Call &call = *current_;
        if (call.error) return nullptr;
        try {
            c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
            void *slab = allocator_->raw_alloc(size);
            if (!slab) return nullptr;
            ledger_.enter_slab(address(slab), {.size = size,
                                               .small = call.block.size <= small_size,
                                               .pool = pool_,
                                               .stream = call.block.stream.handle,
                                               .foreign = true,
                                               .context = call.block.context});
            return slab;
        } catch (...) {
            call.error = std::current_exception();
            return nullptr;
        }
    }

    void free(void *slab) {
        without_exceptions([&] {
            ledger_.leave_slab(address(slab), current_ ? current_->block.context : nullptr);
            allocator_->raw_delete(slab);
        });
    }

    static inline thread_local Call *current_ = nullptr;

    std::shared_ptr<CUDAAllocator> allocator_;
    MempoolId_t pool_;
    Ledger &ledger_;
};

}  // namespace streampool_torch
