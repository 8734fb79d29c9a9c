/* The library's unlisted calls for this layer. `capi/src/adopt/framework.rs` defines them. */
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

/* On a bare stream, by PyTorch's rule for undeclared uses. */
streampool_status_t streampool_framework_alloc_bare(const streampool_pool_t *pool, void *stream,
                                                    size_t size, void **ptr);

streampool_status_t streampool_framework_free_bare(const streampool_pool_t *pool, void *stream,
                                                   void *ptr);

/* The same for a stream that may be gone. With an id of 0, no stream has the memory at once. */
streampool_status_t streampool_framework_free_absent(const streampool_pool_t *pool,
                                                     uint64_t stream_id, void *ptr);

/* Gives the driver all that is free, waiting for the device if that frees more. */
streampool_status_t streampool_framework_empty_cache(const streampool_pool_t *pool);

/* Releases what has finished above the pool's release threshold or limit. */
streampool_status_t streampool_framework_release_excess(const streampool_pool_t *pool);

/* Visits each run of addresses that has memory behind it, in order. */
streampool_status_t streampool_framework_segments(const streampool_pool_t *pool,
                                                  void (*visit)(void *user,
                                                                streampool_span_t segment,
                                                                bool small),
                                                  void *user);

/* As `streampool_pool_set_limit`, but a pool that cannot shrink so far just stops growing. */
streampool_status_t streampool_framework_limit_growth(const streampool_pool_t *pool, size_t limit);

/* Divides its owner's slabs, as `pool/src/heap/arena.rs` describes. It takes one call at a time. */
struct streampool_arena_t;

/* Its slabs are blocks of `pool`, unless they are `foreign`. */
streampool_status_t streampool_framework_arena_create(const streampool_pool_t *pool, bool foreign,
                                                      bool undivided, streampool_arena_t **arena);

streampool_status_t streampool_framework_arena_destroy(streampool_arena_t *arena);

/* With no room, `block` has a base of 0 and the size of the slab to add. */
streampool_status_t streampool_framework_arena_alloc(streampool_arena_t *arena, void *stream,
                                                     size_t size, streampool_span_t *block);

streampool_status_t streampool_framework_arena_add_slab(streampool_arena_t *arena, void *stream,
                                                        size_t request, streampool_span_t slab);

/* With no empty slab, `slab` has a base of 0. */
streampool_status_t streampool_framework_arena_take_empty_slab(streampool_arena_t *arena,
                                                               streampool_span_t *slab);

streampool_status_t streampool_framework_arena_alloc_at(streampool_arena_t *arena,
                                                        streampool_span_t block);

streampool_status_t streampool_framework_arena_record_use(streampool_arena_t *arena,
                                                          const streampool_queue_t *queue,
                                                          const void *ptr);

streampool_status_t streampool_framework_arena_free(streampool_arena_t *arena, void *ptr);
}
