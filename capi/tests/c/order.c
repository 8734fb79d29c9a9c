/* A block is not reused while a host queue is held in work that uses it. */

#include "check.h"

static int gate[2];

static void wait_at_gate(void *unused) { CHECK(read(gate[0], &unused, 1) == 1); }

/* Returns a queue that is busy until `finish`, and a pool with room for one block of 32 MiB. */
static streampool_queue_t *start(void) {
    streampool_queue_t *busy;
    open_backend();
    pool = new_pool((streampool_pool_options_t){.limit = 32 * MIB});
    CHECK(pipe(gate) == 0);
    OK(streampool_queue_create(device, &busy));
    OK(streampool_host_launch(busy, wait_at_gate, NULL));
    return busy;
}

/* Takes the one block again on `queue`, which must then be behind the gate. */
static void finish(void) {
    streampool_event_t *event;
    bool complete;
    OK(streampool_fill(queue, alloc(pool, queue, 32 * MIB), 1, 1));
    OK(streampool_event_record(queue, &event));
    sleep(1);
    OK(streampool_event_is_complete(event, &complete));
    CHECK(!complete && write(gate[1], "", 1) == 1);
    OK(streampool_event_synchronize(event));
}

static void a_free_on_a_busy_queue(void) {
    streampool_queue_t *busy = start();
    OK(streampool_free(busy, alloc(pool, busy, 32 * MIB)));
    finish();
}

static void a_declared_use(void) {
    streampool_queue_t *busy = start();
    char *ptr = alloc(pool, queue, 32 * MIB);
    OK(streampool_record_use(busy, ptr + 1));
    OK(streampool_free(queue, ptr));
    finish();
}

static void a_wait_list(void) {
    streampool_event_t *event;
    OK(streampool_event_record(start(), &event));
    OK(streampool_free_after(queue, alloc(pool, queue, 32 * MIB), &event, 1, &event));
    finish();
}

static void an_undeclared_use(void) {
    streampool_queue_options_t options = {.struct_size = sizeof options, .undeclared_uses = true};
    streampool_queue_t *owner;
    streampool_stats_t stats = {.struct_size = sizeof stats};
    start();
    OK(streampool_queue_create_with(device, &options, &owner));
    OK(streampool_free(owner, alloc(pool, owner, 32 * MIB)));
    OK(streampool_pool_catch_up(pool));
    OK(streampool_pool_stats(pool, &stats));
    CHECK(stats.pending == 32 * MIB);
    finish();
}

MAIN(CASE(a_free_on_a_busy_queue), CASE(a_declared_use), CASE(a_wait_list),
     CASE(an_undeclared_use))
