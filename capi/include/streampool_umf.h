/* streampool and the Unified Memory Framework (UMF) 1.x, both ways:
 *
 * - streampool_umf_pool_ops() is streampool as a UMF pool;
 * - streampool_pool_create_umf() is a stream-ordered pool over any UMF provider.
 *
 * Link libumf yourself, shared or static. This header hands its functions to libstreampool, which
 * does not depend on it. After a failure, streampool_last_error() says why.
 */

#ifndef STREAMPOOL_UMF_H
#define STREAMPOOL_UMF_H

#include <streampool.h>
#include <umf/memory_pool_ops.h>
#include <umf/memory_provider.h>

#ifdef __cplusplus
extern "C" {
#endif

/** The `params` of umfPoolCreate. Null means all zeros: host memory, with no limit. */
typedef struct streampool_umf_params_t {
    /** The size of this struct. */
    size_t struct_size;
    /**
     * The device whose work uses the memory. A free then takes effect after all work already on
     * it, without waiting, and calloc and realloc use its fills and copies. Null means memory that
     * only the host uses, as malloc's.
     */
    const streampool_device_t *device;
    /** The kind of memory that the provider gives. */
    streampool_kind_t kind;
    /** A promise that no work uses a block when it is freed, which makes it reusable at once. */
    bool idle_frees;
    /** Null, or a list such as "limit=8GiB,initial_size=1GiB". */
    const char *settings;
} streampool_umf_params_t;

/* What the two functions at the end are made of. Programs link to these through them, so they
 * are kept; but do not call them yourself. */

typedef struct streampool_umf_calls_t {
    size_t struct_size;
    umf_memory_provider_handle_t provider;
    umf_result_t (*alloc)(umf_memory_provider_handle_t, size_t, size_t, void **);
    umf_result_t (*free)(umf_memory_provider_handle_t, void *, size_t);
    umf_result_t (*native_error)(umf_memory_provider_handle_t, const char **, int32_t *);
    umf_result_t (*name)(umf_memory_provider_handle_t, const char **);
} streampool_umf_calls_t;

streampool_status_t streampool_umf_detail_create(const streampool_device_t *device,
                                               const streampool_umf_calls_t *calls,
                                               const streampool_pool_options_t *options,
                                               streampool_pool_t **pool);
umf_result_t streampool_umf_initialize(const streampool_umf_calls_t *calls, const void *params,
                                       void **pool);
umf_result_t streampool_umf_finalize(void *pool);
void *streampool_umf_malloc(void *pool, size_t size);
void *streampool_umf_calloc(void *pool, size_t count, size_t size);
void *streampool_umf_realloc(void *pool, void *ptr, size_t size);
void *streampool_umf_aligned_malloc(void *pool, size_t size, size_t alignment);
umf_result_t streampool_umf_malloc_usable_size(void *pool, const void *ptr, size_t *size);
umf_result_t streampool_umf_free(void *pool, void *ptr);
umf_result_t streampool_umf_get_last_allocation_error(void *pool);
umf_result_t streampool_umf_trim_memory(void *pool, size_t keep);
umf_result_t streampool_umf_ctl(void *pool, const char *name, void *value, size_t size,
                                umf_ctl_query_type_t query);

static inline streampool_umf_calls_t streampool_umf_calls(umf_memory_provider_handle_t provider) {
    streampool_umf_calls_t calls = {
        sizeof calls,
        provider,
        umfMemoryProviderAlloc,
        umfMemoryProviderFree,
        umfMemoryProviderGetLastNativeError,
        umfMemoryProviderGetName,
    };
    return calls;
}

static inline umf_result_t streampool_umf_on_initialize(umf_memory_provider_handle_t provider,
                                                        const void *params, void **pool) {
    streampool_umf_calls_t calls = streampool_umf_calls(provider);
    return streampool_umf_initialize(&calls, params, pool);
}

static inline umf_result_t streampool_umf_on_get_name(void *pool, const char **name) {
    (void)pool;
    if (!name) return UMF_RESULT_ERROR_INVALID_ARGUMENT;
    *name = "streampool";
    return UMF_RESULT_SUCCESS;
}

static inline umf_result_t streampool_umf_on_ctl(void *pool, umf_ctl_query_source_t source,
                                                 const char *name, void *value, size_t size,
                                                 umf_ctl_query_type_t query, va_list arguments) {
    (void)source;
    (void)arguments;
    return streampool_umf_ctl(pool, name, value, size, query);
}

/**
 * The `ops` of umfPoolCreate. Nothing in that table takes a queue, so the pool is synchronous: a
 * new block can be used at once by anything. umfPoolDestroy waits for pending frees.
 */
static inline const umf_memory_pool_ops_t *streampool_umf_pool_ops(void) {
    static const umf_memory_pool_ops_t ops = {
        UMF_POOL_OPS_VERSION_CURRENT,
        streampool_umf_on_initialize,
        streampool_umf_finalize,
        streampool_umf_malloc,
        streampool_umf_calloc,
        streampool_umf_realloc,
        streampool_umf_aligned_malloc,
        streampool_umf_malloc_usable_size,
        streampool_umf_free,
        streampool_umf_get_last_allocation_error,
        streampool_umf_on_get_name,
        streampool_umf_on_ctl,
#if UMF_POOL_OPS_VERSION_CURRENT >= UMF_MAKE_VERSION(1, 1)
        streampool_umf_trim_memory,
#endif
    };
    return &ops;
}

/**
 * As streampool_pool_create, but the pool takes its slabs from `provider`, whose memory is of
 * `options->kind` and within reach of `device`.
 *
 * The provider stays the caller's. It may be destroyed once the pool is destroyed, its blocks are
 * freed, and streampool_device_synchronize has then returned.
 */
static inline streampool_status_t streampool_pool_create_umf(
    const streampool_device_t *device, umf_memory_provider_handle_t provider,
    const streampool_pool_options_t *options, streampool_pool_t **pool) {
    streampool_umf_calls_t calls = streampool_umf_calls(provider);
    return streampool_umf_detail_create(device, &calls, options, pool);
}

#ifdef __cplusplus
}
#endif

#endif
