// RMM's pool or arena, by the mode. Both are fastest with their memory taken up front.

#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "serve.hpp"

using namespace harness;
using Arena = rmm::mr::arena_memory_resource;
using Pool = rmm::mr::pool_memory_resource;

template <class Resource>
class Rmm : public Defaults {
 public:
  explicit Rmm(const Setup& setup) : up_front_(up_front(setup)), resource_(make(setup)) {}
  ~Rmm() { synchronize(); }

  void* alloc(Stream stream, size_t bytes) {
    return resource_.allocate(cuda::stream_ref(stream), bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }

  void free(Stream stream, const Block<Stream>& block) {
    resource_.deallocate(cuda::stream_ref(stream), block.ptr, block.bytes,
                         rmm::CUDA_ALLOCATION_ALIGNMENT);
  }

  size_t peak_reserved() {
    if constexpr (std::is_same_v<Resource, Pool>) {
      if (!up_front_) return resource_.pool_size();
    }
    return 0;
  }

 private:
  static size_t up_front(const Setup& setup) {
    size_t free, total;
    CU(cuMemGetInfo, &free, &total);
    return rmm::align_down(setup.limit ? setup.limit : std::min(setup.room, free / 4 * 3), 2 << 20);
  }

  Resource make(const Setup& setup) const {
    const auto unless_zero = [](size_t size) { return size ? std::optional(size) : std::nullopt; };
    if constexpr (std::is_same_v<Resource, Pool>) {
      return Pool(rmm::mr::cuda_memory_resource(), up_front_, unless_zero(setup.limit));
    } else {
      return Arena(rmm::mr::cuda_memory_resource(), unless_zero(up_front_));
    }
  }

  size_t up_front_;
  Resource resource_;
};

int main(int count, char** arguments) {
  const bool arena = std::string(arguments[1]) == "arena";
  return arena ? serve<Rmm<Arena>>(count, arguments) : serve<Rmm<Pool>>(count, arguments);
}
