/* Puts questions to the driver, and prints its answers, which `streampool exec` must not change.
 *
 *   questions WAY      see driver.h
 */

#include "driver.h"

#include <pthread.h>
#include <stdint.h>
#include <unistd.h>

#define ASK(question, answer) printf("%s: %lld\n", question, (long long)(answer))

static CUcontext primary;
static CUstream stream;

static CUdeviceptr plain(size_t size) {
    CUdeviceptr ptr;
    OK(cu.cuMemAlloc(&ptr, size));
    return ptr;
}

static CUdeviceptr ordered(size_t size, CUstream on) {
    CUdeviceptr ptr;
    OK(cu.cuMemAllocAsync(&ptr, size, on));
    return ptr;
}

static CUstream new_stream(void) {
    CUstream made;
    OK(cu.cuStreamCreate(&made, CU_STREAM_NON_BLOCKING));
    return made;
}

/* These give a failure as its status, negated. */
static long long attribute(CUpointer_attribute name, CUdeviceptr ptr) {
    long long value = 0;
    CUresult status = cu.cuPointerGetAttribute(&value, name, ptr);
    return status ? -(long long)status : value;
}
#define ATTRIBUTE(name, ptr) attribute(CU_POINTER_ATTRIBUTE_##name, (CUdeviceptr)(ptr))

static long long range_size(CUdeviceptr ptr) {
    size_t size;
    CUresult status = cu.cuMemGetAddressRange(NULL, &size, ptr);
    return status ? -(long long)status : (long long)size;
}

static cuuint64_t figure(CUmemoryPool pool, CUmemPool_attribute name) {
    cuuint64_t value;
    OK(cu.cuMemPoolGetAttribute(pool, name, &value));
    return value;
}
#define FIGURE(pool, name) figure(pool, CU_MEMPOOL_ATTR_##name)

static size_t free_memory(void) {
    size_t free, total;
    OK(cu.cuMemGetInfo(&free, &total));
    return free;
}

/* The driver takes a little for itself at any time. */
static long long in_quarter_gibs(long long bytes) { return (bytes + 128 * MIB) / (256 * MIB); }

static int byte_at(CUdeviceptr ptr) {
    unsigned char byte;
    OK(cu.cuMemcpyDtoH(&byte, ptr, 1));
    return byte;
}

static int keeps(CUdeviceptr ptr, size_t size, int byte, CUstream on) {
    OK(cu.cuMemsetD8Async(ptr, byte, size, on));
    OK(cu.cuStreamSynchronize(on));
    return byte_at(ptr) == byte && byte_at(ptr + size - 1) == byte;
}

