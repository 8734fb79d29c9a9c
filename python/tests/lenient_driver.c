/* What XLA needs before it allocates, beyond the CUDA rig: here answered with no checks. Built with
 * RUNTIME, it is the CUDA runtime and NVML instead, which refuse the rig or need a real GPU. */

#include <string.h>

#ifdef RUNTIME

int nvmlInit_v2(void) { return 0; }
int nvmlInit(void) { return 0; }
int cudaRuntimeGetVersion(int *version) { return *version = 13000, 0; }
int cudaDriverGetVersion(int *version) { return *version = 13000, 0; }
int cudaGetLastError(void) { return 0; }
int cudaPeekAtLastError(void) { return 0; }
int cudaGetDeviceCount(int *count) { return *count = 1, 0; }

#else

int cuStreamCreate(void *, unsigned);
int cuStreamSynchronize(void *);
int cuMemcpyAsync(void *, void *, size_t, void *);

/* An H100's, by the numbers in `cuda.h`. Any other capability is present. */
int cuDeviceGetAttribute(int *value, int attribute) {
    static const int KNOWN[][2] = {{1, 1024}, {10, 32}, {16, 132}, {18, 0},
                                   {39, 2048}, {75, 9}, {76, 0},   {128, 0}};
    *value = 1;
    for (size_t i = 0; i < sizeof KNOWN / sizeof *KNOWN; i++)
        if (KNOWN[i][0] == attribute) *value = KNOWN[i][1];
    return 0;
}

int cuDeviceGetPCIBusId(char *id) { return strcpy(id, "0000:01:00.0"), 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) { return *flags = *active = 0; }
int cuDevicePrimaryCtxRelease_v2(void) { return 0; }
int cuGetErrorString(int status, const char **text) { return *text = "", 0; }
int cuCtxGetStreamPriorityRange(int *least, int *greatest) { return *least = *greatest = 0; }
int cuStreamCreateWithPriority(void *stream, unsigned flags) { return cuStreamCreate(stream, flags); }

int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
    int status = cuStreamSynchronize(stream);
    function(data);
    return status;
}

int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size, void *stream) {
    return cuMemcpyAsync(to, from, size, stream);
}

int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, void *stream) {
    return cuMemcpyAsync(to, from, size, stream);
}

#endif
