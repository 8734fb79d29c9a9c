/* Finds a leak by comparing two answers, and in the error. */

#include "check.h"

static streampool_status_t leak_weights(size_t size) {
    void *ptr;
    return streampool_alloc(pool, queue, size, &ptr);
}

int main(void) {
    streampool_holders_t *before, *after, *growth;
    streampool_holder_t first = {.struct_size = sizeof first};
    const char *text;
    size_t count;
    backend = "host";
    open_backend();
    pool = new_pool((streampool_pool_options_t){.settings = "stacks=true,limit=32MiB"});
    alloc(pool, queue, 8 * MIB);
    OK(streampool_pool_holders(pool, &before));
    OK(leak_weights(4 * MIB));
    OK(streampool_process_holders(&after));
    OK(streampool_holders_since(after, before, &growth));

    OK(streampool_holders_get(growth, 0, &first));
    CHECK(strcmp(first.group, "line") == 0 && first.size == 4 * MIB);
    CHECK(strstr(first.name, "leak_weights (") == first.name && strstr(first.name, "holders.c:7"));
    OK(streampool_holders_text(growth, &text));
    CHECK(strstr(text, "Live blocks: 4.0 MiB\n    4.0 MiB  leak_weights (") == text);
    OK(streampool_holders_count(growth, &count));
    FAILS(streampool_holders_get(growth, count, &first), INVALID_ARGUMENT, "past");
    FAILS(leak_weights(30 * MIB), OUT_OF_MEMORY, "4.0 MiB  leak_weights (");

    OK(streampool_holders_destroy(before));
    OK(streampool_holders_destroy(after));
    OK(streampool_holders_destroy(growth));
    return 0;
}
