// Tensors for other processes. PyTorch orders each hand-over, and counts who still has a tensor.
#pragma once

#include <cstring>

#include "devices.hpp"

namespace streampool_torch {

inline bool is_shareable(const streampool_pool_t *pool) {
    streampool_pool_info_t info{};
    info.struct_size = sizeof info;
    check(streampool_pool_info(pool, &info));
    return info.shareable;
}

inline ShareableHandle export_block(Devices &devices, void *ptr) {
    Device &device = devices.with_block(ptr, [](Block &) {});
    const auto [home, foreign] = device.ledger.home_of(ptr);
    streampool_tensor_export_t exported{};
    if (foreign) {
        exported.slab = pointer(home.base);
    } else {
        const auto status = streampool_framework_export(device.source.device, ptr, &exported);
        TORCH_CHECK(status != STREAMPOOL_UNSUPPORTED || is_shareable(device.source.pool),
                    "streampool: the pool is not shareable; call streampool.install() before "
                    "its first use, and leave `shareable` unset");
        check(status);
    }
    if (!exported.slab) return {0, {exported.handle, sizeof exported.handle}};

    // Every release of PyTorch opens the driver's bare handle, with streampool or without.
    cudaIpcMemHandle_t legacy;
    C10_CUDA_CHECK(cudaIpcGetMemHandle(&legacy, exported.slab));
    const auto offset = static_cast<ptrdiff_t>(address(ptr) - address(exported.slab));
    return {offset, {legacy.reserved, sizeof legacy.reserved}};
}

// A slab: a pool's, a `MemPool`'s own, or that of a process on PyTorch's default allocator.
inline std::shared_ptr<void> import_legacy(const char *bytes) {
    cudaIpcMemHandle_t handle;
    std::memcpy(&handle, bytes, sizeof handle);
    void *ptr = nullptr;
    C10_CUDA_CHECK(cudaIpcOpenMemHandle(&ptr, handle, cudaIpcMemLazyEnablePeerAccess));
    return {ptr, [index = c10::cuda::current_device()](void *ptr) {
                if (Devices::forked) return;
                c10::cuda::CUDAGuard guard(index);
                C10_CUDA_CHECK_WARN(cudaIpcCloseMemHandle(ptr));
            }};
}

inline std::shared_ptr<void> import_block(Devices &devices, const std::string &bytes) {
    constexpr size_t legacy = sizeof(cudaIpcMemHandle_t);
    if (bytes.size() == legacy) return import_legacy(bytes.data());
    // PyTorch's allocator puts a version and a letter for the kind before the driver's handle.
    if (bytes.size() == 2 + legacy && bytes[1] == 'c') return import_legacy(bytes.data() + 2);
    TORCH_CHECK(bytes.size() < 2 || bytes[1] != 'e',
                "streampool cannot open a tensor from PyTorch's expandable segments; turn them off "
                "in the sender, or install streampool there too");

    Source &source = devices[c10::cuda::current_device()].source;
    void *ptr = nullptr;
    check(streampool_framework_open(source.device, bytes.data(), bytes.size(), &ptr));
    // An exporter takes a process that exits with closes under way for killed.
    static Devices &all = devices;
    [[maybe_unused]] static const int registered = std::atexit([] {
        all.for_each([](Device &device) { streampool_device_synchronize(device.source.device); });
    });
    return {ptr, [&source](void *ptr) { warn(streampool_share_close(source.no_queue, ptr)); }};
}

}  // namespace streampool_torch
