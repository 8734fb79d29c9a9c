// Drives the PyTorch layer as PyTorch does, with the simulator for its device.

#define STREAMPOOL_LAYER_BACKEND "sim"
#include "../../streampool/_torch/layer/allocator.cpp"

#define EXPECT(holds) TORCH_CHECK(holds, "line ", __LINE__, ": ", #holds)

// The rest of PyTorch would call this.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*has)(DeviceIndex));
}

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

}  // namespace

extern "C" void run_tests() {
    c10::cuda::_internal::setHasPrimaryContext([](DeviceIndex) { return true; });
    get()->init(1);
    for (const auto test : {a_pool_keeps_its_blocks_apart_and_shows_its_segments,
                            a_pool_grows_in_place_under_a_fraction_and_lends,
                            a_users_allocator_counts_against_the_fraction_and_gets_its_slabs_back,
                            a_checkpoint_brings_blocks_back}) {
        test();
        get()->setMemoryFraction(1, 0);
        get()->emptyCache();
        EXPECT(reserved() == 0);
    }
}