static void plain_blocks(void) {
    size_t size = 5 * MIB + 100, pitch;
    CUdeviceptr small = plain(100), ptr = plain(size), other = 0;
    ASK("blocks are aligned to 512 bytes", small % 512 == 0 && ptr % 512 == 0);
    ASK("a block keeps its bytes", keeps(ptr, size, 7, stream));
    ASK("no bytes", cu.cuMemAlloc(&other, 0));
    ASK("more than the device has", cu.cuMemAlloc(&other, (size_t)1 << 42));
    ASK("freeing null", cu.cuMemFree(0));
    ASK("freeing the middle of a block", cu.cuMemFree(ptr + 512));
    ASK("freeing a device block as pinned", cu.cuMemFreeHost((void *)ptr));

    OK(cu.cuMemGetAddressRange(&other, NULL, ptr + 4 * MIB));
    ASK("a range starts at its block", other == ptr);
    ASK("the size of a range", range_size(ptr + size - 1));
    ASK("the size of a small range", range_size(small));
    ASK("the range start attribute", ATTRIBUTE(RANGE_START_ADDR, ptr + 3 * MIB) == (long long)ptr);
    ASK("the range size attribute", ATTRIBUTE(RANGE_SIZE, ptr + 1));
    ASK("the context attribute", ATTRIBUTE(CONTEXT, ptr) == (long long)primary);
    ASK("the memory type", ATTRIBUTE(MEMORY_TYPE, ptr));
    ASK("the device ordinal", ATTRIBUTE(DEVICE_ORDINAL, ptr));
    ASK("it is managed", ATTRIBUTE(IS_MANAGED, ptr));
    ASK("it suits legacy IPC", ATTRIBUTE(IS_LEGACY_CUDA_IPC_CAPABLE, ptr));
    ASK("it has a pool", ATTRIBUTE(MEMPOOL_HANDLE, ptr) > 0);
    long long id = ATTRIBUTE(BUFFER_ID, small);
    ASK("a block has one id", id > 0 && id == ATTRIBUTE(BUFFER_ID, small + 99));
    ASK("two blocks have two", id != ATTRIBUTE(BUFFER_ID, ptr));
    unsigned on = 1;
    ASK("setting SYNC_MEMOPS", cu.cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, small));
    ASK("SYNC_MEMOPS is set", ATTRIBUTE(SYNC_MEMOPS, small));
    CUmemGenericAllocationHandle page;
    ASK("retaining its page", cu.cuMemRetainAllocationHandle(&page, (void *)ptr));

    CUcontext context = NULL;
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *values[] = {&context, &pitch};
    OK(cu.cuPointerGetAttributes(2, names, values, ptr + 9));
    ASK("several attributes at once", context == primary && pitch == size);

    OK(cu.cuMemFree(ptr));
    ASK("freeing twice", cu.cuMemFree(ptr));
    ASK("the range of a freed block", range_size(ptr + 4 * MIB));
    ASK("the type of a freed block", ATTRIBUTE(MEMORY_TYPE, ptr + 4 * MIB));
    OK(cu.cuMemFree(small));
    small = plain(100);
    ASK("the next block has a new id", id != ATTRIBUTE(BUFFER_ID, small));
    ASK("the next block has SYNC_MEMOPS", ATTRIBUTE(SYNC_MEMOPS, small));
    ASK("freeing it on a stream", cu.cuMemFreeAsync(small, stream));

    OK(cu.cuMemAllocPitch(&ptr, &pitch, 1000, 300, 4));
    ASK("a pitch", pitch);
    ASK("the size of a pitched block", range_size(ptr));
    ASK("an element of 3 bytes", cu.cuMemAllocPitch(&other, &pitch, 1000, 300, 3));
    OK(cu.cuMemFree(ptr));

    OK(cu.cuMemAllocManaged(&ptr, MIB, CU_MEM_ATTACH_GLOBAL));
    ASK("managed memory is managed", ATTRIBUTE(IS_MANAGED, ptr));
    ASK("freeing managed memory", cu.cuMemFree(ptr));
    ASK("the type of the stack", ATTRIBUTE(MEMORY_TYPE, &ptr));

    OK(cu.cuCtxSetCurrent(NULL));
    ASK("allocating with no context", cu.cuMemAlloc(&other, 1));
    OK(cu.cuCtxSetCurrent(primary));
}

static void free_bytes(void) {
    size_t before = free_memory();
    CUdeviceptr ptr = plain(512 * MIB);
    ASK("free memory falls by", in_quarter_gibs(before - free_memory()));
    OK(cu.cuMemFree(ptr));
    ASK("and stays lower by", in_quarter_gibs(before - free_memory()));

    /* A pool with a handle type stays the driver's, which must get what has been freed. */
    size_t most = before / 10 * 6;
    OK(cu.cuMemFree(plain(most)));
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemoryPool pool;
    OK(cu.cuMemPoolCreate(&pool, &properties));
    ASK("an exportable pool gets freed memory", cu.cuMemAllocFromPoolAsync(&ptr, most, pool, stream));
    ASK("and counts it", FIGURE(pool, USED_MEM_CURRENT) >= most);
    OK(cu.cuMemFreeAsync(ptr, stream));
    OK(cu.cuStreamSynchronize(stream));
    OK(cu.cuMemPoolDestroy(pool));
}

