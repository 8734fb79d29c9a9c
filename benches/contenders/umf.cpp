// UMF's disjoint pool, set to cache everything. It knows nothing of streams.

#include <umf/experimental/ctl.h>
#include <umf/pools/pool_disjoint.h>
#include <umf/providers/provider_cuda.h>
#include <umf/providers/provider_os_memory.h>

#include "serve.hpp"

using namespace harness;

static void check(umf_result_t result) {
  if (result) [[unlikely]] throw std::runtime_error("UMF gave error " + std::to_string(result));
}

static umf_memory_provider_handle_t make_provider() {
  umf_memory_provider_handle_t provider;
#ifdef WITH_CUDA
  umf_cuda_memory_provider_params_handle_t params;
  check(umfCUDAMemoryProviderParamsCreate(&params));
  check(umfCUDAMemoryProviderParamsSetContext(params, device::enter()));
  check(umfCUDAMemoryProviderParamsSetDevice(params, 0));
  check(umfCUDAMemoryProviderParamsSetMemoryType(params, UMF_MEMORY_TYPE_DEVICE));
  check(umfMemoryProviderCreate(umfCUDAMemoryProviderOps(), params, &provider));
  check(umfCUDAMemoryProviderParamsDestroy(params));
#else
  umf_os_memory_provider_params_handle_t params;
  check(umfOsMemoryProviderParamsCreate(&params));
  check(umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, &provider));
  check(umfOsMemoryProviderParamsDestroy(params));
#endif
  return provider;
}

class Umf : public Defaults {
 public:
  static constexpr bool stream_ordered = false;

  explicit Umf(const Setup& setup) {
    if (setup.limit) throw Cannot("it has no limit");
    provider_ = make_provider();
    umf_disjoint_pool_params_handle_t params;
    check(umfDisjointPoolParamsCreate(&params));
    // A size class whose blocks share slabs keeps only one that is empty, whatever the capacity.
    // With a slab for each block, nothing ever goes back to the driver.
    check(umfDisjointPoolParamsSetSlabMinSize(params, 256));
    check(umfDisjointPoolParamsSetMinBucketSize(params, 256));
    check(umfDisjointPoolParamsSetMaxPoolableSize(params, size_t{1} << 40));
    check(umfDisjointPoolParamsSetCapacity(params, size_t{1} << 30));
    // Tracking serves only calls that name no pool.
    const auto flags = UMF_POOL_CREATE_FLAG_OWN_PROVIDER | UMF_POOL_CREATE_FLAG_DISABLE_TRACKING;
    check(umfPoolCreate(umfDisjointPoolOps(), provider_, params, flags, &pool_));
    check(umfDisjointPoolParamsDestroy(params));
  }

  ~Umf() { check(umfPoolDestroy(pool_)); }

  void* alloc(Stream, size_t bytes) {
    void* const ptr = umfPoolMalloc(pool_, bytes);
    if (!ptr) throw std::bad_alloc();
    return ptr;
  }

  void free(Stream, const Block<Stream>& block) { check(umfPoolFree(pool_, block.ptr)); }

  size_t peak_reserved() {
    size_t peak;
    check(umfCtlGet("umf.provider.by_handle.{}.stats.peak_memory", &peak, sizeof peak, provider_));
    return peak;
  }

 private:
  umf_memory_provider_handle_t provider_;
  umf_memory_pool_handle_t pool_;
};

int main(int count, char** arguments) { return serve<Umf>(count, arguments); }
