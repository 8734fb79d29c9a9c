/* Pools, blocks, events and hints, on any back end. */

#include <pthread.h>

#include "check.h"

static void devices(void) {
    streampool_device_t *again;
    streampool_device_info_t info = {.struct_size = sizeof info};
    size_t count;
    open_backend();
    OK(streampool_device_count(backend, &count));
    OK(streampool_device_get(backend, 0, &again));
    OK(streampool_device_info(device, &info));
    CHECK(again == device && !strcmp(info.backend, backend) && *info.name && info.total_memory);
    FAILS(streampool_device_get(backend, count, &again), UNAVAILABLE, "there is no device");
    CHECK(again == NULL);
    FAILS(streampool_device_count("metal", &count), BAD_SETTING, "level-zero");
    FAILS(streampool_current_device("host", &again), UNSUPPORTED, "no current device");
}

static void contents(void) {
    streampool_request_t request = {sizeof request, 1000, 0, true, false};
    char text[6];
    void *aligned, *zeroed, *none;
    open_backend();
    char *a = alloc(pool, queue, 1000), *b = alloc(pool, queue, 1000);
    OK(streampool_fill(queue, a, 7, 1000));
    OK(streampool_write(queue, a, "hello", 6));
    OK(streampool_copy(queue, b, a, 1000));
    OK(streampool_read(queue, text, b, 6));
    CHECK(!strcmp(text, "hello") && byte_at(b + 999) == 7);

    OK(streampool_free(queue, b));
    OK(streampool_alloc_with(pool, queue, &request, &zeroed));
    CHECK(zeroed == b && byte_at(b + 999) == 0);
    request.alignment = 4 * MIB;
    OK(streampool_alloc_with(pool, queue, &request, &aligned));
    CHECK((uintptr_t)aligned % (4 * MIB) == 0);
    OK(streampool_alloc(pool, queue, 0, &none));
    CHECK(none == NULL);
    OK(streampool_free(queue, none));
}

static void misuse(void) {
    streampool_request_t request = {sizeof request, 1, 48, false, false};
    streampool_device_t *other;
    streampool_queue_t *foreign;
    streampool_pool_t *none;
    void *ptr;
    open_backend();
    char *block = alloc(pool, queue, 1000);
    /* A free tries the default pool if it is the only one, or else the one that it last found. */
    for (int round = 0; round < 3; round++) {
        if (round == 1) new_pool((streampool_pool_options_t){.limit = MIB});
        FAILS(streampool_free(queue, block + 1), INTERIOR_POINTER, "inside the block");
        FAILS(streampool_free(queue, &request), FOREIGN_POINTER, "in no pool");
        OK(streampool_free(queue, NULL));
        OK(streampool_free(queue, block));
        FAILS(streampool_free(queue, block), DOUBLE_FREE, "freed already");
        block = alloc(pool, queue, 1000);
    }
    FAILS(streampool_alloc_with(pool, queue, &request, &ptr), INVALID_ARGUMENT, "power of two");
    FAILS(streampool_alloc(pool, queue, SIZE_MAX, &ptr), INVALID_ARGUMENT, "overflows");
    FAILS(streampool_default_pool(device, (streampool_kind_t)3, &none), INVALID_ARGUMENT, "kind");

    OK(streampool_device_get(strcmp(backend, "sim") ? "sim" : "host", 0, &other));
    OK(streampool_queue_create(other, &foreign));
    FAILS(streampool_alloc(pool, foreign, 1, &ptr), WRONG_DEVICE, "platform");
    FAILS(streampool_free(foreign, block), FOREIGN_POINTER, "in no pool");
    CHECK(ptr == NULL && stats_of(pool).requested == 1000);
}

static void *fail_on_a_thread(void *unused) {
    CHECK(*streampool_last_error() == 0);
    FAILS(streampool_queue_synchronize(NULL), INVALID_ARGUMENT, "`queue` is null");
    return unused;
}

static void each_thread_has_its_message(void) {
    pthread_t thread;
    FAILS(streampool_device_synchronize(NULL), INVALID_ARGUMENT, "`device` is null");
    CHECK(!pthread_create(&thread, NULL, fail_on_a_thread, NULL) && !pthread_join(thread, NULL));
    open_backend();
    CHECK(!strcmp(streampool_last_error(), "`device` is null"));
}

