/* Forks and exits, on any back end. */

#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <sys/wait.h>
#include <time.h>

#include "check.h"

static void *block, *bare_block, *stream;
static streampool_event_t *event;
static streampool_pool_t *own_pool;
static int stop;

static void in_a_child(void (*work)(void)) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        alarm(10);
        work();
        exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void start(void) {
    open_backend();
    own_pool = new_pool((streampool_pool_options_t){.kind = STREAMPOOL_KIND_DEVICE});
    block = alloc(pool, queue, MIB);
    bare_block = alloc(own_pool, queue, MIB);
    OK(streampool_queue_native(queue, &stream));
    OK(streampool_fill(queue, block, 5, MIB));
    OK(streampool_free(queue, alloc(pool, queue, 4 * MIB)));
    OK(streampool_event_record(queue, &event));
}

static void free_everything(void) {
    OK(streampool_free(queue, block));
    if (!strcmp(backend, "cuda")) OK(streampool_cuda_free(bare_block, stream));
    else if (!strcmp(backend, "hip")) OK(streampool_hip_free(bare_block, stream));
    else OK(streampool_free_bare(device, stream, bare_block));
    OK(streampool_event_destroy(event));
    OK(streampool_pool_destroy(own_pool));
    OK(streampool_queue_destroy(queue));
}

static void be_refused(void) {
    streampool_block_info_t info = {.struct_size = sizeof info};
    streampool_queue_t *new_queue;
    streampool_pool_t *new_default;
    streampool_event_t *freed;
    size_t released;
    void *ptr;
    FAILS(streampool_alloc(pool, queue, 4 * MIB, &ptr), FORKED, "spawn the process instead");
    FAILS(streampool_alloc_bare(pool, stream, 1, 0, &ptr), FORKED, "forked");
    if (!strcmp(backend, "cuda")) FAILS(streampool_cuda_alloc(&ptr, 1, NULL), FORKED, "forked");
    if (!strcmp(backend, "hip")) FAILS(streampool_hip_alloc(&ptr, 1, NULL), FORKED, "forked");
    FAILS(streampool_queue_create(device, &new_queue), FORKED, "forked");
    FAILS(streampool_default_pool(device, STREAMPOOL_KIND_SHARED, &new_default), FORKED, "forked");
    FAILS(streampool_fill(queue, block, 6, MIB), FORKED, "forked");
    FAILS(streampool_free_after(queue, block, NULL, 0, &freed), FORKED, "forked");
    FAILS(streampool_find(device, block, &info), FORKED, "forked");
    FAILS(streampool_pool_trim(pool, 0, &released), FORKED, "forked");
    FAILS(streampool_device_synchronize(device), FORKED, "forked");
    CHECK(stats_of(pool).used == 0);
    free_everything();
}

/* Spends its time under each of the allocator's locks. */
static void *churn(void *unused) {
    for (size_t round = 0, released; !__atomic_load_n(&stop, __ATOMIC_RELAXED); round++) {
        streampool_pool_t *from = round % 2 ? pool : own_pool;
        OK(streampool_free(queue, alloc(from, queue, 256 << round % 15)));
        if (round % 64 == 0) OK(streampool_pool_trim(pool, 0, &released));
    }
    return unused;
}

static void fork_beside_a_busy_thread(void) {
    pthread_t thread;
    start();
    CHECK(!pthread_create(&thread, NULL, churn, NULL));
    for (int round = 0; round < 100; round++) in_a_child(be_refused);
    __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
    CHECK(!pthread_join(thread, NULL));
    CHECK(byte_at(block) == 5 && stats_of(pool).used == MIB);
    free_everything();
}

static void *open_on_a_thread(void *unused) {
    open_backend();
    __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
    return unused;
}

/* The fork came before the back end began to start, or else it is refused. */
static void work_or_be_refused(void) {
    streampool_status_t status = streampool_device_get(backend, 0, &device);
    if (status == STREAMPOOL_SUCCESS) status = streampool_queue_create(device, &queue);
    CHECK(status == STREAMPOOL_SUCCESS || status == STREAMPOOL_FORKED);
}

static void fork_while_the_back_end_starts(void) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, open_on_a_thread, NULL));
    do {
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
        in_a_child(work_or_be_refused);
    } while (!__atomic_load_n(&stop, __ATOMIC_RELAXED));
    CHECK(!pthread_join(thread, NULL));
}

static void fork_before_the_first_call(void) {
    CHECK(*streampool_version() != 0);
    in_a_child(start);
}

static void free_and_say_so(void) {
    streampool_event_t *late;
    bool gone = streampool_event_record(queue, &late) == STREAMPOOL_SHUT_DOWN;
    free_everything();
    FAILS(streampool_queue_destroy(NULL), INVALID_ARGUMENT, "`queue` is null");
    puts(gone ? "freed after the driver" : "freed before the driver");
}

/* Handlers run last first, so this one comes after the driver's. */
static void free_at_exit(void) {
    CHECK(atexit(free_and_say_so) == 0);
    start();
}

MAIN(CASE(fork_beside_a_busy_thread), CASE(fork_while_the_back_end_starts),
     CASE(fork_before_the_first_call), CASE(free_at_exit))
