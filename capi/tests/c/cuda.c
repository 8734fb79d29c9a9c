/* The CUDA runtime's streams, threads and graphs over streampool. Needs a GPU. */

#include <pthread.h>

#include "check.h"
#include "streampool_cuda.h"

#define CUDA(call) CHECK((call) == cudaSuccess)

static int gate[2];

static void CUDART_CB wait_at_gate(void *unused) { CHECK(read(gate[0], &unused, 1) == 1); }

static cudaStream_t new_stream(void) {
    cudaStream_t stream;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

static void a_held_stream_keeps_its_freed_block(void) {
    cudaStream_t held = new_stream(), other = new_stream();
    void *first, *second, *copy;
    open_backend();
    CHECK(pipe(gate) == 0);
    CUDA(streampool_cudaMallocAsync(&copy, MIB, held));
    CUDA(streampool_cudaMallocAsync(&first, MIB, held));
    CUDA(cudaMemsetAsync(first, 1, MIB, held));
    CUDA(cudaLaunchHostFunc(held, wait_at_gate, NULL));
    CUDA(cudaMemcpyAsync(copy, first, MIB, cudaMemcpyDeviceToDevice, held));
    CUDA(streampool_cudaFreeAsync(first, held));
    CUDA(cudaStreamDestroy(held));
    CUDA(streampool_cudaMallocAsync(&second, MIB, other));
    CUDA(cudaMemsetAsync(second, 2, MIB, other));
    CHECK(second != first && write(gate[1], "", 1) == 1);
    CUDA(cudaDeviceSynchronize());
    CHECK(byte_at(copy) == 1 && stats_of(pool).used == 2 * MIB);
}

static void *pair_with_no_context(void *stream) {
    void *ptr;
    CUDA(streampool_cudaMallocAsync(&ptr, MIB, stream));
    CUDA(cudaMemsetAsync(ptr, 1, MIB, stream));
    CUDA(streampool_cudaFreeAsync(ptr, stream));
    return NULL;
}

static void default_streams_of_new_threads(void) {
    cudaStream_t streams[] = {NULL, cudaStreamLegacy, cudaStreamPerThread};
    pthread_t thread;
    for (int at = 0; at < 3; at++) {
        CHECK(!pthread_create(&thread, NULL, pair_with_no_context, streams[at]));
        CHECK(!pthread_join(thread, NULL));
    }
    open_backend();
    CHECK(stats_of(pool).frees == 3);
}

static void errors_are_cudas(void) {
    void *ptr;
    CHECK(streampool_cudaMallocAsync(&ptr, (size_t)1 << 40, 0) == cudaErrorMemoryAllocation);
    CHECK(streampool_cudaFreeAsync(&ptr, 0) == cudaErrorInvalidValue);
    OK(streampool_handler_alloc(NULL, &ptr, MIB, 0));
    OK(streampool_handler_free(NULL, ptr, MIB, 0));
    CUDA(cudaGetLastError());
}

/* Captures a copy through a scratch block, and replays it after a trim. */
static void capture_and_replay(streampool_queue_t *on, cudaStream_t stream,
                               streampool_capture_t *announced) {
    void *result = alloc(pool, on, MIB);
    cudaGraphExec_t replay;
    cudaGraph_t graph;
    size_t released, nodes;
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    void *scratch = alloc(pool, on, 64 * MIB);
    CUDA(cudaMemsetAsync(scratch, 7, 64 * MIB, stream));
    CUDA(cudaMemcpyAsync(result, scratch, MIB, cudaMemcpyDeviceToDevice, stream));
    OK(streampool_free(on, scratch));
    CUDA(cudaStreamEndCapture(stream, &graph));
    if (announced) OK(streampool_capture_end(announced));
    CUDA(cudaGraphGetNodes(graph, NULL, &nodes));
    CUDA(cudaGraphInstantiate(&replay, graph, 0));
    OK(streampool_device_synchronize(device));
    OK(streampool_pool_trim(pool, 0, &released));
    CUDA(cudaGraphLaunch(replay, stream));
    CUDA(cudaStreamSynchronize(stream));
    CHECK(nodes == 2 && byte_at(result) == 7 && stats_of(pool).graph_owned == 64 * MIB);
}

static void a_capture_on_a_bare_stream(void) {
    cudaStream_t stream = new_stream();
    streampool_queue_t *bare;
    open_backend();
    OK(streampool_queue_bare(device, stream, &bare));
    capture_and_replay(bare, stream, NULL);
}

static void an_announced_capture(void) {
    streampool_graph_memory_t *memory;
    streampool_capture_t *capture;
    void *stream;
    open_backend();
    OK(streampool_queue_native(queue, &stream));
    OK(streampool_graph_memory_create(device, &memory));
    OK(streampool_capture_announce(memory, queue, &capture));
    capture_and_replay(queue, stream, capture);
    OK(streampool_graph_memory_release(memory, queue));
    OK(streampool_queue_synchronize(queue));
    CHECK(stats_of(pool).graph_owned == 0);
}

/* This one needs no GPU. */
static void the_null_stream_follows_the_compile_option(void) {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    CHECK(streampool_cuda_stream(NULL) == cudaStreamPerThread);
#else
    CHECK(streampool_cuda_stream(NULL) == NULL);
#endif
    CHECK(streampool_cuda_stream(cudaStreamLegacy) == cudaStreamLegacy);
}

MAIN(CASE(the_null_stream_follows_the_compile_option),
     CASE(a_held_stream_keeps_its_freed_block), CASE(default_streams_of_new_threads),
     CASE(errors_are_cudas), CASE(a_capture_on_a_bare_stream), CASE(an_announced_capture))
