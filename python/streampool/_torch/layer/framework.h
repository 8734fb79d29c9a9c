/* The library's unlisted calls for this layer. They are defined in `capi/src/adopt/`. */
#pragma once

#include <streampool.h>

extern "C" {

struct streampool_span_t {
    size_t base, size;
};

struct streampool_stream_state_t {
    /* Tells it from a later stream with the same handle. It is 0 if unknown, as in a capture. */
    uint64_t id;
    /* Whether it is part of a capture, even one that has failed but not ended. */
    bool capturing;
};

/* Asks about a live stream. Unlike CUDA's runtime, this gives the calling thread no context. */
streampool_stream_state_t streampool_framework_stream_state(const streampool_device_t *device,
                                                            void *stream);

/* On a registered `queue`, or with none on the bare `stream`, by PyTorch's rule for undeclared uses.
   The block is put down to PyTorch, and to this thread's line. */
streampool_status_t streampool_framework_alloc(const streampool_pool_t *pool,
                                               const streampool_queue_t *queue, void *stream,
                                               size_t size, void **ptr);

streampool_status_t streampool_framework_free(const streampool_pool_t *pool,
                                              const streampool_queue_t *queue, void *stream,
                                              void *ptr);

/* Puts a block from another call down to PyTorch in the same way. */
streampool_status_t streampool_framework_attribute(const streampool_pool_t *pool, void *ptr,
                                                   size_t size);

/* As `streampool_framework_free`, for a stream that may be gone.
   With an id of 0, no stream has the memory at once. */
streampool_status_t streampool_framework_free_absent(const streampool_pool_t *pool,
                                                     uint64_t stream_id, void *ptr);

/* Gives the driver all that is free, waiting for the device if that frees more. */
streampool_status_t streampool_framework_empty_cache(const streampool_pool_t *pool);

/* Releases what has finished above the pool's release threshold or limit. */
streampool_status_t streampool_framework_release_excess(const streampool_pool_t *pool);

/* Puts later private pools on slabs, unless the settings say otherwise. */
void streampool_framework_prefer_private_slabs();

/* For a block on a slab, that slab. Otherwise null, and the block's handle. */
struct streampool_tensor_export_t {
    void *slab;
    char handle[128];
};

/* Names a block for another process. It orders no work, and makes no driver call. */
streampool_status_t streampool_framework_export(const streampool_device_t *device, void *ptr,
                                                streampool_tensor_export_t *out);

/* Opens such a handle, whose block the sender keeps until `streampool_share_close`. */
streampool_status_t streampool_framework_open(const streampool_device_t *device, const char *handle,
                                              size_t size, void **ptr);

/* The private pools beside one pool. `pool/src/api/private.rs` describes each call. */
struct streampool_private_t;

struct streampool_private_id_t {
    uint64_t first, second;
};

/* A `MemPool`'s own allocator. No exception may leave its functions. */
struct streampool_supplier_t {
    void *user;
    void *(*alloc)(void *user, size_t size);
    void (*free)(void *user, void *slab);
    void (*destroy)(void *user);
};

/* They last as long as the process. */
streampool_private_t *streampool_private_create(const streampool_pool_t *pool,
                                                bool (*relieve)(void *user), void *user);

size_t streampool_private_users(streampool_private_t *, streampool_private_id_t);

/* It takes over the supplier, if there is one, whatever the result. */
streampool_status_t streampool_private_retain(streampool_private_t *, streampool_private_id_t,
                                              const streampool_supplier_t *supplier);

streampool_status_t streampool_private_release(streampool_private_t *, streampool_private_id_t,
                                               size_t *users);

streampool_status_t streampool_private_set_lends(streampool_private_t *, streampool_private_id_t,
                                                 bool lends);

streampool_status_t streampool_private_set_undivided(streampool_private_t *,
                                                     streampool_private_id_t);

/* `SIZE_MAX` is no limit. */
streampool_status_t streampool_private_set_allowed(streampool_private_t *, size_t bytes);

streampool_status_t streampool_private_alloc(streampool_private_t *, streampool_private_id_t,
                                             void *stream, size_t size, streampool_span_t *block);

/* If no pool has room, the id and the block are all 0. */
streampool_status_t streampool_private_borrow(streampool_private_t *, void *stream, size_t size,
                                              streampool_private_id_t *id,
                                              streampool_span_t *block);

streampool_status_t streampool_private_alloc_at(streampool_private_t *, streampool_private_id_t,
                                                void *stream, streampool_span_t block);

streampool_status_t streampool_private_record_use(streampool_private_t *,
                                                  const streampool_queue_t *queue, const void *ptr);

streampool_status_t streampool_private_free(streampool_private_t *, streampool_private_id_t,
                                            void *ptr);

streampool_status_t streampool_private_shed(streampool_private_t *);

/* Visits each run of the pool's addresses that has memory behind it, in order. */
streampool_status_t streampool_private_segments(
    streampool_private_t *,
    void (*visit)(void *user, streampool_span_t segment, bool small, streampool_private_id_t id),
    void *user);
}
