/* Makes the calls that nulls.rs has written from the header. */

#include "check.h"

/* Stands for any output, or for a struct with its size and nothing else set. */
static void *scratch(void) {
    size_t *words = calloc(1, 4096);
    *words = sizeof *words;
    return words;
}

static void nulls(void) {
    streampool_event_t *event;
    streampool_buffer_t *buffer;
    open_backend();
    OK(streampool_buffer_wrap(queue, alloc(pool, queue, 1), STREAMPOOL_OWNED, &buffer));
    OK(streampool_event_record(queue, &event));
#include "null_calls.h"
}

MAIN(CASE(nulls))