static void pinned_blocks(void) {
    char *ptr, *other;
    unsigned flags;
    OK(cu.cuMemHostAlloc((void **)&ptr, 3 * MIB, CU_MEMHOSTALLOC_PORTABLE));
    ASK("pinned memory starts a page", (uintptr_t)ptr % 4096 == 0);
    ASK("its type", ATTRIBUTE(MEMORY_TYPE, ptr));
    ASK("its range", ATTRIBUTE(RANGE_SIZE, ptr + MIB));
    ASK("its context", ATTRIBUTE(CONTEXT, ptr) == (long long)primary);
    OK(cu.cuMemHostGetFlags(&flags, ptr));
    ASK("its flags", flags);
    ASK("unregistering it fails", cu.cuMemHostUnregister(ptr) != CUDA_SUCCESS);
    OK(cu.cuMemsetD8Async((CUdeviceptr)ptr, 5, 3 * MIB, stream));
    OK(cu.cuStreamSynchronize(stream));
    ASK("the device writes to it", ptr[3 * MIB - 1]);
    ASK("freeing it", cu.cuMemFreeHost(ptr));
    ASK("freeing it again", cu.cuMemFreeHost(ptr));

    OK(cu.cuMemAllocHost((void **)&ptr, 100));
    OK(cu.cuMemHostGetFlags(&flags, ptr));
    ASK("the flags of plain pinned memory", flags);
    OK(cu.cuMemHostAlloc((void **)&other, 100, CU_MEMHOSTALLOC_WRITECOMBINED));
    OK(cu.cuMemHostGetFlags(&flags, other));
    ASK("the flags of write-combined memory", flags);
    OK(cu.cuMemFreeHost(ptr));
    OK(cu.cuMemFreeHost(other));
}

/* A stream that waits for the word is busy until the word is set. */
static unsigned *word;

static void hold(void) {
    *word = 0;
    OK(cu.cuStreamWaitValue32(stream, (CUdeviceptr)word, 1, CU_STREAM_WAIT_VALUE_GEQ));
}

static void *let_go(void *later) {
    usleep(later ? 50000 : 0);
    __atomic_store_n(word, 1, __ATOMIC_SEQ_CST);
    return NULL;
}

static int waits(CUdeviceptr device, void *host) {
    pthread_t thread;
    hold();
    OK(pthread_create(&thread, NULL, let_go, word));
    OK(host ? cu.cuMemFreeHost(host) : cu.cuMemFree(device));
    int waited = __atomic_load_n(word, __ATOMIC_SEQ_CST);
    OK(pthread_join(thread, NULL));
    OK(cu.cuStreamSynchronize(stream));
    return waited;
}

static void waiting(void) {
    void *host;
    OK(cu.cuMemAllocHost((void **)&word, sizeof *word));
    OK(cu.cuMemAllocHost(&host, 8 * MIB));
    ASK("a free waits for other streams", waits(plain(8 * MIB), NULL));
    ASK("a pinned free waits too", waits(0, host));

    CUstream other = new_stream();
    CUdeviceptr first = ordered(MIB, stream);
    OK(cu.cuMemFreeAsync(ordered(MIB, other), other));
    OK(cu.cuStreamSynchronize(other));
    hold();
    OK(cu.cuMemFreeAsync(first, stream));
    ASK("the stream after a stream-ordered free", cu.cuStreamQuery(stream));
    CUdeviceptr second = ordered(MIB, other);
    ASK("another stream gets the busy block", second == first);
    let_go(NULL);
    OK(cu.cuMemFreeAsync(second, other));
    OK(cu.cuStreamDestroy(other));
    OK(cu.cuStreamSynchronize(stream));
    OK(cu.cuMemFreeHost(word));
}

static void *allocate_many(void *blocks) {
    OK(cu.cuCtxSetCurrent(primary));
    CUstream own = new_stream();
    for (int round = 0; round < 50; round++) OK(cu.cuMemFreeAsync(ordered(4096, own), own));
    *(CUdeviceptr *)blocks = ordered(MIB, own);
    OK(cu.cuStreamSynchronize(own));
    OK(cu.cuStreamDestroy(own));
    return NULL;
}

