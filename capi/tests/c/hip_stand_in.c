/* Enough of HIP's ABI for two devices on malloc. It starts slowly, shuts down at exit, and aborts
 * on a call in a forked child. A stream's work is done at once, unless the stream is held. */

#define _POSIX_C_SOURCE 200809L

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { DEINITIALIZED = 4, INVALID_HANDLE = 400, NOT_READY = 600, NOT_SUPPORTED = 801 };

typedef struct { int device, held; } stream_t;
typedef struct { int device, held; } event_t;

static __thread int current;
static pid_t owner;
static int gone;

static void shut_down(void) { gone = 1; }

static int enter(void) {
    if (owner == 0) {
        owner = getpid();
        atexit(shut_down);
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    }
    if (owner != getpid()) abort();
    return gone;
}

/* The null and per-thread streams are the current device's. */
static stream_t look(stream_t *stream) {
    return (uintptr_t)stream > 2 ? *stream : (stream_t){current, 0};
}

void stand_in_hold(stream_t *stream) { stream->held = 1; }

#pragma GCC diagnostic ignored "-Wunused-parameter"
#define API(name, parameters, ...)                                                                 \
    int name parameters {                                                                          \
        if (enter()) return DEINITIALIZED;                                                         \
        __VA_ARGS__;                                                                               \
        return 0;                                                                                  \
    }
#define LACKS(name) API(name, (void), return NOT_SUPPORTED)

const char *hipGetErrorName(int status) { return "an error of the stand-in"; }
API(hipRuntimeGetVersion, (int *version), *version = 70100000)
API(hipGetLastError, (void), )
API(hipGetDeviceCount, (int *count), *count = 2)
API(hipGetDevice, (int *device), *device = current)
API(hipSetDevice, (int device), current = device)
API(hipDeviceGetName, (char *name), strcpy(name, "stand-in"))
API(hipDeviceTotalMem, (size_t *bytes), *bytes = 1 << 30)
API(hipDeviceGetUuid, (char *uuid), memset(uuid, 0, 16))
API(hipDeviceGetAttribute, (int *value), *value = 0)
API(hipDeviceSynchronize, (void), )
API(hipThreadExchangeStreamCaptureMode, (void), )
API(hipMemGetInfo, (size_t *available, size_t *total), *available = *total = 1 << 30)
API(hipMalloc, (void **ptr, size_t size),
    if (size > 1 << 30 || posix_memalign(ptr, 256, size)) return 2)
API(hipFree, (void *ptr), free(ptr))
API(hipMemsetAsync, (void *dst, int byte, size_t size), memset(dst, byte, size))
API(hipMemcpyAsync, (void *dst, const void *src, size_t size), memcpy(dst, src, size))
API(hipStreamCreateWithFlags, (stream_t **made), *made = malloc(sizeof **made); **made = look(0))
API(hipStreamDestroy, (stream_t *stream), )
API(hipStreamGetDevice, (stream_t *stream, int *device), *device = look(stream).device)
API(hipStreamGetId, (stream_t *stream, uint64_t *id), *id = (uintptr_t)stream)
API(hipStreamGetCaptureInfo_v2, (stream_t *stream, unsigned *status), *status = 0)
API(hipStreamQuery, (stream_t *stream), if (look(stream).held) return NOT_READY)
API(hipStreamSynchronize, (stream_t *stream), )
API(hipStreamWaitEvent, (stream_t *stream, event_t *event), if (event->held) stream->held = 1)
API(hipEventCreateWithFlags, (event_t **made),
    *made = calloc(1, sizeof **made); (*made)->device = current)
API(hipEventDestroy, (event_t *event), free(event))
API(hipEventQuery, (event_t *event), if (event->held) return NOT_READY)
API(hipEventSynchronize, (event_t *event), if (event->held) abort())
API(hipEventRecord, (event_t *event, stream_t *stream),
    if (event->device != look(stream).device) return INVALID_HANDLE;
    event->held = look(stream).held)

LACKS(hipDevicePrimaryCtxRetain) LACKS(hipDeviceCanAccessPeer) LACKS(hipDeviceEnablePeerAccess)
LACKS(hipHostMalloc) LACKS(hipMallocManaged) LACKS(hipHostFree) LACKS(hipPointerGetAttributes)
LACKS(hipMemGetAddressRange) LACKS(hipMemAdvise) LACKS(hipMemPrefetchAsync)
LACKS(hipMemGetAllocationGranularity) LACKS(hipMemAddressReserve) LACKS(hipMemAddressFree)
LACKS(hipMemCreate) LACKS(hipMemRelease) LACKS(hipMemMap) LACKS(hipMemSetAccess) LACKS(hipMemUnmap)
LACKS(hipUserObjectCreate) LACKS(hipUserObjectRelease) LACKS(hipGraphRetainUserObject)
LACKS(hipIpcCloseMemHandle) LACKS(hipIpcGetMemHandle) LACKS(hipIpcOpenMemHandle)
LACKS(hipStreamWriteValue64) LACKS(hipStreamWaitValue64)
LACKS(hipLaunchHostFunc) LACKS(hipMemExportToShareableHandle) LACKS(hipMemImportFromShareableHandle)
