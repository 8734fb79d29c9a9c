// PyTorch's caching allocator, called with no tensor round it. The mode is `expandable` or empty,
// and the environment must have told PyTorch the same.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include "serve.hpp"

using namespace harness;
namespace caching = c10::cuda::CUDACachingAllocator;

// The rest of PyTorch, which is not loaded here, gives this hook to its allocator.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

class PyTorch : public Defaults {
 public:
  explicit PyTorch(const Setup& setup) : expandable_(setup.mode == "expandable") {
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    caching::init(c10::cuda::device_count());
    size_t free, total;
    CU(cuMemGetInfo, &free, &total);
    caching::setMemoryFraction(setup.limit ? double(setup.limit) / total : 1.0, 0);
    if (reserved().current) throw std::runtime_error("PyTorch kept memory from the last case");
    caching::resetPeakStats(0);
  }

  ~PyTorch() {
    synchronize();
    caching::emptyCache();
  }

  void* alloc(Stream stream, size_t bytes) try {
    return caching::raw_alloc_with_stream(bytes, stream);
  } catch (const c10::OutOfMemoryError&) {
    throw std::bad_alloc();
  }

  // A block always returns to the stream that allocated it, so another's use must be declared.
  void free(Stream stream, const Block<Stream>& block) {
    if (stream == block.home) return caching::raw_delete(block.ptr);
    const c10::DataPtr owner(block.ptr, block.ptr, caching::get()->raw_deleter(), {c10::kCUDA, 0});
    caching::recordStream(owner, c10::cuda::getStreamFromExternal(stream, 0));
  }

  size_t peak_reserved() {
    // A row must not carry the name of a mode that did not run.
    for (const auto& segment : caching::snapshot().segments) {
      if (segment.is_expandable != expandable_) throw std::runtime_error("the mode was ignored");
    }
    return reserved().peak;
  }

 private:
  static c10::CachingAllocator::Stat reserved() {
    const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return caching::getDeviceStats(0).reserved_bytes[all];
  }

  bool expandable_;
};

int main(int count, char** arguments) { return serve<PyTorch>(count, arguments); }
