/* A CUDA program that has adopted streampool. Only the two marked calls have changed. */

#include <stdio.h>

#include <streampool_cuda.h>

int main(void) {
    cudaStream_t stream;
    unsigned char first;
#ifdef __cplusplus
    unsigned char *block;
#else
    void *block;
#endif
    if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) ||
        streampool_cudaMallocAsync(&block, 1 << 20, stream) || /* was cudaMallocAsync */
        cudaMemsetAsync(block, 42, 1 << 20, stream) ||
        cudaMemcpyAsync(&first, block, 1, cudaMemcpyDeviceToHost, stream) ||
        streampool_cudaFreeAsync(block, stream) || /* was cudaFreeAsync */
        cudaStreamSynchronize(stream)) {
        fprintf(stderr, "a CUDA call failed. %s\n", streampool_last_error());
        return 1;
    }
    printf("%d\n", first);
    return 0;
}
