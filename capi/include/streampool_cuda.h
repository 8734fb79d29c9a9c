/* streampool for CUDA code: put `streampool_` before cudaMallocAsync and cudaFreeAsync.
 *
 * Blocks come from the default pool of the stream's device, and must be freed through streampool.
 * A failure does not reach cudaGetLastError; streampool_last_error() says what it was.
 */

#ifndef STREAMPOOL_CUDA_H
#define STREAMPOOL_CUDA_H

#include <cuda_runtime_api.h>

#include "streampool.h"

/** The CUDA error that is nearest to a status. */
static inline cudaError_t streampool_cuda_error(streampool_status_t status) {
    switch (status) {
    case STREAMPOOL_SUCCESS: return cudaSuccess;
    case STREAMPOOL_OUT_OF_MEMORY: return cudaErrorMemoryAllocation;
    case STREAMPOOL_CAPTURING: return cudaErrorStreamCaptureUnsupported;
    case STREAMPOOL_UNAVAILABLE: return cudaErrorNoDevice;
    case STREAMPOOL_UNSUPPORTED: return cudaErrorNotSupported;
    case STREAMPOOL_SHUT_DOWN: return cudaErrorCudartUnloading;
    case STREAMPOOL_FORKED: return cudaErrorInitializationError;
    case STREAMPOOL_DRIVER_ERROR:
    case STREAMPOOL_DEVICE_LOST:
    case STREAMPOOL_INTERNAL_ERROR: return cudaErrorUnknown;
    default: return cudaErrorInvalidValue;
    }
}

/** What `stream` means in this source file, for streampool's calls that take a native stream. */
static inline cudaStream_t streampool_cuda_stream(cudaStream_t stream) {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    return stream ? stream : cudaStreamPerThread;
#else
    return stream;
#endif
}

/** As cudaMallocAsync. */
static inline cudaError_t streampool_cudaMallocAsync(void **ptr, size_t size, cudaStream_t stream) {
    return streampool_cuda_error(streampool_cuda_alloc(ptr, size, streampool_cuda_stream(stream)));
}

/** As cudaFreeAsync. */
static inline cudaError_t streampool_cudaFreeAsync(void *ptr, cudaStream_t stream) {
    return streampool_cuda_error(streampool_cuda_free(ptr, streampool_cuda_stream(stream)));
}

#ifdef __cplusplus
template <class T>
static inline cudaError_t streampool_cudaMallocAsync(T **ptr, size_t size, cudaStream_t stream) {
    return streampool_cudaMallocAsync(static_cast<void **>(static_cast<void *>(ptr)), size, stream);
}
#endif

#endif /* STREAMPOOL_CUDA_H */
