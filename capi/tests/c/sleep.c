/* Tags and sleep, spilling, and growable blocks. */

#include "check.h"

static streampool_tag_stats_t stats_of_tag(const char *tag) {
    streampool_tag_stats_t stats = {.struct_size = sizeof stats};
    OK(streampool_pool_tag_stats(pool, tag, &stats));
    return stats;
}

static void a_tag_sleeps_and_then_everything(void) {
    open_backend();
    OK(streampool_tag_push("weights"));
    void *weights = alloc(pool, queue, 4 * MIB);
    OK(streampool_tag_pop());
    FAILS(streampool_tag_pop(), INVALID_ARGUMENT, "no tag");
    void *other = alloc(pool, queue, 2 * MIB);
    OK(streampool_fill(queue, weights, 7, 4 * MIB));

    const char *tags[] = {"weights", "never used"};
    streampool_sleep_options_t options = {.struct_size = sizeof options, .tags = tags, .tag_count = 2};
    streampool_slept_t slept = {.struct_size = sizeof slept};
    OK(streampool_sleep(&options, &slept));
    CHECK(slept.saved == 4 * MIB && slept.released == 4 * MIB && slept.awake == 0);
    CHECK(stats_of_tag("weights").asleep == 4 * MIB && stats_of_tag("").reserved == 2 * MIB);
    FAILS(streampool_fill(queue, weights, 0, 1), ASLEEP, "wake it first");
    OK(streampool_fill(queue, other, 0, 1));

    options.tag_count = 0;
    options.no_backup = true;
    OK(streampool_sleep(&options, &slept));
    CHECK(slept.saved == 0 && stats_of(pool).reserved == 0 && stats_of(pool).backup == 4 * MIB);
    OK(streampool_free(queue, other));
    OK(streampool_wake(NULL));
    CHECK(byte_at((char *)weights + 3 * MIB) == 7 && stats_of(pool).reserved == 4 * MIB);

    options.tags = NULL;
    options.tag_count = 1;
    FAILS(streampool_wake(&options), INVALID_ARGUMENT, "`options->tags` is null");
}

static void a_block_grows_in_place(void) {
    open_backend();
    void *block;
    OK(streampool_alloc_growable(pool, queue, 1024 * MIB, &block));
    CHECK(block != NULL && stats_of(pool).reserved == 0);
    OK(streampool_resize(queue, block, 3 * MIB));
    OK(streampool_fill(queue, block, 5, 3 * MIB));
    OK(streampool_resize(queue, block, 50 * MIB));
    CHECK(byte_at((char *)block + 2 * MIB) == 5 && stats_of(pool).used == 50 * MIB);
    FAILS(streampool_resize(queue, block, 1025 * MIB), INVALID_ARGUMENT, "capacity");
    FAILS(streampool_resize(queue, alloc(pool, queue, 256), 1), INVALID_ARGUMENT, "not growable");
    OK(streampool_resize(queue, block, 0));
    OK(streampool_free(queue, block));
    FAILS(streampool_free(queue, block), DOUBLE_FREE, "freed already");
}

static void a_request_past_the_limit_spills(void) {
    open_backend();
    /* The warning is expected. */
    CHECK(freopen("/dev/null", "w", stderr) != NULL);
    pool = new_pool((streampool_pool_options_t){.limit = 2 * MIB, .settings = "spill=8MiB"});
    void *block = alloc(pool, queue, 8 * MIB);
    OK(streampool_fill(queue, block, 3, 8 * MIB));
    CHECK(byte_at(block) == 3 && stats_of(pool).spilled == 8 * MIB);
    FAILS(streampool_alloc(pool, queue, 4 * MIB, &block), OUT_OF_MEMORY, "raise `spill`");
}

MAIN(CASE(a_tag_sleeps_and_then_everything), CASE(a_block_grows_in_place),
     CASE(a_request_past_the_limit_spills))