static void ordered_blocks(void) {
    CUmemoryPool pool, own;
    CUipcMemHandle handle;
    cuuint64_t zero = 0, most = UINT64_MAX;
    OK(cu.cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cu.cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &zero));
    CUdeviceptr first = ordered(8 * MIB, stream), second = ordered(2 * MIB, stream), none = 1;
    ASK("a stream-ordered block keeps its bytes", keeps(first, 8 * MIB, 9, stream));
    ASK("its pool", ATTRIBUTE(MEMPOOL_HANDLE, first) == (long long)pool);
    ASK("its range", range_size(first + MIB));
    ASK("it suits legacy IPC", ATTRIBUTE(IS_LEGACY_CUDA_IPC_CAPABLE, first));
    ASK("its IPC handle", cu.cuIpcGetMemHandle(&handle, first));
    ASK("used bytes", FIGURE(pool, USED_MEM_CURRENT));
    ASK("they are reserved", FIGURE(pool, RESERVED_MEM_CURRENT) >= 10 * MIB);
    OK(cu.cuMemFreeAsync(first, stream));
    OK(cu.cuStreamSynchronize(stream));
    ASK("used bytes after a free", FIGURE(pool, USED_MEM_CURRENT));
    ASK("their peak", FIGURE(pool, USED_MEM_HIGH));
    OK(cu.cuMemFreeAsync(second, stream));
    OK(cu.cuStreamSynchronize(stream));
    ASK("reserved bytes after a wait", FIGURE(pool, RESERVED_MEM_CURRENT));
    ASK("no bytes on a stream", cu.cuMemAllocAsync(&none, 0, stream));
    ASK("too many on a stream", cu.cuMemAllocAsync(&none, (size_t)1 << 42, stream));
    ASK("freeing null on a stream", cu.cuMemFreeAsync(0, stream));

    CUstream defaults[] = {NULL, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD};
    for (int i = 0; i < 3; i++) {
        first = ordered(MIB, defaults[i]);
        OK(cu.cuStreamSynchronize(i ? defaults[i] : stream));
        ASK("a default stream's block is counted", FIGURE(pool, USED_MEM_CURRENT));
        OK(cu.cuMemFreeAsync(first, defaults[i]));
        OK(cu.cuStreamSynchronize(CU_STREAM_LEGACY));
    }

    pthread_t threads[4];
    CUdeviceptr blocks[4];
    for (int i = 0; i < 4; i++) OK(pthread_create(&threads[i], NULL, allocate_many, &blocks[i]));
    for (int i = 0; i < 4; i++) OK(pthread_join(threads[i], NULL));
    ASK("blocks outlive their threads and streams", FIGURE(pool, USED_MEM_CURRENT));
    for (int i = 0; i < 4; i++) OK(cu.cuMemFreeAsync(blocks[i], stream));
    OK(cu.cuStreamSynchronize(stream));
    ASK("until another frees them", FIGURE(pool, USED_MEM_CURRENT));

    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    OK(cu.cuMemPoolCreate(&own, &properties));
    OK(cu.cuMemPoolSetAttribute(own, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &most));
    ASK("a threshold is kept", FIGURE(own, RELEASE_THRESHOLD) == most);
    OK(cu.cuMemAllocFromPoolAsync(&first, 64 * MIB, own, stream));
    ASK("a second pool's used bytes", FIGURE(own, USED_MEM_CURRENT));
    ASK("and the first's", FIGURE(pool, USED_MEM_CURRENT));
    OK(cu.cuMemFreeAsync(first, stream));
    OK(cu.cuStreamSynchronize(stream));
    ASK("it keeps what is under its threshold", FIGURE(own, RESERVED_MEM_CURRENT));
    OK(cu.cuMemPoolTrimTo(own, 0));
    ASK("until a trim", FIGURE(own, RESERVED_MEM_CURRENT));
    ASK("the peak of its reserved bytes", FIGURE(own, RESERVED_MEM_HIGH));
    OK(cu.cuDeviceSetMemPool(0, own));
    first = ordered(MIB, stream);
    ASK("the current pool serves", ATTRIBUTE(MEMPOOL_HANDLE, first) == (long long)own);
    OK(cu.cuMemPoolDestroy(own));
    ASK("a block outlives its pool", keeps(first, MIB, 3, stream));
    second = ordered(MIB, stream);
    ASK("the default pool serves again", ATTRIBUTE(MEMPOOL_HANDLE, second) == (long long)pool);
    /* NVIDIA's driver goes on counting such a block as used, so its pool is asked nothing more. */
    ASK("freeing with no stream", cu.cuMemFree(first));
    OK(cu.cuMemFreeAsync(second, stream));
    OK(cu.cuStreamSynchronize(stream));
}

