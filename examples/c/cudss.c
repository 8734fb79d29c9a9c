/* Gives cuDSS's internal allocations to streampool, and solves a sparse system. */

#include <stdio.h>

#include <cudss.h>
#include <streampool_cuda.h>

static void *upload(const void *values, size_t size) {
    void *block = NULL;
    if (!streampool_cudaMallocAsync(&block, size, 0))
        cudaMemcpy(block, values, size, cudaMemcpyHostToDevice);
    return block;
}

int main(void) {
    /* [2 0; 0 4] x = [2; 8] */
    int starts[] = {0, 1, 2}, columns[] = {0, 1};
    double values[] = {2, 4}, sides[] = {2, 8}, answer[2];
    void *solution = upload(sides, sizeof sides);
    cudssHandle_t handle;
    cudssConfig_t config;
    cudssData_t data;
    cudssMatrix_t a, x, b;

    cudssDeviceMemHandler_t handler = {NULL, streampool_handler_alloc, streampool_handler_free,
                                       "streampool"};
    if (cudssCreate(&handle) || cudssSetDeviceMemHandler(handle, &handler)) return 1;

    if (cudssConfigCreate(&config) || cudssDataCreate(handle, &data) ||
        cudssMatrixCreateCsr(&a, 2, 2, 2, upload(starts, sizeof starts), NULL,
                             upload(columns, sizeof columns), upload(values, sizeof values),
                             CUDA_R_32I, CUDA_R_32I, CUDA_R_64F, CUDSS_MTYPE_GENERAL,
                             CUDSS_MVIEW_FULL, CUDSS_BASE_ZERO) ||
        cudssMatrixCreateDn(&b, 2, 1, 2, upload(sides, sizeof sides), CUDA_R_64F,
                            CUDSS_LAYOUT_COL_MAJOR) ||
        cudssMatrixCreateDn(&x, 2, 1, 2, solution, CUDA_R_64F, CUDSS_LAYOUT_COL_MAJOR) ||
        cudssExecute(handle, CUDSS_PHASE_ANALYSIS, config, data, a, x, b) ||
        cudssExecute(handle, CUDSS_PHASE_FACTORIZATION, config, data, a, x, b) ||
        cudssExecute(handle, CUDSS_PHASE_SOLVE, config, data, a, x, b) ||
        cudaMemcpy(answer, solution, sizeof answer, cudaMemcpyDeviceToHost))
        return 1;
    printf("%g %g\n", answer[0], answer[1]);
    return cudssDataDestroy(handle, data) || cudssDestroy(handle);
}
