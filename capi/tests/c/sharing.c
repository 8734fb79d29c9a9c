/* Handles, opened in the process that exported them. The example has two processes. */

#include "check.h"

static streampool_share_handle_t handle;

static void *export_block(void) {
    streampool_request_t request = {.struct_size = sizeof request, .size = 1000, .isolated = true};
    streampool_pool_info_t info = {.struct_size = sizeof info};
    void *ptr;
    open_backend();
    pool = new_pool((streampool_pool_options_t){.settings = "shareable=true"});
    OK(streampool_pool_info(pool, &info));
    OK(streampool_alloc_with(pool, queue, &request, &ptr));
    OK(streampool_fill(queue, ptr, 9, 1000));
    OK(streampool_share_export(queue, ptr, &handle));
    CHECK(info.shareable && stats_of(pool).exported >= 2 * MIB);
    return ptr;
}

static void an_open_outlasts_the_handle(void) {
    void *ptr = export_block(), *opened, *again;
    bool open;
    OK(streampool_share_is_open(pool, &handle, &open));
    CHECK(!open);
    OK(streampool_share_open(queue, &handle, &opened));
    OK(streampool_share_is_open(pool, &handle, &open));
    OK(streampool_share_withdraw(pool, &handle));
    OK(streampool_free(queue, ptr));
    CHECK(open && byte_at(opened) == 9);
    OK(streampool_share_close(queue, opened));
    OK(streampool_device_synchronize(device));
    FAILS(streampool_share_open(queue, &handle, &again), STALE_HANDLE, "stale");
    FAILS(streampool_share_close(queue, opened), INVALID_ARGUMENT, "open");
}

static void a_changed_handle_is_refused(void) {
    streampool_share_info_t info = {.struct_size = sizeof info};
    void *ptr = export_block();
    OK(streampool_share_info(&handle, &info));
    CHECK(info.size == 1000 && info.device == device && info.kind == STREAMPOOL_KIND_DEVICE);
    handle.bytes[40] ^= 1;
    FAILS(streampool_share_open(queue, &handle, &ptr), BAD_HANDLE, "altered");
}

static void a_default_pool_does_not_share(void) {
    open_backend();
    CHECK(streampool_share_export(queue, alloc(pool, queue, 1), &handle) != STREAMPOOL_SUCCESS);
    CHECK(strstr(streampool_last_error(), "shareable"));
}

MAIN(CASE(an_open_outlasts_the_handle), CASE(a_changed_handle_is_refused),
     CASE(a_default_pool_does_not_share))
