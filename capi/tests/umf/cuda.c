/* Both ways over UMF's CUDA provider. Needs an NVIDIA GPU. */

#include "provider.h"

#include <time.h>

#include <cuda.h>
#include <umf/providers/provider_cuda.h>

#define SIZE (4 * MIB)

static CUstream busy;

static void CUDA_CB pause_a_while(void *unused) {
    nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
}

/* Sets a block to `byte`, well after the host has moved on. */
static void write_late(void *block, int byte) {
    OK(cuLaunchHostFunc(busy, pause_a_while, NULL));
    OK(cuMemsetD8Async((CUdeviceptr)block, byte, SIZE, busy));
}

static bool holds(void *block, int byte) {
    static char copy[SIZE];
    OK(cuCtxSynchronize());
    OK(cuMemcpyDtoH(copy, (CUdeviceptr)block, SIZE));
    return all_are(copy, byte, SIZE);
}

static void as_pool(streampool_device_t *gpu, umf_memory_provider_handle_t provider) {
    umf_memory_pool_handle_t pool, found;
    EXPECT(umfPoolCreate(streampool_umf_pool_ops(), provider, NULL, 0, &pool) ==
           UMF_RESULT_ERROR_INVALID_ARGUMENT);
    streampool_umf_params_t params = {.struct_size = sizeof params, .device = gpu};
    OK(umfPoolCreate(streampool_umf_pool_ops(), provider, &params, 0, &pool));

    void *block = umfPoolAlignedMalloc(pool, SIZE, 4 * MIB);
    EXPECT(block && (uintptr_t)block % (4 * MIB) == 0);
    EXPECT(umfPoolByPtr(block, &found) == 0 && found == pool);
    write_late(block, 1);
    EXPECT((block = umfPoolRealloc(pool, block, 2 * SIZE)) && holds(block, 1));

    /* The free does not wait for the write, and nothing that is handed out meanwhile sees it. */
    write_late(block, 2);
    OK(umfFree(block));
    EXPECT(cuStreamQuery(busy) == CUDA_ERROR_NOT_READY);
    void *zeroed[8];
    for (int i = 0; i < 8; i++) EXPECT((zeroed[i] = umfPoolCalloc(pool, SIZE, 1)));
    for (int i = 0; i < 8; i++) EXPECT(holds(zeroed[i], 0) && umfFree(zeroed[i]) == 0);
    OK(umfPoolDestroy(pool));
}

static void as_provider(streampool_device_t *gpu, umf_memory_provider_handle_t provider) {
    streampool_pool_options_t options = {.struct_size = sizeof options, .limit = SIZE};
    streampool_pool_t *pool;
    CUstream other;
    void *first, *second;
    OK(cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
    OK(streampool_pool_create_umf(gpu, provider, &options, &pool));
    OK(streampool_alloc_bare(pool, busy, SIZE, 0, &first));
    write_late(first, 1);
    OK(streampool_free_bare(gpu, busy, first));
    OK(streampool_alloc_bare(pool, other, SIZE, 0, &second));
    OK(cuMemsetD8Async((CUdeviceptr)second, 2, SIZE, other));
    EXPECT(second == first && cuStreamQuery(busy) == CUDA_ERROR_NOT_READY && holds(second, 2));
    OK(streampool_free_bare(gpu, other, second));
    OK(streampool_pool_destroy(pool));
    OK(streampool_device_synchronize(gpu));
    size_t size;
    EXPECT(cuMemGetAddressRange(NULL, &size, (CUdeviceptr)second) == CUDA_ERROR_NOT_FOUND);
}

int main(void) {
    streampool_device_t *gpu;
    CUcontext context;
    OK(streampool_device_get("cuda", 0, &gpu));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuStreamCreate(&busy, CU_STREAM_NON_BLOCKING));

    umf_cuda_memory_provider_params_handle_t cuda;
    umf_memory_provider_handle_t provider;
    OK(umfCUDAMemoryProviderParamsCreate(&cuda));
    OK(umfCUDAMemoryProviderParamsSetContext(cuda, context));
    OK(umfCUDAMemoryProviderParamsSetDevice(cuda, 0));
    OK(umfCUDAMemoryProviderParamsSetMemoryType(cuda, UMF_MEMORY_TYPE_DEVICE));
    OK(umfMemoryProviderCreate(umfCUDAMemoryProviderOps(), cuda, &provider));
    OK(umfCUDAMemoryProviderParamsDestroy(cuda));

    as_pool(gpu, provider);
    as_provider(gpu, provider);
    OK(umfMemoryProviderDestroy(provider));
    return 0;
}
