// A producer and a consumer on two queues, with real kernels.
#pragma once

#include "cases.hpp"

namespace harness {

#ifdef WITH_CUDA

// `produce` writes a tag to each word of a block, and `consume` counts the threads that find
// another. Each thread has 16 bytes. `stall` keeps its queue busy for that many nanoseconds.
inline constexpr const char* kernels_ptx = R"(
.version 7.0
.target sm_50
.address_size 64
.visible .global .align 4 .u32 wrong;

.func (.reg .u64 %at) own_bytes(.reg .u64 %block) {
  .reg .u32 %group, %size, %thread;
  mov.u32 %group, %ctaid.x;
  mov.u32 %size, %ntid.x;
  mov.u32 %thread, %tid.x;
  mad.lo.u32 %thread, %group, %size, %thread;
  mad.wide.u32 %at, %thread, 16, %block;
  ret;
}

.visible .entry produce(.param .u64 block, .param .u32 tag) {
  .reg .u64 %block, %at;
  .reg .u32 %tag;
  ld.param.u64 %block, [block];
  ld.param.u32 %tag, [tag];
  call (%at), own_bytes, (%block);
  st.global.v4.u32 [%at], {%tag, %tag, %tag, %tag};
  ret;
}

.visible .entry consume(.param .u64 block, .param .u32 tag) {
  .reg .u64 %block, %at;
  .reg .u32 %tag, %word<4>;
  .reg .pred %bad;
  ld.param.u64 %block, [block];
  ld.param.u32 %tag, [tag];
  call (%at), own_bytes, (%block);
  ld.global.v4.u32 {%word0, %word1, %word2, %word3}, [%at];
  setp.ne.u32 %bad, %word0, %tag;
  setp.ne.or.u32 %bad, %word1, %tag, %bad;
  setp.ne.or.u32 %bad, %word2, %tag, %bad;
  setp.ne.or.u32 %bad, %word3, %tag, %bad;
  @%bad red.global.add.u32 [wrong], 1;
  ret;
}

.visible .entry stall(.param .u64 time) {
  .reg .u64 %end, %now;
  .reg .pred %early;
  ld.param.u64 %end, [time];
  mov.u64 %now, %globaltimer;
  add.u64 %end, %end, %now;
again:
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %early, %now, %end;
  @%early bra again;
  ret;
}
)";

struct Kernels {
  CUfunction produce, consume, stall;
  CUdeviceptr wrong;

  Kernels() {
    CUmodule module;
    CU(cuModuleLoadData, &module, kernels_ptx);
    CU(cuModuleGetFunction, &produce, module, "produce");
    CU(cuModuleGetFunction, &consume, module, "consume");
    CU(cuModuleGetFunction, &stall, module, "stall");
    CU(cuModuleGetGlobal, &wrong, nullptr, module, "wrong");
  }

  template <class... Arguments>
  static void launch(CUfunction kernel, Stream stream, size_t threads, Arguments... arguments) {
    const unsigned group = std::min<size_t>(threads, 512);
    void* pointers[] = {&arguments...};
    CU(cuLaunchKernel, kernel, threads / group, 1, 1, group, 1, 1, 0, stream, pointers, nullptr);
  }

  void check() const {
    uint32_t count;
    CU(cuMemcpyDtoH, &count, wrong, sizeof count);
    if (count) throw std::runtime_error("the consumer read a block that had been handed out again");
  }
};

// For each item, the producer allocates a block and writes it; the consumer waits for that, reads
// it and frees it. The host waits only at the end of a run, and the consumer starts `stall_ns`
// late. Each run gives two samples, in nanoseconds for an item: until the device is done, and
// within the allocator's calls.
template <class C>
Samples pipeline(C& contender, size_t bytes, uint32_t items, size_t runs, uint64_t stall_ns) {
  if (!C::stream_ordered) throw Cannot("it is not stream-ordered");
  static const Kernels kernels;
  const auto queues = make_queues(contender, 2);
  const auto producer = device::stream(0), consumer = device::stream(1);
  device::Order order;
  const auto work = [&] {
    const auto cost = timer_cost();
    Samples samples;
    for (size_t run = 0; run < runs; run++) {
      Kernels::launch(kernels.stall, consumer, 1, stall_ns);
      int64_t in_calls = 0;
      const auto start = now();
      for (uint32_t item = 0; item < items; item++) {
        in_calls -= now();
        void* const block = contender.alloc(queues[0], bytes);
        in_calls += now();
        Kernels::launch(kernels.produce, producer, bytes / 16, block, item);
        order(producer, consumer);
        Kernels::launch(kernels.consume, consumer, bytes / 16, block, item);
        in_calls -= now();
        contender.free(queues[1], {block, bytes, queues[0]});
        in_calls += now();
      }
      contender.synchronize();
      samples.push_back(double(now() - start) / items);
      samples.push_back(double(in_calls) / items - 2 * cost);
    }
    kernels.check();
    return samples;
  };
  return pinned(0, work).get();
}

#else

template <class C>
Samples pipeline(C&, size_t, uint32_t, size_t, uint64_t) {
  throw Cannot("the kernels need CUDA");
}

#endif

}  // namespace harness