static void structs_of_other_versions(void) {
    streampool_stats_t older = {.struct_size = offsetof(streampool_stats_t, requested)};
    struct { streampool_stats_t known; size_t later; } newer = {{.struct_size = sizeof newer}, 9};
    struct { streampool_request_t known; size_t later; } big = {{sizeof big, 1, 0, false, false}, 1};
    streampool_request_t small = {offsetof(streampool_request_t, alignment), 512, 48, false, false};
    void *ptr;
    open_backend();
    OK(streampool_alloc_with(pool, queue, &small, &ptr));
    older.requested = 9;
    OK(streampool_pool_stats(pool, &older));
    OK(streampool_pool_stats(pool, &newer.known));
    CHECK(older.used == 512 && older.requested == 9);
    CHECK(newer.known.requested == 512 && newer.later == 0);
    FAILS(streampool_alloc_with(pool, queue, &big.known, &ptr), UNSUPPORTED, "this version");
    big.later = 0;
    OK(streampool_alloc_with(pool, queue, &big.known, &ptr));
    older.struct_size = 0;
    FAILS(streampool_pool_stats(pool, &older), INVALID_ARGUMENT, "struct_size");
}

static bool free_the_spare(void *spare, size_t size) {
    void *ptr = *(void **)spare;
    *(void **)spare = NULL;
    CHECK(size == 48 * MIB);
    OK(streampool_free(queue, ptr));
    return ptr != NULL;
}

static void limits(void) {
    streampool_pool_options_t bad = {.struct_size = sizeof bad, .settings = "limt=1GiB"};
    void *spare, *ptr;
    size_t released;
    open_backend();
    FAILS(streampool_pool_create(device, &bad, &pool), BAD_SETTING, "limt");
    pool = new_pool((streampool_pool_options_t){
        .limit = 64 * MIB, .on_out_of_memory = free_the_spare, .user = &spare});
    spare = alloc(pool, queue, 48 * MIB);
    void *second = alloc(pool, queue, 48 * MIB);
    CHECK(spare == NULL);
    FAILS(streampool_alloc(pool, queue, 48 * MIB, &ptr), OUT_OF_MEMORY, "raise the pool's limit");
    FAILS(streampool_pool_set_limit(pool, MIB), BAD_SETTING, "cannot release");
    streampool_pool_info_t limited = {.struct_size = sizeof limited};
    OK(streampool_pool_info(pool, &limited));
    CHECK(limited.limit == 64 * MIB);
    OK(streampool_pool_set_limit(pool, SIZE_MAX));
    OK(streampool_free(queue, alloc(pool, queue, 48 * MIB)));
    OK(streampool_free(queue, second));
    OK(streampool_queue_synchronize(queue));

    streampool_stats_t stats = stats_of(pool);
    CHECK(stats.peak_used == 96 * MIB && stats.allocs == 3 && stats.frees == 3);
    OK(streampool_pool_trim(pool, 0, &released));
    OK(streampool_pool_reset_peaks(pool));
    CHECK(released == stats.reserved && stats_of(pool).peak_reserved == 0);
}

static void a_free_finds_its_pool(void) {
    streampool_block_info_t block = {.struct_size = sizeof block};
    streampool_pool_info_t info = {.struct_size = sizeof info};
    open_backend();
    streampool_pool_t *pools[] = {
        pool,
        new_pool((streampool_pool_options_t){.settings = "backing=slabs"}),
        new_pool((streampool_pool_options_t){.kind = STREAMPOOL_KIND_HOST}),
    };
    for (int round = 0; round < 9; round++) {
        char *ptr = alloc(pools[round % 3], queue, 1000);
        OK(streampool_find(device, ptr + 999, &block));
        OK(streampool_pool_info(pools[round % 3], &info));
        CHECK(block.base == ptr && block.size == 1000 && block.usable_size >= 1000);
        CHECK(block.pool_id == info.id && block.kind == info.kind && block.device == device);
        CHECK(info.device == device);
        CHECK(round % 3 != 1 || info.backing == STREAMPOOL_BACKING_SLABS);
        OK(streampool_free(queue, ptr));
        CHECK(stats_of(pools[round % 3]).used == 0);
        FAILS(streampool_find(device, ptr, &block), DOUBLE_FREE, "not allocated");
    }
    CHECK(info.kind == STREAMPOOL_KIND_HOST);

    void *orphan = alloc(pools[1], queue, MIB);
    OK(streampool_pool_destroy(pools[1]));
    OK(streampool_pool_destroy(pool));
    OK(streampool_fill(queue, orphan, 3, MIB));
    CHECK(byte_at(orphan) == 3);
    OK(streampool_free(queue, orphan));
    OK(streampool_free(queue, alloc(pool, queue, 1)));
}

