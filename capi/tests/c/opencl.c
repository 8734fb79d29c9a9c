/* The caller's own OpenCL context and queue. */

#include "check.h"

int clGetPlatformIDs(unsigned room, void **platforms, unsigned *count);
int clGetDeviceIDs(void *platform, uint64_t type, unsigned room, void **devices, unsigned *count);
void *clCreateContext(void *properties, unsigned count, void **devices, void *notify, void *user,
                      int *status);
void *clCreateCommandQueueWithProperties(void *context, void *device, void *properties, int *status);

static void a_context_of_the_callers(void) {
    streampool_queue_options_t options = {.struct_size = sizeof options};
    streampool_device_t *again, *built_in;
    void *platform, *native, *context, *stream;
    CHECK(!clGetPlatformIDs(1, &platform, NULL) && !clGetDeviceIDs(platform, 1, 1, &native, NULL));
    CHECK((context = clCreateContext(NULL, 1, &native, NULL, NULL, NULL)));
    CHECK((stream = clCreateCommandQueueWithProperties(context, native, NULL, NULL)));

    OK(streampool_device_wrap(backend, (size_t)native, context, &device));
    OK(streampool_device_wrap(backend, (size_t)native, context, &again));
    OK(streampool_device_get(backend, 0, &built_in));
    CHECK(again == device && built_in != device);
    OK(streampool_default_pool(device, STREAMPOOL_KIND_DEVICE, &pool));
    OK(streampool_queue_wrap(device, stream, STREAMPOOL_OWNED, &options, &queue));
    void *ptr = alloc(pool, queue, MIB);
    OK(streampool_fill(queue, ptr, 3, MIB));
    CHECK(byte_at(ptr) == 3);
    OK(streampool_free(queue, ptr));
    OK(streampool_queue_destroy(queue));
}

MAIN(CASE(a_context_of_the_callers))
