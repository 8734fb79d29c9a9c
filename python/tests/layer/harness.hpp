// What the layer's tests have in common. It is included after the layer.
#pragma once

#define EXPECT(holds) TORCH_CHECK(holds, "line ", __LINE__, ": ", #holds)

// The rest of PyTorch would call this.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*has)(DeviceIndex));
}

inline void start() {
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    streampool_torch::get()->init(1);
}
