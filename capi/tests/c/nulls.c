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
    open_backend();
    OK(streampool_event_record(queue, &event));
#include "null_calls.h"
}

MAIN(CASE(nulls))
