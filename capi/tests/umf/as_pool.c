/* streampool as a UMF pool, through the real libumf: with no device, with the host device, and
 * with the promise of idle frees. */

#include "provider.h"

#include <pthread.h>
#include <sys/wait.h>
#include <umf/experimental/ctl.h>
#include <umf/providers/provider_fixed_memory.h>
#include <unistd.h>

static streampool_umf_params_t params;
static umf_memory_pool_handle_t pool;

static umf_memory_pool_handle_t make_pool(umf_memory_provider_handle_t provider,
                                          const char *settings) {
    streampool_umf_params_t ours = params;
    umf_memory_pool_handle_t made;
    ours.settings = settings;
    OK(umfPoolCreate(streampool_umf_pool_ops(), provider, &ours, UMF_POOL_CREATE_FLAG_OWN_PROVIDER,
                     &made));
    return made;
}

static size_t figure(const char *path) {
    size_t value;
    OK(umfCtlGet(path, &value, sizeof value, pool));
    return value;
}

static void usable_sizes_can_be_written_and_do_not_overlap(void) {
    enum { COUNT = 40 };
    char *blocks[COUNT];
    size_t usable[COUNT];
    for (size_t i = 0, size = 1; i < COUNT; i++, size += size / 2 + 1) {
        EXPECT((blocks[i] = umfPoolMalloc(pool, size)));
        EXPECT((uintptr_t)blocks[i] % _Alignof(max_align_t) == 0);
        OK(umfPoolMallocUsableSize(pool, blocks[i], &usable[i]));
        EXPECT(usable[i] >= size && usable[i] <= size + size / 8 + 256);
        memset(blocks[i], i, usable[i]);
    }
    for (size_t i = 0; i < COUNT; i++) {
        EXPECT(all_are(blocks[i], i, usable[i]));
        OK(umfPoolFree(pool, blocks[i]));
    }
}

static void alignments_hold_up_to_4_mib(void) {
    for (size_t alignment = 1; alignment <= 4 * MIB; alignment *= 2) {
        size_t sizes[] = {1, alignment, alignment + 1, 3 * alignment};
        void *blocks[4];
        for (int i = 0; i < 4; i++) {
            EXPECT((blocks[i] = umfPoolAlignedMalloc(pool, sizes[i], alignment)));
            EXPECT((uintptr_t)blocks[i] % alignment == 0);
            memset(blocks[i], i, sizes[i]);
        }
        for (int i = 0; i < 4; i++) {
            EXPECT(all_are(blocks[i], i, sizes[i]));
            OK(umfPoolFree(pool, blocks[i]));
        }
    }
    EXPECT(!umfPoolAlignedMalloc(pool, 64, 48));
    EXPECT(umfPoolGetLastAllocationError(pool) == UMF_RESULT_ERROR_INVALID_ALIGNMENT);
}

static void calloc_zeroes_reused_memory(void) {
    counted.capacity = 2 * MIB;
    void *dirty = umfPoolMalloc(pool, 2 * MIB);
    OK(umfPoolFree(pool, memset(dirty, 0xff, 2 * MIB)));
    void *clean = umfPoolCalloc(pool, MIB / 4, 8);
    EXPECT(clean == dirty && all_are(clean, 0, 2 * MIB));
    OK(umfPoolFree(pool, clean));
    EXPECT(!umfPoolCalloc(pool, SIZE_MAX / 2 + 2, 2));
    EXPECT(umfPoolGetLastAllocationError(pool) == UMF_RESULT_ERROR_OUT_OF_HOST_MEMORY);
}

static void realloc_keeps_the_contents(void) {
    char *block = memset(umfPoolRealloc(pool, NULL, 1000), 1, 1000);
    EXPECT(umfPoolRealloc(pool, block, 1001) == block);
    EXPECT((block = umfPoolRealloc(pool, block, 3 * MIB)) && all_are(block, 1, 1000));
    memset(block, 2, 3 * MIB);
    EXPECT(!umfPoolRealloc(pool, block, 2 * counted.capacity) && all_are(block, 2, 3 * MIB));
    EXPECT((block = umfPoolRealloc(pool, block, 100)) && all_are(block, 2, 100));
    EXPECT(figure("umf.pool.by_handle.{}.stats.used_memory") <= 256);
    EXPECT(!umfPoolRealloc(pool, block, 0));
    OK(umfPoolGetLastAllocationError(pool));
}

static void a_free_comes_after_the_devices_work(void) {
    streampool_queue_t *queue;
    size_t size = counted.capacity = 32 * MIB;
    void *block = umfPoolMalloc(pool, size);
    OK(streampool_queue_create(params.device, &queue));
    for (int byte = 1; byte <= 16; byte++) OK(streampool_fill(queue, block, byte, size));
    OK(umfPoolFree(pool, block));
    EXPECT((block = umfPoolMalloc(pool, size)));
    memset(block, 99, size);
    OK(streampool_queue_synchronize(queue));
    EXPECT(all_are(block, 99, size));

    /* Destroying the pool must not unmap the block under this one. */
    OK(streampool_fill(queue, block, 0, size));
    OK(umfPoolFree(pool, block));
    OK(streampool_queue_destroy(queue));
}

