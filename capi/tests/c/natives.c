/* Buffers from native pointers, and what null stands for. */

#define _POSIX_C_SOURCE 200112L
#include "check.h"

static streampool_buffer_info_t info_of(const streampool_buffer_t *buffer) {
    streampool_buffer_info_t info = {.struct_size = sizeof info};
    OK(streampool_buffer_info(buffer, &info));
    return info;
}

static void a_buffer_frees_the_block_that_it_owns(void) {
    streampool_buffer_t *owner, *view;
    streampool_queue_t *none;
    open_backend();
    OK(streampool_no_queue(device, &none));
    for (int round = 0; round < 2; round++) {
        const streampool_queue_t *on = round ? none : queue;
        char *ptr = alloc(pool, on, 1000);
        FAILS(streampool_buffer_wrap(on, ptr + 1, STREAMPOOL_OWNED, &owner), INTERIOR_POINTER, "");
        CHECK(owner == NULL);
        OK(streampool_buffer_wrap(on, ptr + 100, STREAMPOOL_BORROWED, &view));
        const streampool_buffer_info_t info = info_of(view);
        CHECK(info.ptr == ptr + 100 && info.size == 900);
        CHECK(info.device == device && info.kind == STREAMPOOL_KIND_DEVICE);
        OK(streampool_buffer_destroy(view));
        CHECK(stats_of(pool).requested == 1000);

        OK(streampool_buffer_wrap(on, ptr, STREAMPOOL_OWNED, &owner));
        OK(streampool_buffer_record_use(owner, queue));
        FAILS(streampool_buffer_record_use(owner, none), INVALID_ARGUMENT, "registered");
        OK(streampool_buffer_destroy(owner));
        CHECK(stats_of(pool).used == 0);
        FAILS(streampool_buffer_wrap(on, ptr, STREAMPOOL_OWNED, &owner), DOUBLE_FREE, "");
    }
}

static void unknown_memory_is_refused(void) {
    streampool_buffer_t *buffer;
    open_backend();
    FAILS(streampool_buffer_wrap(queue, &buffer, STREAMPOOL_OWNED, &buffer), INVALID_ARGUMENT,
          "allocation");
}

static void a_null_pool_is_the_default_one(void) {
    streampool_request_t request = {.struct_size = sizeof request, .size = 20};
    streampool_share_handle_t handle;
    streampool_event_t *ready;
    bool open = true;
    void *ptr;
    CHECK(setenv("STREAMPOOL", "shareable=true", 1) == 0);
    open_backend();
    OK(streampool_alloc(NULL, queue, 1, &ptr));
    OK(streampool_alloc_with(NULL, queue, &request, &ptr));
    OK(streampool_alloc_after(NULL, queue, &request, NULL, 0, &ptr, &ready));
    CHECK(stats_of(pool).requested == 41);

    OK(streampool_share_export(queue, ptr, &handle));
    OK(streampool_share_is_open(NULL, &handle, &open));
    CHECK(!open);
    OK(streampool_share_withdraw(NULL, &handle));
    FAILS(streampool_share_is_open(pool, &handle, &open), STALE_HANDLE, "stale");
}

static void null_options_are_the_defaults(void) {
    streampool_pool_info_t info = {.struct_size = sizeof info};
    streampool_queue_t *made, *wrapped;
    streampool_pool_t *own;
    void *stream;
    open_backend();
    OK(streampool_pool_create(device, NULL, &own));
    OK(streampool_pool_info(own, &info));
    CHECK(own != pool && info.kind == STREAMPOOL_KIND_DEVICE && info.limit == SIZE_MAX);
    OK(streampool_queue_create_with(device, NULL, &made));
    OK(streampool_queue_native(queue, &stream));
    OK(streampool_queue_wrap(device, stream, STREAMPOOL_BORROWED, NULL, &wrapped));

    /* Both are in order and fenced late, so a pair on either makes no driver call. */
    for (int round = 0; round < 2; round++) {
        const streampool_queue_t *on = round ? made : wrapped;
        OK(streampool_free(on, alloc(own, on, 100)));
        const uint64_t calls = stats_of(own).driver_calls;
        OK(streampool_free(on, alloc(own, on, 100)));
        CHECK(stats_of(own).driver_calls == calls);
    }
}

MAIN(CASE(a_buffer_frees_the_block_that_it_owns), CASE(unknown_memory_is_refused),
     CASE(a_null_pool_is_the_default_one), CASE(null_options_are_the_defaults))
