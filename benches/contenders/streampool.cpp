// streampool, through its shared library. The mode is `bare`, or else a list of settings.

#include <streampool.h>

#include "serve.hpp"

using namespace harness;

static void check(streampool_status_t status) {
  if (status == STREAMPOOL_SUCCESS) [[likely]] return;
  if (status == STREAMPOOL_OUT_OF_MEMORY) throw std::bad_alloc();
  throw std::runtime_error(streampool_last_error());
}

class Streampool {
 public:
  using Queue = streampool_queue_t*;
  static constexpr bool stream_ordered = true;

  explicit Streampool(const Setup& setup) : bare_(setup.mode == "bare") {
    check(streampool_device_get(device::backend, 0, &device_));
    const auto settings = bare_ ? "" : setup.mode;
    // Most programs use the default pool, but a trim does not make it forget its peaks.
    if (settings.empty() && !setup.measures_memory) {
      check(streampool_default_pool(device_, STREAMPOOL_KIND_DEVICE, &pool_));
      return;
    }
    streampool_pool_options_t options{};
    options.struct_size = sizeof options;
    options.limit = setup.limit;
    options.settings = settings.c_str();
    check(streampool_pool_create(device_, &options, &pool_));
  }

  ~Streampool() {
    size_t released;
    synchronize();
    check(streampool_pool_trim(pool_, 0, &released));
    for (const auto queue : queues_) check(streampool_queue_destroy(queue));
    check(streampool_pool_destroy(pool_));
  }

  Queue queue(Stream stream) {
    Queue queue;
    streampool_queue_options_t options{};
    options.struct_size = sizeof options;
    check(!stream ? streampool_queue_create(device_, &queue)
          : bare_ ? streampool_queue_bare(device_, stream, &queue)
                  : streampool_queue_wrap(device_, stream, STREAMPOOL_BORROWED, &options, &queue));
    return queues_.emplace_back(queue);
  }

  void* alloc(Queue queue, size_t bytes) {
    void* ptr;
    check(streampool_alloc(pool_, queue, bytes, &ptr));
    return ptr;
  }

  void free(Queue queue, const Block<Queue>& block) { check(streampool_free(queue, block.ptr)); }

  size_t peak_reserved() {
    streampool_stats_t stats{};
    stats.struct_size = sizeof stats;
    check(streampool_pool_stats(pool_, &stats));
    return stats.peak_reserved;
  }

  void synchronize() { check(streampool_device_synchronize(device_)); }

 private:
  bool bare_;
  streampool_device_t* device_;
  streampool_pool_t* pool_;
  std::vector<Queue> queues_;
};

int main(int count, char** arguments) { return serve<Streampool>(count, arguments); }