static void captures(void) {
    CUgraph graph;
    CUgraphExec executable;
    CUstream other = new_stream();
    CUdeviceptr kept = plain(MIB), doomed = plain(MIB), inside;
    size_t nodes;
    /* Another stream will want this during the capture. */
    OK(cu.cuMemFreeAsync(ordered(40 * MIB, stream), stream));

    OK(cu.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    inside = ordered(MIB, stream);
    OK(cu.cuMemsetD8Async(kept, 11, MIB, stream));
    OK(cu.cuMemFreeAsync(inside, stream));
    ASK("another stream allocates in a capture", cu.cuMemAllocAsync(&inside, 40 * MIB, other));
    OK(cu.cuMemFreeAsync(inside, other));
    ASK("a plain allocation in a relaxed capture", cu.cuMemAlloc(&inside, MIB));
    ASK("a plain free in a relaxed capture", cu.cuMemFree(doomed));
    ASK("the end of that capture", cu.cuStreamEndCapture(stream, &graph));
    OK(cu.cuGraphGetNodes(graph, NULL, &nodes));
    ASK("its nodes", nodes);
    OK(cu.cuGraphInstantiateWithFlags(&executable, graph, 0));
    OK(cu.cuGraphLaunch(executable, stream));
    OK(cu.cuStreamSynchronize(stream));
    ASK("its launch writes", byte_at(kept));
    OK(cu.cuGraphExecDestroy(executable));
    OK(cu.cuGraphDestroy(graph));
    OK(cu.cuMemFree(inside));

    OK(cu.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    ASK("a plain allocation in a global capture", cu.cuMemAlloc(&inside, MIB));
    ASK("the end of that capture", cu.cuStreamEndCapture(stream, &graph));
    OK(cu.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    ASK("a plain free in a global capture", cu.cuMemFree(kept));
    ASK("the end of that capture", cu.cuStreamEndCapture(stream, &graph));
    ASK("the same free afterwards", cu.cuMemFree(kept));
    OK(cu.cuStreamDestroy(other));
}

/* The handle arrives on standard input, and the answers go straight out. */
static int import(void) {
    CUipcMemHandle handle;
    CUdeviceptr ptr, again;
    if (fread(&handle, sizeof handle, 1, stdin) != 1) return 1;
    OK(cu.cuIpcOpenMemHandle(&ptr, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    ASK("another process reads", byte_at(ptr + 3 * MIB - 1));
    ASK("its range there", range_size(ptr + MIB));
    OK(cu.cuIpcOpenMemHandle(&again, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    ASK("a second open gives the same address", again == ptr);
    OK(cu.cuIpcCloseMemHandle(again));
    ASK("it writes after one close", keeps(ptr, 3 * MIB, 22, stream));
    ASK("the last close", cu.cuIpcCloseMemHandle(ptr));
    ASK("one close too many fails", cu.cuIpcCloseMemHandle(ptr) != CUDA_SUCCESS);
    return 0;
}

static void ipc(const char *way) {
    CUipcMemHandle handle, again;
    CUdeviceptr neighbour = plain(2 * MIB), ptr = plain(4 * MIB), own;
    OK(!keeps(ptr, 4 * MIB, 21, stream));
    ASK("an IPC handle", cu.cuIpcGetMemHandle(&handle, ptr));
    OK(cu.cuIpcGetMemHandle(&again, ptr));
    ASK("a second is the same", !memcmp(&handle, &again, sizeof handle));
    ASK("opening one's own", cu.cuIpcOpenMemHandle(&own, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));

    char command[100];
    snprintf(command, sizeof command, "/proc/%d/exe %s import", (int)getpid(), way);
    fflush(stdout);
    FILE *child = popen(command, "w");
    fwrite(&handle, sizeof handle, 1, child);
    OK(pclose(child));
    ASK("the exporter reads what it wrote", byte_at(ptr));
    OK(cu.cuMemFree(ptr));
    OK(cu.cuMemFree(neighbour));
}

static void copies_between_devices(void) {
    int count;
    OK(cu.cuDeviceGetCount(&count));
    CUdeviceptr source = plain(4 * MIB);
    ASK("a block for other devices to copy", keeps(source, 4 * MIB, 33, stream));
    for (int device = 1; device < count; device++) {
        CUcontext other;
        OK(cu.cuDevicePrimaryCtxRetain(&other, device));
        OK(cu.cuCtxSetCurrent(other));
        CUdeviceptr target = plain(4 * MIB);
        ASK("a plain copy with no peer access", cu.cuMemcpyAsync(target, source, 4 * MIB, NULL));
        OK(cu.cuStreamSynchronize(NULL));
        ASK("what it copied", byte_at(target + MIB));
        OK(cu.cuMemFree(target));
    }
    OK(cu.cuCtxSetCurrent(primary));
    OK(cu.cuMemFree(source));
}

static void peers(void) {
    int count, can = 0;
    OK(cu.cuDeviceGetCount(&count));
    if (count > 1) OK(cu.cuDeviceCanAccessPeer(&can, 1, 0));
    ASK("there is a peer to ask about", can);
    if (!can) return;

    CUcontext peer;
    CUmemoryPool pool;
    CUdeviceptr before = plain(4 * MIB);
    OK(cu.cuDevicePrimaryCtxRetain(&peer, 1));
    OK(cu.cuCtxSetCurrent(peer));
    CUstream theirs = new_stream();
    CUdeviceptr own = plain(MIB);
    ASK("the second device's ordinal", ATTRIBUTE(DEVICE_ORDINAL, own));
    ASK("enabling peer access", cu.cuCtxEnablePeerAccess(primary, 0));
    ASK("enabling it again", cu.cuCtxEnablePeerAccess(primary, 0));
    ASK("the peer reaches an earlier block", keeps(before, 4 * MIB, 31, theirs));

    OK(cu.cuCtxSetCurrent(primary));
    ASK("freeing another device's block", cu.cuMemFree(own));
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, 1}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    OK(cu.cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cu.cuMemPoolSetAccess(pool, &access, 1));
    CUdeviceptr later = ordered(100 * MIB, stream);
    OK(cu.cuStreamSynchronize(stream));
    OK(cu.cuCtxSetCurrent(peer));
    ASK("the peer reaches a pool's block", keeps(later, 100 * MIB, 32, theirs));
    ASK("and frees it", cu.cuMemFreeAsync(later, theirs));
    OK(cu.cuStreamSynchronize(theirs));
    OK(cu.cuStreamDestroy(theirs));
    OK(cu.cuCtxSetCurrent(primary));
    OK(cu.cuMemFree(before));
}

static void contexts(void) {
    CUcontext own;
    OK(cuCtxCreate_v2(&own, 0, 0));
    CUstream its = new_stream();
    CUdeviceptr ptr = plain(4 * MIB), lost = plain(4 * MIB);
    ASK("a block of a made context", ATTRIBUTE(CONTEXT, ptr) == (long long)own);
    ASK("keeps its bytes", keeps(ptr, 4 * MIB, 41, its));
    OK(cu.cuMemsetD8Async(ptr, 0, 4 * MIB, its));
    OK(cu.cuMemFree(ptr));
    ASK("its stream after a free", cu.cuStreamQuery(its));
    OK(cu.cuStreamDestroy(its));
    OK(cu.cuCtxDestroy(own));
    OK(cu.cuCtxSetCurrent(primary));
    ASK("a block after its context", range_size(lost));

    void *host;
    OK(cu.cuMemAllocHost(&host, MIB));
    size_t before = free_memory();
    lost = plain(512 * MIB);
    ASK("a reset", cu.cuDevicePrimaryCtxReset(0));
    OK(cu.cuDevicePrimaryCtxRetain(&primary, 0));
    OK(cu.cuCtxSetCurrent(primary));
    ASK("free memory is back", free_memory() + 128 * MIB > before);
    ASK("a block after the reset", range_size(lost));
    ASK("pinned memory after the reset", ATTRIBUTE(MEMORY_TYPE, host));
    stream = new_stream();
    CUstream other = new_stream();
    OK(cu.cuMemFreeAsync(ordered(40 * MIB, other), other));
    OK(cu.cuMemFreeAsync(ordered(40 * MIB, CU_STREAM_PER_THREAD), CU_STREAM_PER_THREAD));
    ptr = ordered(40 * MIB, stream);
    ASK("allocating after the reset", keeps(ptr, 40 * MIB, 42, stream));
    OK(cu.cuMemFree(ptr));
    OK(cu.cuMemAllocHost(&host, MIB));
    ASK("pinning after the reset", keeps((CUdeviceptr)host, MIB, 43, stream));
    OK(cu.cuMemFreeHost(host));
}

int main(int count, char **arguments) {
    const char *way = count > 1 ? arguments[1] : "runtime";
    primary = start(way);
    stream = new_stream();
    if (count > 2) return import();
    plain_blocks();
    free_bytes();
    pinned_blocks();
    waiting();
    ordered_blocks();
    captures();
    ipc(way);
    copies_between_devices();
    peers();
    contexts();
    return 0;
}
