// A CUDA program with the bug that its argument names, for `capi/tests/sanitizer`.

#include <cstdlib>
#include <iostream>
#include <string>

#include <streampool_cuda.h>

constexpr int count = 250;

__global__ void set(float *values, int length) {
    if (threadIdx.x < length) values[threadIdx.x] = 1;
}

static void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    std::cerr << cudaGetErrorName(status) << ' ' << streampool_last_error() << '\n';
    std::exit(1);
}

static float *use_and_free(cudaStream_t stream, int length) {
    float *values;
    check(streampool_cudaMallocAsync(&values, count * sizeof(float), stream));
    set<<<1, 256, 0, stream>>>(values, length);
    check(streampool_cudaFreeAsync(values, stream));
    return values;
}

int main(int argc, char **argv) {
    const std::string bug = argc > 1 ? argv[1] : "none";
    cudaStream_t stream;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    float *freed = use_and_free(stream, bug == "overrun" ? count + 1 : count);
    if (bug == "use-after-free") set<<<1, 256, 0, stream>>>(freed, count);
    if (bug == "read-after-free") {
        float first;
        check(cudaMemcpyAsync(&first, freed, sizeof first, cudaMemcpyDeviceToHost, stream));
        check(cudaStreamSynchronize(stream));
        std::cout << "read " << (first == first ? "a number" : "NaN") << '\n';
    }
    if (bug == "none") {
        // Neither mode may end a capture in error, or spoil its replays.
        cudaGraph_t graph;
        cudaGraphExec_t executable;
        check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        use_and_free(stream, count);
        check(cudaStreamEndCapture(stream, &graph));
        check(cudaGraphInstantiate(&executable, graph, 0));
        for (int replay = 0; replay < 2; replay++) check(cudaGraphLaunch(executable, stream));
        use_and_free(stream, count);
    }
    check(cudaStreamSynchronize(stream));
    std::cout << "finished\n";
}