static void misuse_is_refused(void) {
    size_t size;
    char *block = umfPoolMalloc(pool, 1024);
    EXPECT(umfPoolFree(pool, block + 16) == UMF_RESULT_ERROR_INVALID_ARGUMENT);
    EXPECT(umfPoolFree(pool, &size) == UMF_RESULT_ERROR_INVALID_ARGUMENT);
    EXPECT(umfPoolMallocUsableSize(pool, &size, &size) == UMF_RESULT_ERROR_INVALID_ARGUMENT);
    EXPECT(!umfPoolRealloc(pool, block + 16, 1));
    EXPECT(umfPoolGetLastAllocationError(pool) == UMF_RESULT_ERROR_INVALID_ARGUMENT);
    OK(umfPoolFree(pool, block));
    EXPECT(umfPoolFree(pool, block) == UMF_RESULT_ERROR_INVALID_ARGUMENT);
    OK(umfPoolFree(pool, NULL));
    EXPECT(!umfPoolMalloc(pool, 0) && !umfPoolMalloc(pool, SIZE_MAX));
    EXPECT(umfPoolGetLastAllocationError(pool) == UMF_RESULT_ERROR_OUT_OF_HOST_MEMORY);
    EXPECT(umfCtlGet("umf.pool.by_handle.{}.stats.nothing", &size, sizeof size, pool) != 0);
    EXPECT(umfCtlSet("umf.pool.by_handle.{}.stats.used_memory", &size, sizeof size, pool) != 0);
}

static void umf_finds_the_pool_of_a_pointer(void) {
    umf_memory_pool_handle_t found;
    const char *name;
    char *block = umfPoolMalloc(pool, 5 * MIB);
    EXPECT(umfPoolByPtr(block + 5 * MIB - 1, &found) == 0 && found == pool);
    EXPECT(umfPoolGetName(found, &name) == 0 && !strcmp(name, "streampool"));
    OK(umfFree(block));
}

static void trim_gives_the_provider_its_memory_back(void) {
    void *kept = memset(umfPoolMalloc(pool, 100), 7, 100), *large = umfPoolMalloc(pool, 32 * MIB);
    OK(umfPoolFree(pool, large));
    EXPECT(figure("umf.pool.by_handle.{}.stats.reserved_memory") == counted.held);
    OK(umfPoolTrimMemory(pool, 64 * MIB));
    EXPECT(counted.held > 32 * MIB);
    OK(umfPoolTrimMemory(pool, 0));
    EXPECT(counted.held <= 2 * MIB && all_are(kept, 7, 100));
    OK(umfPoolFree(pool, kept));
    OK(umfPoolTrimMemory(pool, 0));
    EXPECT(counted.held == 0);
}

/* Returns how many blocks of `size` bytes fit, having freed them again. */
static size_t fill(umf_memory_pool_handle_t from, size_t size) {
    void *blocks[256];
    size_t count = 0;
    while ((blocks[count] = umfPoolMalloc(from, size))) EXPECT(++count < 256);
    for (size_t i = 0; i < count; i++) OK(umfPoolFree(from, blocks[i]));
    return count;
}

static void it_recovers_from_exhaustion(void) {
    umf_result_t refusals[] = {UMF_RESULT_ERROR_OUT_OF_HOST_MEMORY,
                               UMF_RESULT_ERROR_MEMORY_PROVIDER_SPECIFIC};
    counted.capacity = 21 * MIB;
    for (int i = 0; i < 2; i++) {
        counted.refusal = refusals[i];
        EXPECT(fill(pool, MIB / 4) == 84);
        EXPECT(umfPoolGetLastAllocationError(pool) == refusals[i]);
        EXPECT(fill(pool, 21 * MIB) == 1);
    }
}

enum { THREADS = 20, SLOTS = 64 };
static _Atomic(size_t *) slots[SLOTS];

/* A block starts with its size, and is then filled with that size's low byte. */
static void check_and_free(size_t *block) {
    EXPECT(!block || all_are(block + 1, *block, *block - sizeof *block));
    OK(umfPoolFree(pool, block));
}

static void *swap_blocks(void *number) {
    unsigned seed = (uintptr_t)number;
    OK(umfPoolGetLastAllocationError(pool));
    for (int step = 0; step < 500; step++) {
        size_t size = 9 + rand_r(&seed) % (step % 50 ? 5000 : 3 * MIB);
        size_t *block = umfPoolMalloc(pool, size);
        EXPECT(block);
        *(size_t *)memset(block, size, size) = size;
        check_and_free(atomic_exchange(&slots[rand_r(&seed) % SLOTS], block));
    }
    return NULL;
}

static void threads_free_each_others_blocks_and_have_their_own_errors(void) {
    pthread_t threads[THREADS];
    EXPECT(!umfPoolMalloc(pool, SIZE_MAX));
    for (uintptr_t i = 0; i < THREADS; i++)
        OK(pthread_create(&threads[i], NULL, swap_blocks, (void *)i));
    for (int i = 0; i < THREADS; i++) OK(pthread_join(threads[i], NULL));
    for (int i = 0; i < SLOTS; i++) check_and_free(atomic_exchange(&slots[i], NULL));
}

