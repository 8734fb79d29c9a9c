/* UMF's OS provider, behind one that counts its bytes and can be made to refuse. */

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <streampool_umf.h>
#include <umf/memory_pool.h>
#include <umf/providers/provider_os_memory.h>

#define MIB ((size_t)1 << 20)

#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (condition) break;                                                                      \
        fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #condition,             \
                streampool_last_error());                                                          \
        exit(1);                                                                                   \
    } while (0)

/* Success is 0 in UMF, streampool and CUDA. */
#define OK(call) EXPECT((call) == 0)

static struct {
    umf_memory_provider_handle_t os;
    const char *name;
    atomic_size_t held;
    size_t capacity;
    /* What an allocation past the capacity returns. */
    umf_result_t refusal;
} counted;

static umf_result_t counted_initialize(const void *params, void **self) {
    umf_os_memory_provider_params_handle_t os;
    OK(umfOsMemoryProviderParamsCreate(&os));
    OK(umfMemoryProviderCreate(umfOsMemoryProviderOps(), os, &counted.os));
    counted.name = "counted";
    counted.capacity = 1024 * MIB;
    counted.refusal = UMF_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    *self = &counted;
    return umfOsMemoryProviderParamsDestroy(os);
}

static umf_result_t counted_finalize(void *self) {
    EXPECT(counted.held == 0);
    return umfMemoryProviderDestroy(counted.os);
}

static umf_result_t counted_alloc(void *self, size_t size, size_t alignment, void **ptr) {
    if (counted.held + size > counted.capacity) return counted.refusal;
    OK(umfMemoryProviderAlloc(counted.os, size, alignment, ptr));
    counted.held += size;
    return UMF_RESULT_SUCCESS;
}

static umf_result_t counted_free(void *self, void *ptr, size_t size) {
    counted.held -= size;
    return umfMemoryProviderFree(counted.os, ptr, size);
}

static umf_result_t counted_native_error(void *self, const char **message, int32_t *code) {
    *message = "the test's own refusal";
    *code = 42;
    return UMF_RESULT_SUCCESS;
}

static umf_result_t counted_recommended_page(void *self, size_t size, size_t *page) {
    return umfMemoryProviderGetRecommendedPageSize(counted.os, size, page);
}

static umf_result_t counted_least_page(void *self, const void *ptr, size_t *page) {
    return umfMemoryProviderGetMinPageSize(counted.os, ptr, page);
}

static umf_result_t counted_cache_line(void *self, size_t *size) {
    return umfMemoryProviderGetCacheLineSize(counted.os, size);
}

static umf_result_t counted_name(void *self, const char **name) {
    *name = self ? counted.name : "counted";
    return UMF_RESULT_SUCCESS;
}

/* One at a time. Destroying it checks that it has all its memory back. */
static inline umf_memory_provider_handle_t counted_provider(void) {
    static const umf_memory_provider_ops_t ops = {
        .version = UMF_PROVIDER_OPS_VERSION_CURRENT,
        .initialize = counted_initialize,
        .finalize = counted_finalize,
        .alloc = counted_alloc,
        .free = counted_free,
        .get_last_native_error = counted_native_error,
        .get_recommended_page_size = counted_recommended_page,
        .get_min_page_size = counted_least_page,
        .get_name = counted_name,
        .get_cache_line_size = counted_cache_line,
    };
    umf_memory_provider_handle_t provider;
    OK(umfMemoryProviderCreate(&ops, NULL, &provider));
    return provider;
}

static inline bool all_are(const void *bytes, int value, size_t size) {
    const unsigned char *at = bytes;
    return size == 0 || (at[0] == (unsigned char)value && !memcmp(at, at + 1, size - 1));
}
