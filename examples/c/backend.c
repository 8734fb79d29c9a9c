/* The least that a back end needs. This runtime's work is done when its call returns, so its
 * events have nothing to keep. */

#include <stdio.h>
#include <stdlib.h>

#include <streampool.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

static int take(void *slabs, streampool_kind_t kind, size_t size, void **ptr) {
    ++*(int *)slabs;
    return (*ptr = malloc(size)) ? 0 : STREAMPOOL_OUT_OF_MEMORY;
}
static int give(void *slabs, streampool_kind_t kind, void *ptr, size_t size) {
    free(ptr);
    return 0;
}
static int measure(void *slabs, streampool_kind_t kind, size_t *available, size_t *total) {
    *available = *total = (size_t)1 << 30;
    return 0;
}
static int is_complete(void *slabs, void *event, bool *complete) {
    *complete = true;
    return 0;
}
static int create(void *slabs, void **event) { return 0; }
static int on_device(void *slabs) { return 0; }
static int on_event(void *slabs, void *event) { return 0; }
static int on_both(void *slabs, void *first, void *second) { return 0; }

int main(void) {
    streampool_backend_t backend = {
        .struct_size = sizeof backend, .name = "mine",
        .alloc = take, .free = give, .memory_info = measure,
        .create_event = create, .destroy_event = on_event, .record = on_both, .wait = on_both,
        .is_complete = is_complete, .synchronize_event = on_event, .synchronize = on_device,
    };
    streampool_queue_options_t options = {.struct_size = sizeof options};
    int slabs = 0, my_queue, blocks = 0;
    void *context = &slabs, *block;
    streampool_device_t *device;
    streampool_pool_t *pool;
    streampool_queue_t *queue;

    if (!streampool_backend_create(&backend, &context, 1, &device) &&
        !streampool_default_pool(device, STREAMPOOL_KIND_DEVICE, &pool) &&
        !streampool_queue_wrap(device, &my_queue, STREAMPOOL_BORROWED, &options, &queue)) {
        while (blocks < 1000 && !streampool_alloc(pool, queue, 4096, &block) &&
               !streampool_free(queue, block))
            blocks++;
    }
    printf("%d blocks from %d slab\n%s", blocks, slabs, streampool_last_error());
    return blocks != 1000;
}
