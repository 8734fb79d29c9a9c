/* The shapes of hipMallocAsync and of PyTorch's callbacks, on the two devices of the stand-in. */

#include "check.h"

int hipSetDevice(int device);
int hipStreamCreateWithFlags(void **stream, unsigned flags);
void stand_in_hold(void *stream);

static void *stream_of(int ordinal) {
    void *stream;
    CHECK(!hipSetDevice(ordinal) && !hipStreamCreateWithFlags(&stream, 1) && !hipSetDevice(0));
    return stream;
}

static streampool_stats_t stats_on(size_t ordinal) {
    OK(streampool_device_get("hip", ordinal, &device));
    OK(streampool_default_pool(device, STREAMPOOL_KIND_DEVICE, &pool));
    return stats_of(pool);
}

static void a_default_stream_is_the_current_devices(void) {
    streampool_device_t *current;
    void *ptr;
    CHECK(!hipSetDevice(1));
    OK(streampool_hip_alloc(&ptr, 512, NULL));
    CHECK(stats_on(0).used == 0 && stats_on(1).used == 512);
    OK(streampool_current_device("hip", &current));
    CHECK(current == device && !hipSetDevice(0));
    OK(streampool_hip_free(ptr, NULL));
    CHECK(stats_on(1).used == 0);
    FAILS(streampool_hip_free(ptr, NULL), DOUBLE_FREE, "freed already");
}

static void another_stream_is_its_own_devices(void) {
    void *stream = stream_of(1), *ptr;
    OK(streampool_hip_alloc(&ptr, 512, stream));
    CHECK(stats_on(0).used == 0 && stats_on(1).used == 512);
    OK(streampool_hip_free(ptr, stream));
    CHECK(stats_on(1).used == 0);
}

static void a_handler_draws_on_its_context(void) {
    void *stream = stream_of(0), *ptr;
    open_backend();
    pool = new_pool((streampool_pool_options_t){.limit = 2 * MIB});
    OK(streampool_handler_alloc(pool, &ptr, MIB, stream));
    CHECK(stats_of(pool).used == MIB);
    OK(streampool_handler_free(pool, ptr, MIB, stream));
    CHECK(stats_of(pool).used == 0);
    FAILS(streampool_handler_alloc(pool, &ptr, 3 * MIB, stream), OUT_OF_MEMORY, "limit");
}

static void torch_allocates_on_the_device_that_it_names(void) {
    void *ptr = streampool_torch_alloc(512, 1, NULL);
    CHECK(stats_on(0).used == 0 && stats_on(1).used == 512);
    streampool_torch_free(ptr, 512, 1, NULL);
    CHECK(stats_on(1).used == 0 && stats_on(1).reserved > 0);
    streampool_torch_empty_cache();
    CHECK(stats_on(1).reserved == 0);
    CHECK(streampool_torch_alloc(0, 0, NULL) == NULL);
    streampool_torch_free(NULL, 0, 0, NULL);
    CHECK(!streampool_torch_alloc(4096 * MIB, 0, NULL));
    CHECK(strstr(streampool_last_error(), "HIP out of memory. Tried to allocate 4.00 GiB. GPU 0"));
}

static void record_stream_covers_work_up_to_the_free(void) {
    for (int user_device = 0; user_device < 2; user_device++) {
        void *own = stream_of(0), *user = stream_of(user_device);
        void *ptr = streampool_torch_alloc(MIB, 0, own);
        streampool_torch_free(ptr, MIB, 0, own);
        CHECK(streampool_torch_alloc(MIB, 0, own) == ptr);
        streampool_torch_record_stream(ptr, user);
        streampool_torch_record_stream(&ptr, user);
        stand_in_hold(user);
        streampool_torch_free(ptr, MIB, 0, own);
        /* All that is free and complete is handed out before the pool grows. */
        for (uint64_t growths = stats_on(0).growths; stats_on(0).growths == growths;)
            CHECK(streampool_torch_alloc(MIB, 0, own) != ptr);
    }
}

static void a_tensor_goes_to_another_stream_only_when_the_device_is_done(void) {
    void *own = stream_of(0), *reader = stream_of(0), *third = stream_of(0);
    void *ptr = streampool_torch_alloc(8 * MIB, 0, own);
    stand_in_hold(reader);
    streampool_torch_free(ptr, 8 * MIB, 0, own);
    CHECK(streampool_torch_alloc(8 * MIB, 0, third) != ptr);
    CHECK(streampool_torch_alloc(8 * MIB, 0, own) == ptr);
}

static void a_stream_recorded_for_anothers_block_is_forgotten(void) {
    void *own = stream_of(0), *user = stream_of(0), *ptr;
    OK(streampool_hip_alloc(&ptr, MIB, own));
    streampool_torch_record_stream(ptr, user);
    OK(streampool_hip_free(ptr, own));
    stand_in_hold(user);
    CHECK(streampool_torch_alloc(MIB, 0, own) == ptr);
    streampool_torch_free(ptr, MIB, 0, own);
    CHECK(streampool_torch_alloc(MIB, 0, own) == ptr);
}

MAIN(CASE(a_default_stream_is_the_current_devices), CASE(another_stream_is_its_own_devices),
     CASE(a_handler_draws_on_its_context), CASE(torch_allocates_on_the_device_that_it_names),
     CASE(record_stream_covers_work_up_to_the_free),
     CASE(a_tensor_goes_to_another_stream_only_when_the_device_is_done),
     CASE(a_stream_recorded_for_anothers_block_is_forgotten))
