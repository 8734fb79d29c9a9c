// Drives the PyTorch layer as PyTorch does, with the simulator for its device.

#define STREAMPOOL_LAYER_BACKEND "sim"
#include "../../streampool/_torch/layer/allocator.cpp"

#include <set>
#include <thread>

#include "harness.hpp"

namespace {

using namespace streampool_torch;
constexpr size_t MiB = 1 << 20, GiB = 1 << 30;

c10::DataPtr block(size_t size) { return get()->allocate(size); }
size_t reserved() { return get()->getDeviceStats(0).reserved_bytes[0].current; }

// The text of the error, or nothing if the request was served.
std::string refusal(size_t size) {
    try {
        block(size);
        return "";
    } catch (const c10::Error &error) {
        return error.what_without_backtrace();
    }
}

// As `torch.cuda.MemPool`.
struct MemPool {
    const MempoolId_t id{0, ++count};
    static inline uint64_t count = 0;

    explicit MemPool(std::shared_ptr<CUDAAllocator> supplier = nullptr) {
        get()->createOrIncrefPool(0, id, std::move(supplier));
    }
    ~MemPool() {
        get()->setUseOnOOM(0, id, false);
        get()->releasePool(0, id);
        get()->emptyCache(id);
    }

    auto run(auto body) {
        get()->beginAllocateToPool(0, id, [](cudaStream_t) { return true; });
        auto result = body();
        get()->endAllocateToPool(0, id);
        get()->releasePool(0, id);
        return result;
    }
    c10::DataPtr take(size_t size) {
        return run([&] { return block(size); });
    }

    // The size of each segment, and of its live blocks.
    std::vector<std::pair<size_t, size_t>> segments() const {
        std::vector<std::pair<size_t, size_t>> sizes;
        for (const auto &it : get()->snapshot(id).segments) {
            sizes.emplace_back(it.total_size, it.allocated_size);
        }
        std::ranges::sort(sizes);
        return sizes;
    }
};

// A user's allocator. Nothing touches its memory, so it gives out addresses alone.
struct Users : Allocator {
    std::map<void *, size_t> live;
    size_t next = size_t{1} << 56;
    bool throws = false;

