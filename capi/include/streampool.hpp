// streampool as a stream-ordered memory resource, for CCCL 3.1 or later and for RMM:
//
//     rmm::mr::set_current_device_resource(streampool::device_resource{});
//
// Needs C++17. Where RMM's headers are found it throws RMM's exceptions, and so needs librmm;
// define STREAMPOOL_USE_RMM as 0 or 1 to choose.

#ifndef STREAMPOOL_HPP
#define STREAMPOOL_HPP

#include <cstddef>
#include <cstdio>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include <cuda/version>
#if CCCL_VERSION < 3001000
#error "streampool.hpp needs CCCL 3.1 or later, such as the copy in RMM's include/rapids"
#endif
#include <cuda/memory_resource>
#include <cuda/stream>

#include <streampool.h>

#ifndef STREAMPOOL_USE_RMM
#if __has_include(<rmm/error.hpp>)
#define STREAMPOOL_USE_RMM 1
#else
#define STREAMPOOL_USE_RMM 0
#endif
#endif

#if STREAMPOOL_USE_RMM
#include <rmm/error.hpp>
#endif

// Both choices change the code below, so each has its own symbols.
#if STREAMPOOL_USE_RMM && defined(CUDA_API_PER_THREAD_DEFAULT_STREAM)
#define STREAMPOOL_VARIANT rmm_per_thread
#elif STREAMPOOL_USE_RMM
#define STREAMPOOL_VARIANT rmm_legacy
#elif defined(CUDA_API_PER_THREAD_DEFAULT_STREAM)
#define STREAMPOOL_VARIANT per_thread
#else
#define STREAMPOOL_VARIANT legacy
#endif

