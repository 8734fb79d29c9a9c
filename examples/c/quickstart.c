/* Allocates, uses and frees in queue order, on the first GPU or else the host. */

#include <stdio.h>
#include <stdlib.h>

#include <streampool.h>

static void check(streampool_status_t status) {
    if (status != STREAMPOOL_SUCCESS) {
        fprintf(stderr, "%s\n", streampool_last_error());
        exit(1);
    }
}

int main(void) {
    streampool_device_t *device;
    streampool_pool_t *pool;
    streampool_queue_t *queue;
    check(streampool_default_device(&device));
    check(streampool_default_pool(device, STREAMPOOL_KIND_DEVICE, &pool));
    check(streampool_queue_create(device, &queue));

    void *scratch, *result;
    check(streampool_alloc(pool, queue, 1 << 20, &scratch));
    check(streampool_alloc(pool, queue, 1 << 20, &result));
    check(streampool_fill(queue, scratch, 42, 1 << 20));
    check(streampool_copy(queue, result, scratch, 1 << 20));
    check(streampool_free(queue, scratch)); /* takes effect after the copy, and does not wait */

    unsigned char first;
    check(streampool_read(queue, &first, result, 1));
    printf("%d\n", first);
    check(streampool_free(queue, result));
    check(streampool_queue_destroy(queue));
    return 0;
}
