/* Gives cuStateVec's workspaces to streampool, and samples a state of two qubits. */

#include <stdio.h>

#include <custatevec.h>
#include <streampool_cuda.h>

int main(void) {
    const double amplitudes[8] = {[6] = 1}, random = 0.5; /* |11> */
    const int32_t qubits[] = {0, 1};
    custatevecHandle_t handle;
    custatevecSamplerDescriptor_t sampler;
    custatevecIndex_t sample;
    size_t workspace;
    void *state;

    custatevecDeviceMemHandler_t handler = {NULL, streampool_handler_alloc,
                                            streampool_handler_free, "streampool"};
    if (custatevecCreate(&handle) || custatevecSetDeviceMemHandler(handle, &handler)) return 1;

    if (streampool_cudaMallocAsync(&state, sizeof amplitudes, 0) ||
        cudaMemcpy(state, amplitudes, sizeof amplitudes, cudaMemcpyHostToDevice) ||
        custatevecSamplerCreate(handle, state, CUDA_C_64F, 2, &sampler, 1, &workspace) ||
        custatevecSamplerPreprocess(handle, sampler, NULL, 0) || /* no workspace of our own */
        custatevecSamplerSample(handle, sampler, &sample, qubits, 2, &random, 1,
                                CUSTATEVEC_SAMPLER_OUTPUT_RANDNUM_ORDER))
        return 1;
    printf("%d\n", (int)sample);
    return custatevecSamplerDestroy(sampler) || custatevecDestroy(handle);
}
