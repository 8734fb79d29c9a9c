/* streampool for HIP code: put `streampool_` before hipMallocAsync and hipFreeAsync.
 *
 * Blocks come from the default pool of the stream's device, and must be freed through streampool.
 * A failure does not reach hipGetLastError; streampool_last_error() says what it was.
 */

#ifndef STREAMPOOL_HIP_H
#define STREAMPOOL_HIP_H

#include <hip/hip_runtime_api.h>

#include "streampool.h"

/** The HIP error that is nearest to a status. */
static inline hipError_t streampool_hip_error(streampool_status_t status) {
    switch (status) {
    case STREAMPOOL_SUCCESS: return hipSuccess;
    case STREAMPOOL_OUT_OF_MEMORY: return hipErrorOutOfMemory;
    case STREAMPOOL_CAPTURING: return hipErrorStreamCaptureUnsupported;
    case STREAMPOOL_UNAVAILABLE: return hipErrorNoDevice;
    case STREAMPOOL_UNSUPPORTED: return hipErrorNotSupported;
    case STREAMPOOL_SHUT_DOWN: return hipErrorDeinitialized;
    case STREAMPOOL_FORKED: return hipErrorNotInitialized;
    case STREAMPOOL_DRIVER_ERROR:
    case STREAMPOOL_DEVICE_LOST:
    case STREAMPOOL_INTERNAL_ERROR: return hipErrorUnknown;
    default: return hipErrorInvalidValue;
    }
}

/** What `stream` means in this source file, for streampool's calls that take a native stream. */
static inline hipStream_t streampool_hip_stream(hipStream_t stream) {
#ifdef HIP_API_PER_THREAD_DEFAULT_STREAM
    return stream ? stream : hipStreamPerThread;
#else
    return stream;
#endif
}

/** As hipMallocAsync. */
static inline hipError_t streampool_hipMallocAsync(void **ptr, size_t size, hipStream_t stream) {
    return streampool_hip_error(streampool_hip_alloc(ptr, size, streampool_hip_stream(stream)));
}

/** As hipFreeAsync. */
static inline hipError_t streampool_hipFreeAsync(void *ptr, hipStream_t stream) {
    return streampool_hip_error(streampool_hip_free(ptr, streampool_hip_stream(stream)));
}

#ifdef __cplusplus
template <class T>
static inline hipError_t streampool_hipMallocAsync(T **ptr, size_t size, hipStream_t stream) {
    return streampool_hipMallocAsync(static_cast<void **>(static_cast<void *>(ptr)), size, stream);
}
#endif

#endif /* STREAMPOOL_HIP_H */
