// The resource against CCCL's and RMM's real headers. It runs on the host back end, whose streams
// are carried in `cuda::stream_ref`s.

#include "expect.hpp"

#include <cstdint>

namespace mr = cuda::mr;
using streampool::device_resource, streampool::managed_resource, streampool::pinned_resource;

static_assert(mr::resource_with<device_resource, mr::device_accessible>);
static_assert(!mr::resource_with<device_resource, mr::host_accessible>);
static_assert(mr::resource_with<pinned_resource, mr::device_accessible, mr::host_accessible>);
static_assert(mr::resource_with<managed_resource, mr::device_accessible, mr::host_accessible>);
static_assert(std::is_nothrow_copy_constructible_v<device_resource>);
static_assert(std::is_base_of_v<streampool::bad_alloc, streampool::out_of_memory>);

#if STREAMPOOL_USE_RMM
#include <rmm/resource_ref.hpp>
static_assert(std::is_convertible_v<device_resource&, rmm::device_async_resource_ref>);
static_assert(std::is_convertible_v<pinned_resource&, rmm::host_device_async_resource_ref>);
static_assert(std::is_same_v<streampool::out_of_memory, rmm::out_of_memory>);
#endif

static streampool_device_t* host;

static cuda::stream_ref new_stream() {
    streampool_queue_t* queue;
    void* raw;
    EXPECT(!streampool_queue_create(host, &queue) && !streampool_queue_native(queue, &raw));
    return static_cast<cudaStream_t>(raw);
}

static void it_works_behind_cccls_erased_types() {
    device_resource resource(host, "");
    mr::any_resource<mr::device_accessible> any = resource;
    mr::resource_ref<mr::device_accessible> ref = any;
    auto stream = new_stream();
    void* first = ref.allocate(stream, 1000, 256);
    ref.deallocate(stream, first, 1000, 256);
    EXPECT(any.allocate(stream, 1000, 256) == first);
    resource.deallocate(stream, first, 1000);
    ref.deallocate_sync(ref.allocate_sync(MIB, 256), MIB, 256);
    EXPECT(stats(resource).allocs == 3 && stats(resource).used == 0);
}

static void alignments_hold_on_every_path() {
    auto bare = new_stream(), registered = new_stream();
    auto resource = device_resource(host, "alignment=16").with_stream(registered);
    for (std::size_t alignment = 1; alignment <= 4 * MIB; alignment *= 4) {
        for (void* ptr : {resource.allocate_sync(1, alignment),
                          resource.allocate(bare, 1, alignment),
                          resource.allocate(registered, 1, alignment)}) {
            EXPECT(ptr && reinterpret_cast<std::uintptr_t>(ptr) % alignment == 0);
        }
    }
    EXPECT(!resource.allocate(bare, 0));
    resource.deallocate(bare, nullptr, 0);
}

static void a_registered_stream_needs_no_driver_call() {
    auto first = new_stream(), second = new_stream(), bare = new_stream();
    auto resource = device_resource(host, "").with_stream(first).with_stream(second);
    auto calls_of_a_warm_pair = [&](cuda::stream_ref stream) {
        resource.deallocate(stream, resource.allocate(stream, 100), 100);
        auto before = stats(resource).driver_calls;
        resource.deallocate(stream, resource.allocate(stream, 100), 100);
        return stats(resource).driver_calls - before;
    };
    EXPECT(calls_of_a_warm_pair(first) == 0 && calls_of_a_warm_pair(second) == 0);
    EXPECT(calls_of_a_warm_pair(bare) > 0);

    // The null stream is the per-thread one, which cannot be registered, only if the build says so.
    auto register_null = [&] { (void)resource.with_stream(cudaStream_t{}); };
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    EXPECT(throws<streampool::error>("per-thread", register_null));
#else
    register_null();
#endif
}

static void failures_are_exceptions() {
    device_resource resource(host, "limit=4MiB");
    auto stream = new_stream();
    auto too_large = [&] { (void)resource.allocate(stream, 5 * MIB); };
    auto misaligned = [&] { (void)resource.allocate(stream, 1, 3); };
    EXPECT(throws<streampool::out_of_memory>("limit", too_large));
    EXPECT(throws<std::bad_alloc>("limit", [&] { (void)resource.allocate_sync(5 * MIB); }));
    EXPECT(throws<streampool::bad_alloc>("power of two", misaligned));
    EXPECT(throws<streampool::error>("limit", [] { device_resource(host, "limit=lots"); }));
    EXPECT(throws<streampool::error>("kind", [&] { pinned_resource{resource.pool()}; }));
    resource.deallocate(stream, resource.allocate(stream, 4 * MIB), 4 * MIB);
    int foreign;
    resource.deallocate(stream, &foreign, 4);  // only printed
}

static void resources_are_equal_if_they_share_a_pool() {
    device_resource shared(host), own(host, "");
    EXPECT(shared == device_resource(host) && shared != own);
    EXPECT(own == device_resource(own.pool()) && own == own.with_stream(new_stream()));
}

int main() {
    EXPECT(streampool_device_get("host", 0, &host) == STREAMPOOL_SUCCESS);
    it_works_behind_cccls_erased_types();
    alignments_hold_on_every_path();
    a_registered_stream_needs_no_driver_call();
    failures_are_exceptions();
    resources_are_equal_if_they_share_a_pool();
}
