// The few calls of CUDA's runtime that c10 makes for the layer's test: one device, and no work.

#include <cuda_runtime_api.h>

#include <cstring>

extern "C" {

cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *) { return cudaSuccess; }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    return *free = *total = size_t{80} << 30, cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *device, int) {
    return *device = {}, device->totalGlobalMem = size_t{80} << 30, cudaSuccess;
}

// There is one process, so a handle is just the address.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *ptr) {
    return *handle = {}, std::memcpy(handle, &ptr, sizeof ptr), cudaSuccess;
}
cudaError_t cudaIpcOpenMemHandle(void **ptr, cudaIpcMemHandle_t handle, unsigned) {
    return std::memcpy(ptr, &handle, sizeof *ptr), cudaSuccess;
}
cudaError_t cudaIpcCloseMemHandle(void *) { return cudaSuccess; }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    return *least = 0, *greatest = -1, cudaSuccess;
}
}
