// The CUDA driver's pool, at its fastest setting: it never gives memory back.

#include "serve.hpp"

using namespace harness;

class DriverPool : public Defaults {
 public:
  explicit DriverPool(const Setup& setup) {
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.maxSize = setup.limit;
    CU(cuMemPoolCreate, &pool_, &properties);
    cuuint64_t threshold = UINT64_MAX;
    CU(cuMemPoolSetAttribute, pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
  }

  ~DriverPool() {
    synchronize();
    CU(cuMemPoolTrimTo, pool_, 0);
    CU(cuMemPoolDestroy, pool_);
  }

  void* alloc(Stream stream, size_t bytes) {
    CUdeviceptr ptr;
    CU(cuMemAllocFromPoolAsync, &ptr, bytes, pool_, stream);
    return reinterpret_cast<void*>(ptr);
  }

  void free(Stream stream, const Block<Stream>& block) {
    CU(cuMemFreeAsync, reinterpret_cast<CUdeviceptr>(block.ptr), stream);
  }

  size_t peak_reserved() {
    cuuint64_t peak;
    CU(cuMemPoolGetAttribute, pool_, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &peak);
    return peak;
  }

 private:
  CUmemoryPool pool_;
};

int main(int count, char** arguments) { return serve<DriverPool>(count, arguments); }
