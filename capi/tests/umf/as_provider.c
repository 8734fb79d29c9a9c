/* A stream-ordered pool over a UMF provider, through the real libumf. */

#include "provider.h"

static streampool_device_t *host;
static const streampool_pool_options_t defaults = {.struct_size = sizeof defaults};

static void queues_share_what_the_provider_has_and_give_it_all_back(void) {
    umf_memory_provider_handle_t provider = counted_provider();
    streampool_queue_t *queues[2];
    streampool_pool_t *pool;
    void *block;
    counted.capacity = 8 * MIB;
    OK(streampool_pool_create_umf(host, provider, &defaults, &pool));
    for (int i = 0; i < 2; i++) OK(streampool_queue_create(host, &queues[i]));

    /* Only one block fits. Each is dirtied, and zeroed again by the other queue. */
    streampool_request_t request = {.struct_size = sizeof request, .size = 6 * MIB, .zeroed = true};
    for (int round = 0; round < 6; round++) {
        streampool_queue_t *queue = queues[round % 2];
        OK(streampool_alloc_with(pool, queue, &request, &block));
        OK(streampool_queue_synchronize(queue));
        EXPECT(counted.held >= request.size && all_are(block, 0, request.size));
        OK(streampool_free(queue, memset(block, 0xff, request.size)));
    }
    EXPECT(streampool_alloc(pool, queues[0], 9 * MIB, &block) == STREAMPOOL_OUT_OF_MEMORY);

    /* A block outlives its pool, and the last free and a synchronisation empty the provider. */
    OK(streampool_alloc(pool, queues[0], 8 * MIB, &block));
    OK(streampool_pool_destroy(pool));
    OK(streampool_free(queues[0], memset(block, 1, 8 * MIB)));
    for (int i = 0; i < 2; i++) OK(streampool_queue_destroy(queues[i]));
    OK(streampool_device_synchronize(host));
    OK(umfMemoryProviderDestroy(provider));
}

static void a_providers_failure_is_not_exhaustion(void) {
    umf_memory_provider_handle_t provider = counted_provider();
    streampool_pool_t *pool;
    void *block;
    counted.capacity = 0;
    counted.refusal = UMF_RESULT_ERROR_UNKNOWN;
    OK(streampool_pool_create_umf(host, provider, &defaults, &pool));
    EXPECT(streampool_alloc_bare(pool, NULL, 1, 0, &block) == STREAMPOOL_DRIVER_ERROR);
    EXPECT(strstr(streampool_last_error(), "umfMemoryProviderAlloc"));
    OK(streampool_pool_destroy(pool));
    OK(umfMemoryProviderDestroy(provider));
}

static void bad_arguments_are_refused(void) {
    umf_memory_provider_handle_t provider = counted_provider();
    streampool_pool_options_t pages = defaults, memory = defaults;
    streampool_pool_t *pool;
    pages.settings = "backing=pages";
    memory.memory = &pool;
    EXPECT(streampool_pool_create_umf(host, provider, &pages, &pool) == STREAMPOOL_BAD_SETTING);
    streampool_status_t refused[] = {
        streampool_pool_create_umf(host, provider, &memory, &pool),
        streampool_pool_create_umf(NULL, provider, &defaults, &pool),
        streampool_pool_create_umf(host, NULL, &defaults, &pool),
        streampool_pool_create_umf(host, provider, &defaults, NULL),
    };
    for (size_t i = 0; i < sizeof refused / sizeof *refused; i++)
        EXPECT(refused[i] == STREAMPOOL_INVALID_ARGUMENT);
    /* Null options are no mistake: they mean the defaults. */
    OK(streampool_pool_create_umf(host, provider, NULL, &pool));
    OK(streampool_pool_destroy(pool));
    OK(umfMemoryProviderDestroy(provider));
}

int main(void) {
    OK(streampool_device_get("host", 0, &host));
    queues_share_what_the_provider_has_and_give_it_all_back();
    a_providers_failure_is_not_exhaustion();
    bad_arguments_are_refused();
    return 0;
}