namespace streampool {
inline namespace STREAMPOOL_VARIANT {

#if STREAMPOOL_USE_RMM
using error = rmm::cuda_error;
using rmm::bad_alloc;
using rmm::out_of_memory;
#else
/// A resource could not be made.
class error : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

/// An allocation failed.
class bad_alloc : public std::bad_alloc {
public:
    explicit bad_alloc(const char* why) : why_(why) {}
    const char* what() const noexcept override { return why_.what(); }

private:
    std::runtime_error why_;  // can be copied without throwing
};

/// An allocation did not fit the limit or the device.
class out_of_memory : public bad_alloc {
public:
    using bad_alloc::bad_alloc;
};
#endif

namespace detail {

inline void check(streampool_status_t status) {
    if (status == STREAMPOOL_OUT_OF_MEMORY) throw out_of_memory(streampool_last_error());
    if (status != STREAMPOOL_SUCCESS) throw error(streampool_last_error());
}

inline void check_allocation(streampool_status_t status) {
    if (status == STREAMPOOL_OUT_OF_MEMORY) throw out_of_memory(streampool_last_error());
    if (status != STREAMPOOL_SUCCESS) throw bad_alloc(streampool_last_error());
}

/// For calls that may not throw.
inline void report(streampool_status_t status) noexcept {
    if (status == STREAMPOOL_SUCCESS) return;
    std::fprintf(stderr, "streampool: %s\n", streampool_last_error());
}

/// The library cannot know what this file's null stream means.
inline void* native(cuda::stream_ref stream) noexcept {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    if (!stream.get()) return cudaStreamPerThread;
#endif
    return stream.get();
}

/// A list that copies of a resource share, and never change.
struct registration {
    void* stream;
    std::shared_ptr<streampool_queue_t> queue;
    std::shared_ptr<const registration> next;
};

}  // namespace detail

/// A handle to a pool of one kind of memory. Copies share the pool, and any thread may use them.
///
/// It satisfies `cuda::mr::resource_with<device_accessible>`, and for pinned and managed memory
/// also `host_accessible`. Any stream of the pool's device will do, captured or not.
template <streampool_kind_t Kind>
class basic_resource {
public:
    /// What `cudaMalloc` gives, and RMM expects.
    static constexpr std::size_t default_alignment = 256;

    using default_queries =
        std::conditional_t<Kind == STREAMPOOL_KIND_DEVICE,
                           cuda::mr::properties_list<cuda::mr::device_accessible>,
                           cuda::mr::properties_list<cuda::mr::device_accessible,
                                                     cuda::mr::host_accessible>>;

    /// The default pool of the current CUDA device.
    basic_resource() : basic_resource(current_device()) {}

    /// The default pool of a device.
    explicit basic_resource(const streampool_device_t* device)
        : basic_resource(default_pool(device)) {}

    /// A new pool with `settings` such as "limit=8GiB", which the last copy destroys.
    basic_resource(const streampool_device_t* device, const std::string& settings)
        : basic_resource(create_pool(device, settings)) {}

    /// A new pool on the current CUDA device.
    explicit basic_resource(const std::string& settings)
        : basic_resource(current_device(), settings) {}

    /// The caller's pool, which outlives every copy.
    explicit basic_resource(streampool_pool_t* pool)
        : basic_resource(shared_pool(shared_pool(), pool)) {}

    // Not defaulted, or nvcc would take it for device code when CCCL copies a resource.
    basic_resource(const basic_resource& other) noexcept
        : pool_(other.pool_), device_(other.device_), no_queue_(other.no_queue_),
          registered_(other.registered_) {}
    basic_resource& operator=(const basic_resource&) noexcept = default;

    /// A copy on which `stream` is registered, so that reusing a block there needs no driver call.
    ///
    /// The stream must outlive every copy of the result, and any graph capture that it joins must
    /// be announced. The per-thread default stream cannot be registered.
    [[nodiscard]] basic_resource with_stream(cuda::stream_ref stream) const {
        basic_resource copy = *this;
        if (queue(stream)) return copy;
        streampool_queue_options_t options{};
        options.struct_size = sizeof options;
        streampool_queue_t* made;
        void* raw = detail::native(stream);
        detail::check(streampool_queue_wrap(device_, raw, STREAMPOOL_BORROWED, &options, &made));
        auto destroy = [](streampool_queue_t* it) { detail::report(streampool_queue_destroy(it)); };
        copy.registered_ = std::make_shared<const detail::registration>(
            detail::registration{raw, {made, destroy}, registered_});
        return copy;
    }

    /// Allocates for work put on `stream` from now on, without waiting. Size 0 gives null.
    [[nodiscard]] void* allocate(cuda::stream_ref stream, std::size_t bytes,
                                 std::size_t alignment = default_alignment) {
        if (const auto* on = queue(stream)) return allocate_on(on, bytes, alignment);
        void* ptr;
        detail::check_allocation(
            streampool_alloc_bare(pool(), detail::native(stream), bytes, alignment, &ptr));
        return ptr;
    }

    /// Frees after the work already on `stream`, without waiting. A failure is printed to
    /// standard error, and leaves the block allocated.
    void deallocate(cuda::stream_ref stream, void* ptr, std::size_t /*bytes*/,
                    std::size_t /*alignment*/ = default_alignment) noexcept {
        const auto* registered = queue(stream);
        detail::report(registered ? streampool_free(registered, ptr)
                                  : streampool_free_bare(device_, detail::native(stream), ptr));
    }

    /// Allocates memory that anything can use at once.
    [[nodiscard]] void* allocate_sync(std::size_t bytes,
                                      std::size_t alignment = default_alignment) {
        return allocate_on(no_queue_, bytes, alignment);
    }

    /// Frees after all work already on the device, without waiting.
    void deallocate_sync(void* ptr, std::size_t /*bytes*/,
                         std::size_t /*alignment*/ = default_alignment) noexcept {
        detail::report(streampool_free(no_queue_, ptr));
    }

    /// The pool, for the C interface's statistics, limits and trimming.
    streampool_pool_t* pool() const noexcept { return pool_.get(); }

    /// The queue of a registered stream, as announcing a capture needs it, or else null.
    streampool_queue_t* queue(cuda::stream_ref stream) const noexcept {
        for (const auto* at = registered_.get(); at; at = at->next.get()) {
            if (at->stream == detail::native(stream)) return at->queue.get();
        }
        return nullptr;
    }

    friend bool operator==(const basic_resource& a, const basic_resource& b) noexcept {
        return a.pool() == b.pool();
    }

    friend bool operator!=(const basic_resource& a, const basic_resource& b) noexcept {
        return !(a == b);
    }

    friend void get_property(const basic_resource&, cuda::mr::device_accessible) noexcept {}

private:
    using shared_pool = std::shared_ptr<streampool_pool_t>;

    explicit basic_resource(shared_pool pool) : pool_(std::move(pool)) {
        streampool_pool_info_t info{};
        info.struct_size = sizeof info;
        detail::check(streampool_pool_info(pool_.get(), &info));
        if (info.kind != Kind) throw error("the pool has another kind of memory than the resource");
        device_ = info.device;
        detail::check(streampool_no_queue(device_, &no_queue_));
    }

    static const streampool_device_t* current_device() {
        streampool_device_t* device;
        detail::check(streampool_current_device("cuda", &device));
        return device;
    }

    static streampool_pool_t* default_pool(const streampool_device_t* device) {
        streampool_pool_t* pool;
        detail::check(streampool_default_pool(device, Kind, &pool));
        return pool;
    }

    static shared_pool create_pool(const streampool_device_t* device, const std::string& settings) {
        streampool_pool_options_t options{};
        options.struct_size = sizeof options;
        options.kind = Kind;
        options.settings = settings.c_str();
        streampool_pool_t* pool;
        detail::check(streampool_pool_create(device, &options, &pool));
        return {pool, [](streampool_pool_t* it) { detail::report(streampool_pool_destroy(it)); }};
    }

    void* allocate_on(const streampool_queue_t* on, std::size_t bytes, std::size_t alignment) {
        streampool_request_t request{};
        request.struct_size = sizeof request;
        request.size = bytes;
        request.alignment = alignment;
        void* ptr;
        detail::check_allocation(streampool_alloc_with(pool(), on, &request, &ptr));
        return ptr;
    }

    shared_pool pool_;
    const streampool_device_t* device_;
    streampool_queue_t* no_queue_;
    std::shared_ptr<const detail::registration> registered_;
};

using device_resource = basic_resource<STREAMPOOL_KIND_DEVICE>;
using pinned_resource = basic_resource<STREAMPOOL_KIND_HOST>;
using managed_resource = basic_resource<STREAMPOOL_KIND_SHARED>;

inline void get_property(const pinned_resource&, cuda::mr::host_accessible) noexcept {}
inline void get_property(const managed_resource&, cuda::mr::host_accessible) noexcept {}

}  // namespace STREAMPOOL_VARIANT
}  // namespace streampool

#undef STREAMPOOL_VARIANT

#endif
