/* A HIP program that has adopted streampool. Only the two marked calls have changed. */

#include <stdio.h>

#include <streampool_hip.h>

int main(void) {
    hipStream_t stream;
    unsigned char first;
#ifdef __cplusplus
    unsigned char *block;
#else
    void *block;
#endif
    if (hipStreamCreateWithFlags(&stream, hipStreamNonBlocking) ||
        streampool_hipMallocAsync(&block, 1 << 20, stream) || /* was hipMallocAsync */
        hipMemsetAsync(block, 42, 1 << 20, stream) ||
        hipMemcpyAsync(&first, block, 1, hipMemcpyDeviceToHost, stream) ||
        streampool_hipFreeAsync(block, stream) || /* was hipFreeAsync */
        hipStreamSynchronize(stream)) {
        fprintf(stderr, "a HIP call failed. %s\n", streampool_last_error());
        return 1;
    }
    printf("%d\n", first);
    return 0;
}