    void *raw_alloc(size_t size) override {
        TORCH_CHECK(!throws, "the user's own error");
        return live.emplace(pointer(std::exchange(next, next + size)), size).first->first;
    }
    void raw_delete(void *ptr) override { EXPECT(live.erase(ptr) == 1); }
};

void a_pool_keeps_its_blocks_apart_and_shows_its_segments() {
    auto pool = std::make_unique<MemPool>();
    auto inside = pool->take(1000);
    const void *freed = pool->take(32 * MiB).get();
    get()->emptyCache();
    EXPECT(block(32 * MiB).get() != freed && pool->take(32 * MiB).get() == freed);
    EXPECT((pool->segments() == decltype(pool->segments()){{2 * MiB, 1024}, {32 * MiB, 0}}));
    EXPECT(get()->getPoolUseCount(0, pool->id) == 1);
    pool.reset();
    get()->emptyCache();
    EXPECT(reserved() == 2 * MiB);
}

void a_pool_grows_in_place_under_a_fraction_and_lends() {
    get()->setMemoryFraction(4.0 / 80, 0);
    MemPool pool;
    const void *first = pool.take(3 * GiB).get();
    EXPECT(pool.take(7 * GiB / 2).get() == first);
    EXPECT(refusal(GiB).find("3.50 GiB allocated in private pools") != std::string::npos);
    get()->setUseOnOOM(0, pool.id, true);
    EXPECT(block(GiB).get() == first);
}

void a_users_allocator_counts_against_the_fraction_and_gets_its_slabs_back() {
    const auto users = std::make_shared<Users>();
    get()->setMemoryFraction(90.0 / (80 << 10), 0);
    block(80 * MiB);
    auto pool = std::make_unique<MemPool>(users);
    auto kept = pool->take(60 * MiB);
    EXPECT(users->live.at(kept.get()) == 60 * MiB && reserved() == 60 * MiB);
    size_t size = 0;
    EXPECT(get()->getBaseAllocation(kept.get(), &size) == kept.get() && size == 60 * MiB);
    EXPECT(pool->run([] { return refusal(40 * MiB); }).starts_with("CUDA out of memory"));
    users->throws = true;
    EXPECT(pool->run([] { return refusal(20 * MiB); }).starts_with("the user's own error"));
    pool.reset();
    kept.clear();
    EXPECT(users->live.size() == 1 && refusal(80 * MiB).empty() && users->live.empty());
    EXPECT(users.use_count() == 1);
}

void a_checkpoint_brings_blocks_back() {
    MemPool pool;
    auto output = pool.take(4 * MiB);
    void *address = output.get();
    const auto state = get()->getCheckpointState(0, pool.id);
    output.clear();
    const auto delta = get()->setCheckpointPoolState(0, state);
    EXPECT(get()->checkPoolLiveAllocations(0, pool.id, {address}));
    EXPECT(pool.take(4 * MiB).get() != address);
}

// As `register_mem_pool` does it. Trackers stay for good, so this comes last.
void a_tracker_hears_of_each_segment_of_a_private_pool() {
    static std::set<size_t> registered;
    auto pool = std::make_unique<MemPool>();
    const auto bases = [&] {
        std::set<size_t> all;
        for (const auto &it : get()->snapshot(pool->id).segments) all.insert(it.address);
        return all;
    };
    auto early = pool->take(4 * MiB);
    get()->attachAllocatorTraceTracker([](const TraceEntry &it) {
        if (it.action_ == TraceEntry::SEGMENT_ALLOC) registered.insert(it.addr_);
        if (it.action_ == TraceEntry::SEGMENT_FREE) EXPECT(registered.erase(it.addr_) == 1);
    });
    registered = bases();
    // The first pool is on pages already. The second has a slab for each block.
    for (const size_t segments : {2, 3}) {
        std::array blocks{pool->take(1000), pool->take(40 * MiB), pool->take(60 * MiB)};
        block(8 * MiB);
        EXPECT(registered == bases() && registered.size() == segments);
        pool = std::make_unique<MemPool>();
        get()->emptyCache();
        EXPECT(registered.size() == segments);
        early.clear(), blocks = {};
        get()->emptyCache();
        EXPECT(registered.empty());
    }
    pool->take(4 * MiB);
    pool.reset();
    EXPECT(registered.empty());
}

// PyTorch's own allocator of pinned memory, which only counts.
struct Native : at::HostAllocator {
    int allocs = 0;
    c10::DataPtr allocate(size_t) override { return ++allocs, c10::DataPtr(); }
    bool record_event(void *, void *, c10::Stream) override { return false; }
    void empty_cache() override {}
    at::HostStats get_stats() override { return {}; }
    void reset_accumulated_stats() override {}
    void reset_peak_stats() override {}
    void begin_allocate_to_pool(MempoolId_t, std::function<bool(c10::Stream)>) override {}
    void end_allocate_to_pool(MempoolId_t) override {}
    void copy_data(void *, const void *, size_t) const override {}
};

void pinned_tensors_are_not_rounded_to_a_power_of_two() {
    static Native native;
    static PinnedAllocator pinned(devices, native);
    std::vector<c10::DataPtr> blocks;
    for (int count = 0; count < 16; ++count) blocks.push_back(pinned.allocate(129 * MiB + 8));
    const size_t asked = pinned.get_stats().active_bytes.current;
    const size_t held = pinned.get_stats().allocated_bytes.current;
    EXPECT(asked == 16 * (129 * MiB + 8) && asked <= held && held <= asked + asked / 50);
    EXPECT(std::ranges::all_of(blocks, [](auto &it) { return address(it.get()) % 4096 == 0; }));

    const c10::Stream stream = c10::cuda::getDefaultCUDAStream(0);
    EXPECT(pinned.record_event(pointer(address(blocks[3].get()) + MiB), nullptr, stream));
    EXPECT(!pinned.record_event(&native, nullptr, stream));
    pinned.begin_allocate_to_pool({0, 1}, [](c10::Stream) { return true; });
    pinned.allocate(MiB);
    pinned.end_allocate_to_pool({0, 1});
    EXPECT(native.allocs == 1);

    // Only the block that a stream may be copying is held back.
    blocks.clear();
    streampool_pool_t *pool = nullptr;
    check(streampool_default_pool(devices[0].source.device, STREAMPOOL_KIND_HOST, &pool));
    EXPECT(stats_of(pool).pending / MiB == 129);
    pinned.empty_cache();
    EXPECT(pinned.get_stats().allocated_bytes.current == 0);
}

void a_tag_covers_a_pool_and_sleeps() {
    MemPool pool;
    check(streampool_tag_push("engine"));
    const auto weights = block(8 * MiB), output = pool.take(4 * MiB);
    check(streampool_tag_pop());
    const auto other = pool.take(2 * MiB);
    const char *tags[] = {"engine"};
    const streampool_sleep_options_t options{sizeof options, tags, 1, false, false};
    streampool_slept_t slept{sizeof slept, 0, 0, 0};
    check(streampool_sleep(&options, &slept));
    EXPECT(slept.saved == 12 * MiB && devices[0].source.stats().reserved == 2 * MiB);
    EXPECT(pool.segments().size() == 2);
    check(streampool_wake(&options));
}

}  // namespace

// For `holders.py`, which calls these with the GIL and without.
extern "C" {

// Keeps a block for good, or returns the text of the error.
const char *leak(size_t size) {
    static std::string error;
    try {
        block(size).release_context();
        return nullptr;
    } catch (const c10::Error &refusal) {
        return (error = refusal.what_without_backtrace()).c_str();
    }
}

void leak_in_a_pool(size_t size) { (new MemPool)->take(size).release_context(); }

void leak_as_autograd(size_t size) {
    std::thread([=] { pthread_setname_np(pthread_self(), "pt_autograd_0"), leak(size); }).join();
}

std::atomic<int> stage;

void leak_when_told(size_t size) {
    for (stage = 1; stage != 2;) std::this_thread::yield();
    leak(size), stage = 3;
}

bool is_waiting_to_leak() { return stage == 1; }

void tell_to_leak_and_wait() {
    for (stage = 2; stage != 3;) std::this_thread::yield();
}
}

extern "C" void run_tests() {
    start();
    for (const auto test : {a_pool_keeps_its_blocks_apart_and_shows_its_segments,
                            a_pool_grows_in_place_under_a_fraction_and_lends,
                            a_users_allocator_counts_against_the_fraction_and_gets_its_slabs_back,
                            a_checkpoint_brings_blocks_back,
                            pinned_tensors_are_not_rounded_to_a_power_of_two,
                            a_tag_covers_a_pool_and_sleeps,
                            a_tracker_hears_of_each_segment_of_a_private_pool}) {
        test();
        get()->setMemoryFraction(1, 0);
        get()->emptyCache();
        EXPECT(reserved() == 0);
    }
}