static void a_pool_inside_a_block(void) {
    open_backend();
    OK(streampool_free(queue, alloc(pool, queue, 1)));
    void *outer = alloc(pool, queue, 4 * MIB);
    OK(streampool_queue_synchronize(queue));
    streampool_pool_t *inner =
        new_pool((streampool_pool_options_t){.memory = outer, .memory_size = 4 * MIB});
    CHECK(alloc(inner, queue, 4 * MIB) == outer);
    OK(streampool_free(queue, outer));
    CHECK(stats_of(inner).used == 0 && stats_of(pool).used == 4 * MIB);
    OK(streampool_pool_destroy(inner));
    OK(streampool_free(queue, outer));
    CHECK(stats_of(pool).used == 0);
}

static void pins(void) {
    streampool_pin_t *pin;
    size_t released;
    open_backend();
    void *ptr = alloc(pool, queue, 8 * MIB);
    OK(streampool_pin_create(device, ptr, &pin));
    OK(streampool_free(queue, ptr));
    OK(streampool_device_synchronize(device));
    OK(streampool_pool_trim(pool, 0, &released));
    CHECK(stats_of(pool).pinned >= 8 * MIB);
    OK(streampool_pin_destroy(pin));
    OK(streampool_pool_trim(pool, 0, &released));
    CHECK(released >= 8 * MIB && stats_of(pool).reserved == 0);
}

static void wait_lists(void) {
    streampool_request_t request = {sizeof request, MIB, 0, true, false};
    streampool_event_t *ready, *read, *freed, *hole[] = {NULL};
    streampool_queue_t *other;
    bool complete;
    void *ptr;
    open_backend();
    OK(streampool_queue_create(device, &other));
    OK(streampool_alloc_after(pool, other, &request, NULL, 0, &ptr, &ready));
    OK(streampool_queue_wait(queue, ready));
    CHECK(byte_at(ptr) == 0);
    OK(streampool_event_record(queue, &read));
    FAILS(streampool_free_after(other, ptr, hole, 1, &freed), INVALID_ARGUMENT, "wait[0]");
    OK(streampool_free_after(other, ptr, &read, 1, &freed));
    OK(streampool_event_synchronize(freed));
    OK(streampool_event_is_complete(read, &complete));
    CHECK(complete && stats_of(pool).used == 0);
    OK(streampool_event_destroy(freed));
    OK(streampool_queue_destroy(other));
}

static void bare_streams_and_no_queue(void) {
    streampool_queue_t *bare, *none;
    void *stream, *ptr;
    open_backend();
    OK(streampool_queue_native(queue, &stream));
    OK(streampool_queue_bare(device, stream, &bare));
    OK(streampool_no_queue(device, &none));
    OK(streampool_alloc_bare(pool, stream, 100, 4096, &ptr));
    CHECK((uintptr_t)ptr % 4096 == 0);
    FAILS(streampool_fill(bare, ptr, 0, 1), INVALID_ARGUMENT, "registered");
    OK(streampool_free(bare, ptr));
    OK(streampool_free_bare(device, stream, alloc(pool, bare, 100)));
    OK(streampool_queue_synchronize(bare));
    OK(streampool_queue_destroy(bare));
    OK(streampool_queue_destroy(none));
    OK(streampool_free(none, alloc(pool, none, 100)));
    OK(streampool_free_idle(device, alloc(pool, none, 100)));
    OK(streampool_queue_synchronize(none));
    CHECK(stats_of(pool).frees == 4 && stats_of(pool).used == 0);
}

static void keep_stream(void *kept, void *stream) { *(void **)kept = stream; }