static void it_divides_a_small_fixed_provider_over_itself(void) {
    umf_fixed_memory_provider_params_handle_t fixed;
    umf_memory_provider_handle_t provider;
    umf_memory_pool_handle_t found;
    void *memory = umfPoolAlignedMalloc(pool, MIB, 4096);
    OK(umfFixedMemoryProviderParamsCreate(memory, MIB, &fixed));
    OK(umfMemoryProviderCreate(umfFixedMemoryProviderOps(), fixed, &provider));
    OK(umfFixedMemoryProviderParamsDestroy(fixed));
    umf_memory_pool_handle_t inner = make_pool(provider, NULL);
    EXPECT(fill(inner, MIB / 16) == 16);
    void *block = umfPoolMalloc(inner, 100);
    EXPECT(umfPoolByPtr(block, &found) == 0 && found == inner);
    OK(umfFree(block));
    OK(umfPoolDestroy(inner));
    OK(umfPoolFree(pool, memory));
}

static void settings_apply_and_bad_ones_are_refused(void) {
    umf_memory_provider_handle_t provider = counted_provider();
    streampool_umf_params_t bad = params;
    bad.settings = "limit=lots";
    EXPECT(umfPoolCreate(streampool_umf_pool_ops(), provider, &bad, 0, &pool) ==
           UMF_RESULT_ERROR_INVALID_ARGUMENT);
    EXPECT(strstr(streampool_last_error(), "limit"));
    counted.name = "CUDA";
    EXPECT(umfPoolCreate(streampool_umf_pool_ops(), provider, &params, 0, &pool) ==
           UMF_RESULT_ERROR_INVALID_ARGUMENT);
    EXPECT(strstr(streampool_last_error(), "needs its GPU"));
    counted.name = "counted";

    pool = make_pool(provider, "limit=8MiB,initial_size=4MiB");
    EXPECT(counted.held == 4 * MIB && fill(pool, MIB) == 8);
    EXPECT(umfPoolGetLastAllocationError(pool) == UMF_RESULT_ERROR_OUT_OF_HOST_MEMORY);
    OK(umfPoolDestroy(pool));
}

static void a_forked_child_leaves_the_provider_alone(void) {
    umf_memory_provider_handle_t provider = counted_provider();
    OK(umfPoolCreate(streampool_umf_pool_ops(), provider, &params, 0, &pool));
    void *block = umfPoolMalloc(pool, 100);
    size_t held = counted.held;
    int status;
    pid_t child = fork();
    if (child == 0) {
        EXPECT(!umfPoolMalloc(pool, 1) && strstr(streampool_last_error(), "forked"));
        OK(umfPoolFree(pool, block));
        OK(umfPoolDestroy(pool));
        EXPECT(held > 0 && counted.held == held);
        _exit(0);
    }
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    OK(umfPoolFree(pool, block));
    OK(umfPoolDestroy(pool));
    OK(umfMemoryProviderDestroy(provider));
}

int main(void) {
    void (*cases[])(void) = {
        usable_sizes_can_be_written_and_do_not_overlap,
        alignments_hold_up_to_4_mib,
        calloc_zeroes_reused_memory,
        realloc_keeps_the_contents,
        misuse_is_refused,
        umf_finds_the_pool_of_a_pointer,
        trim_gives_the_provider_its_memory_back,
        it_recovers_from_exhaustion,
        threads_free_each_others_blocks_and_have_their_own_errors,
        it_divides_a_small_fixed_provider_over_itself,
    };
    streampool_device_t *host;
    OK(streampool_device_get("host", 0, &host));
    for (int mode = 0; mode < 3; mode++) {
        params = (streampool_umf_params_t){
            .struct_size = sizeof params, .device = mode ? host : NULL, .idle_frees = mode == 2};
        for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
            fprintf(stderr, "mode %d, case %zu\n", mode, i);
            pool = make_pool(counted_provider(), NULL);
            cases[i]();
            EXPECT(figure("umf.pool.by_handle.{}.stats.used_memory") == 0);
            OK(umfPoolDestroy(pool));
        }
        settings_apply_and_bad_ones_are_refused();
        a_forked_child_leaves_the_provider_alone();
    }

    params.idle_frees = false;
    pool = make_pool(counted_provider(), NULL);
    a_free_comes_after_the_devices_work();
    OK(umfPoolDestroy(pool));

    /* With no parameters, destroying the pool also takes back the blocks that were never freed. */
    OK(umfPoolCreate(streampool_umf_pool_ops(), counted_provider(), NULL,
                     UMF_POOL_CREATE_FLAG_OWN_PROVIDER, &pool));
    EXPECT(umfPoolMalloc(pool, 1) && umfPoolMalloc(pool, 5 * MIB));
    OK(umfPoolDestroy(pool));
    return 0;
}
