/* The driver's functions, found in any of the three ways that programs find them. */

#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)

#define FUNCTIONS(X)                                                                               \
    X(cuMemcpyAsync)                                                                               \
    X(cuInit) X(cuDeviceGetCount) X(cuDeviceCanAccessPeer) X(cuDevicePrimaryCtxRetain)             \
    X(cuDevicePrimaryCtxReset) X(cuCtxSetCurrent) X(cuCtxEnablePeerAccess) X(cuStreamCreate)       \
    X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamQuery) X(cuStreamWaitValue32)              \
    X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuGraphInstantiateWithFlags) X(cuGraphLaunch)  \
    X(cuGraphDestroy) X(cuGraphExecDestroy) X(cuGraphGetNodes) X(cuCtxDestroy) X(cuMemAlloc)       \
    X(cuMemAllocPitch) X(cuMemAllocManaged) X(cuMemFree) X(cuMemHostAlloc) X(cuMemAllocHost)       \
    X(cuMemFreeHost) X(cuMemHostGetFlags) X(cuMemHostUnregister) X(cuMemAllocAsync)                \
    X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync) X(cuMemGetInfo) X(cuMemGetAddressRange)           \
    X(cuPointerGetAttribute) X(cuPointerGetAttributes) X(cuPointerSetAttribute)                    \
    X(cuMemRetainAllocationHandle) X(cuMemsetD8Async) X(cuMemcpyDtoH) X(cuDeviceGetDefaultMemPool) \
    X(cuDeviceSetMemPool) X(cuMemPoolCreate) X(cuMemPoolDestroy) X(cuMemPoolGetAttribute)          \
    X(cuMemPoolSetAttribute) X(cuMemPoolSetAccess) X(cuMemPoolTrimTo) X(cuIpcGetMemHandle)         \
    X(cuIpcOpenMemHandle) X(cuIpcCloseMemHandle)

/* `cuda.h` turns a plain name into that of its newest version, unless it is quoted first. */
#define QUOTE(name) #name
#define SYMBOL(name) QUOTE(name)

#define MEMBER(name) __typeof__(name) *name;
static struct {
    FUNCTIONS(MEMBER)
} cu;

/* CUDA 13's header declares only a later version. */
CUresult cuCtxCreate_v2(CUcontext *, unsigned, CUdevice);

#define OK(call)                                                                                   \
    do {                                                                                           \
        int failure = (call);                                                                      \
        if (failure) {                                                                             \
            fprintf(stderr, "%s:%d: %s gave %d\n", __FILE__, __LINE__, #call, failure);            \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

/* `way` is `linked`, `dlsym`, `runtime` or `per-thread`. The last two go as the CUDA runtime does,
 * which asks cuGetProcAddress for itself and then for the rest. Returns device 0's context. */
static CUcontext start(const char *way) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    __typeof__(cuGetProcAddress) *find;
    *(void **)&find = dlsym(library, "cuGetProcAddress_v2");
    OK(find("cuGetProcAddress", (void **)&find, 12000, 0, NULL));
    cuuint64_t flags = strcmp(way, "per-thread") ? 0 : CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
#define FIND(name)                                                                                 \
    if (!strcmp(way, "linked"))                                                                    \
        cu.name = name;                                                                            \
    else if (!strcmp(way, "dlsym"))                                                                \
        *(void **)&cu.name = dlsym(library, SYMBOL(name));                                         \
    else                                                                                           \
        OK(find(#name, (void **)&cu.name, 12000, flags, NULL));
    FUNCTIONS(FIND)

    CUcontext context;
    OK(cu.cuInit(0));
    OK(cu.cuDevicePrimaryCtxRetain(&context, 0));
    OK(cu.cuCtxSetCurrent(context));
    return context;
}
