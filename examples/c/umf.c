/* streampool and UMF, both ways, over the operating system's memory. Needs no GPU.
 *
 *     cc umf.c $(pkg-config --cflags --libs streampool) -lumf
 */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <streampool_umf.h>
#include <umf/memory_pool.h>
#include <umf/providers/provider_os_memory.h>

/* Success is 0 in both libraries. */
static void check(int status) {
    if (status == 0) return;
    fprintf(stderr, "status %d: %s\n", status, streampool_last_error());
    exit(1);
}

int main(void) {
    umf_os_memory_provider_params_handle_t os;
    umf_memory_provider_handle_t provider;
    check(umfOsMemoryProviderParamsCreate(&os));
    check(umfMemoryProviderCreate(umfOsMemoryProviderOps(), os, &provider));
    check(umfOsMemoryProviderParamsDestroy(os));

    /* streampool as a UMF pool. */
    umf_memory_pool_handle_t umf_pool;
    check(umfPoolCreate(streampool_umf_pool_ops(), provider, NULL, 0, &umf_pool));
    char *text = umfPoolMalloc(umf_pool, 64);
    if (!text) check(umfPoolGetLastAllocationError(umf_pool));
    puts(strcpy(text, "allocated through UMF"));
    check(umfFree(text));
    check(umfPoolDestroy(umf_pool));

    /* A stream-ordered pool over the same provider. */
    streampool_device_t *device;
    streampool_queue_t *queue;
    streampool_pool_t *pool;
    streampool_pool_options_t options = {.struct_size = sizeof options, .limit = 64 << 20};
    check(streampool_device_get("host", 0, &device));
    check(streampool_queue_create(device, &queue));
    check(streampool_pool_create_umf(device, provider, &options, &pool));
    void *block;
    check(streampool_alloc(pool, queue, 1 << 20, &block));
    check(streampool_free(queue, block));
    puts("allocated in queue order");

    check(streampool_queue_destroy(queue));
    check(streampool_pool_destroy(pool));
    check(streampool_device_synchronize(device)); /* the provider has all its memory back */
    check(umfMemoryProviderDestroy(provider));
    return 0;
}
