/* The library's unlisted calls for this layer. `capi/src/adopt/framework.rs` defines them. */
#pragma once

#include <streampool.h>

extern "C" {

struct streampool_span_t {
    size_t base, size;
};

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

streampool_status_t streampool_framework_arena_create(const streampool_device_t *device,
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
