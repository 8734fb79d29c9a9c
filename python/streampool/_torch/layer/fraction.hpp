// `set_per_process_memory_fraction`, which covers the pool and the slabs of `MemPool`s' allocators.
#pragma once

#include "source.hpp"

namespace streampool_torch {

class Fraction {
  public:
    explicit Fraction(Source &source) : source_(source) {}

    double get() const { return fraction_; }

    size_t allowed() const {
        return static_cast<size_t>(fraction_ * static_cast<double>(source_.capacity()));
    }

    void set(double wanted) {
        TORCH_CHECK(0 <= wanted && wanted <= 1, "invalid fraction: ", wanted,
                    ". Set it in [0, 1].");
        std::lock_guard lock(mutex_);
        fraction_ = wanted;
        if (source_.stats().reserved > left_for_pool()) source_.trim();
        check(streampool_framework_limit_growth(source_.pool, left_for_pool()));
    }

    // Counts a slab that is about to come from another allocator, or throws if it does not fit.
    void add_foreign(size_t size) {
        std::lock_guard lock(mutex_);
        if (fraction_ < 1 && source_.stats().reserved + size > left_for_pool()) {
            throw NoRoom{"out of memory: the MemPool's slab would pass the memory fraction"};
        }
        foreign_ += size;
        pass_on();
    }

    void remove_foreign(size_t size) {
        std::lock_guard lock(mutex_);
        foreign_ -= size;
        pass_on();
    }

  private:
    size_t left_for_pool() const {
        return fraction_ < 1 ? allowed() - std::min(allowed(), foreign_) : SIZE_MAX;
    }

    // With no fraction, the pool keeps whatever limit it was given.
    void pass_on() {
        if (fraction_ < 1) warn(streampool_framework_limit_growth(source_.pool, left_for_pool()));
    }

    Source &source_;
    std::atomic<double> fraction_{1.0};
    std::mutex mutex_;
    size_t foreign_ = 0;
};

}  // namespace streampool_torch