static void native_handles(void) {
    streampool_queue_options_t options = {.struct_size = sizeof options, .no_late_fences = true};
    streampool_event_t *event, *wrapped_event;
    streampool_queue_t *wrapped;
    streampool_device_t *same;
    void *context, *stream, *submitted, *native;
    size_t handle;
    open_backend();
    OK(streampool_device_native(device, &handle, &context));
    OK(streampool_device_wrap(backend, handle, context, &same));
    CHECK(same == device);

    OK(streampool_queue_native(queue, &stream));
    OK(streampool_queue_submit(queue, keep_stream, &submitted));
    CHECK(submitted == stream);
    OK(streampool_queue_wrap(device, stream, STREAMPOOL_BORROWED, &options, &wrapped));
    void *ptr = alloc(pool, wrapped, 100);
    uint64_t calls = stats_of(pool).driver_calls;
    OK(streampool_free(wrapped, ptr));
    CHECK(stats_of(pool).driver_calls > calls);
    OK(streampool_queue_destroy(wrapped));

    OK(streampool_event_record(queue, &event));
    OK(streampool_event_native(event, &native));
    OK(streampool_event_wrap(device, native, STREAMPOOL_BORROWED, &wrapped_event));
    OK(streampool_event_synchronize(wrapped_event));
    OK(streampool_event_destroy(wrapped_event));
    OK(streampool_event_synchronize(event));
}

static void count_warning(void *count, const streampool_warning_t *warning) {
    CHECK(warning->reason == STREAMPOOL_REASON_NOT_SHARED);
    ++*(int *)count;
}

static void warnings(void) {
    const uint32_t advice = STREAMPOOL_ADVICE_SET_READ_MOSTLY;
    streampool_warning_t warning = {.struct_size = sizeof warning};
    int heard = 0;
    open_backend();
    void *ptr = alloc(pool, queue, MIB);
    OK(streampool_on_warning(device, count_warning, &heard));
    OK(streampool_advise(queue, ptr, MIB, advice, &warning));
    OK(streampool_advise(queue, ptr, MIB, advice, &warning));
    CHECK(warning.reason == STREAMPOOL_REASON_NOT_SHARED && warning.ignored_advice == advice);
    CHECK(strstr(warning.message, "device memory") && heard == 1);
    FAILS(streampool_advise(queue, ptr, MIB, 1u << 30, &warning), INVALID_ARGUMENT, "not advice");
    FAILS(streampool_advise(queue, ptr, MIB + 1, advice, &warning), INVALID_ARGUMENT, "not fit");
    OK(streampool_on_warning(device, NULL, NULL));
    OK(streampool_prefetch(queue, ptr, 1, STREAMPOOL_TO_DEVICE, &warning));
    CHECK(warning.reason == STREAMPOOL_REASON_NOT_SHARED && heard == 1);
    OK(streampool_set_strict(device, true));
    FAILS(streampool_prefetch(queue, ptr, 1, STREAMPOOL_TO_HOST, &warning), ADAPTER_SPECIFIC,
          "prefetch to the host");
}

enum { THREADS = 4, BLOCKS = 2000 };
static void *blocks[THREADS][BLOCKS];

static void *replace_blocks(void *list) {
    streampool_queue_t *own;
    OK(streampool_queue_create(device, &own));
    for (void **block = list; block < (void **)list + BLOCKS; block++) {
        OK(streampool_free(own, *block));
        *block = alloc(pool, own, 256 + (uintptr_t)block % 4096);
    }
    OK(streampool_queue_synchronize(own));
    OK(streampool_queue_destroy(own));
    return NULL;
}

static void threads_free_what_others_allocated(void) {
    pthread_t threads[THREADS];
    open_backend();
    for (int round = 0; round < 2; round++) {
        for (int at = 0; at < THREADS; at++)
            CHECK(!pthread_create(&threads[at], NULL, replace_blocks, blocks[at]));
        for (int at = 0; at < THREADS; at++) CHECK(!pthread_join(threads[at], NULL));
    }
    CHECK(stats_of(pool).allocs == 2 * THREADS * BLOCKS);
    CHECK(stats_of(pool).frees == THREADS * BLOCKS);
}

MAIN(CASE(devices), CASE(contents), CASE(misuse), CASE(each_thread_has_its_message),
     CASE(structs_of_other_versions), CASE(limits), CASE(a_free_finds_its_pool),
     CASE(a_pool_inside_a_block), CASE(pins), CASE(wait_lists), CASE(bare_streams_and_no_queue),
     CASE(native_handles), CASE(warnings), CASE(threads_free_what_others_allocated))
