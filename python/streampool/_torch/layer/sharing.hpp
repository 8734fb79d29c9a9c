// Tensors for other processes. PyTorch orders each hand-over, and counts who still has a tensor.
#pragma once

#include <cstring>

#include "devices.hpp"

namespace streampool_torch {

template <class Handle>
std::string to_bytes(const Handle &handle) {
    return {reinterpret_cast<const char *>(&handle), sizeof handle};
}

template <class Handle>
std::optional<Handle> from_bytes(const std::string &bytes) {
    if (bytes.size() != sizeof(Handle)) return std::nullopt;
    Handle handle;
    std::memcpy(&handle, bytes.data(), sizeof handle);
    return handle;
}

inline ShareableHandle export_block(Devices &devices, void *ptr) {
    Device &device = devices.with_block(ptr, [](Block &) {});
    const auto [home, foreign] = device.ledger.home_of(ptr);
    const auto make = [&, base = pointer(home.base), foreign = foreign] {
        if (foreign) {
            cudaIpcMemHandle_t legacy;
            C10_CUDA_CHECK(cudaIpcGetMemHandle(&legacy, base));
            return to_bytes(legacy);
        }
        streampool_share_handle_t handle;
        const auto status = device.source.with_user(
            c10::cuda::getCurrentCUDAStream(device.source.index),
            [&](const auto *queue) { return streampool_share_export(queue, base, &handle); });
        TORCH_CHECK(status != STREAMPOOL_UNSUPPORTED,
                    "streampool: the pool is not shareable; call streampool.install() before "
                    "its first use, and leave `shareable` unset");
        check(status);
        return to_bytes(handle);
    };
    const auto offset = static_cast<ptrdiff_t>(address(ptr) - home.base);
    return {offset, device.ledger.handle_of(home.base, make)};
}

// Memory from `cudaMalloc`: a `MemPool`'s own, or that of a process on PyTorch's default allocator.
inline std::shared_ptr<void> import_legacy(cudaIpcMemHandle_t handle) {
    void *ptr = nullptr;
    C10_CUDA_CHECK(cudaIpcOpenMemHandle(&ptr, handle, cudaIpcMemLazyEnablePeerAccess));
    return {ptr, [index = c10::cuda::current_device()](void *ptr) {
                if (Devices::forked) return;
                c10::cuda::CUDAGuard guard(index);
                C10_CUDA_CHECK_WARN(cudaIpcCloseMemHandle(ptr));
            }};
}

inline std::shared_ptr<void> import_block(Devices &devices, const std::string &bytes) {
    // PyTorch's allocator puts a version and a letter for the kind before the driver's handle.
    const bool native = bytes.size() == 2 + sizeof(cudaIpcMemHandle_t) && bytes[1] == 'c';
    if (const auto legacy = from_bytes<cudaIpcMemHandle_t>(bytes.substr(native ? 2 : 0))) {
        return import_legacy(*legacy);
    }
    const auto handle = from_bytes<streampool_share_handle_t>(bytes);
    TORCH_CHECK(handle, "streampool cannot open this tensor; install it in the sender too");

    Source &source = devices[c10::cuda::current_device()].source;
    void *ptr = nullptr;
    check(source.with_user(c10::cuda::getCurrentCUDAStream(source.index), [&](const auto *queue) {
        return streampool_share_open(queue, &*handle, &ptr);
    }));
    // An exporter takes a process that exits with closes under way for killed.
    static Devices &all = devices;
    [[maybe_unused]] static const int registered = std::atexit([] {
        all.for_each([](Device &device) { streampool_device_synchronize(device.source.device); });
    });
    return {ptr, [&source](void *ptr) { warn(streampool_share_close(source.no_queue, ptr)); }};
}

}  // namespace streampool_torch
