/* streampool: a stream-ordered memory pool for accelerators.
 *
 * Generated from the Rust sources by `UPDATE_HEADER=1 cargo test -p streampool-capi --test header`.
 *
 * - A call returns a status. After a failure, streampool_last_error() says why.
 * - Any thread may make any call. A handle must not be in use while it is destroyed.
 * - A null handle, string, struct or output is an error. Pointers to blocks and native streams
 *   may be null where their description says so.
 * - A struct that starts with `struct_size` can grow. Zero it and set that field to its size, as
 *   in `streampool_stats_t stats = {.struct_size = sizeof stats};`. A zero is the default.
 */

#ifndef STREAMPOOL_H
#define STREAMPOOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/**
 * How a call ended. After a failure the pool stays usable and has lost nothing. Later versions
 * may add failures.
 */
typedef enum streampool_status_t {
    /**
     * The call did its work.
     */
    STREAMPOOL_SUCCESS = 0,
    /**
     * The request does not fit the limit or the device. The message has the pool's figures.
     */
    STREAMPOOL_OUT_OF_MEMORY = 1,
    /**
     * An argument is null, out of range or against the call's rules.
     */
    STREAMPOOL_INVALID_ARGUMENT = 2,
    /**
     * The address is a pool's, but no live block holds it.
     */
    STREAMPOOL_DOUBLE_FREE = 3,
    /**
     * The address is in no pool.
     */
    STREAMPOOL_FOREIGN_POINTER = 4,
    /**
     * The address is inside a block, and the call needs its start.
     */
    STREAMPOOL_INTERIOR_POINTER = 5,
    /**
     * A handle belongs to another device or back end.
     */
    STREAMPOOL_WRONG_DEVICE = 6,
    /**
     * The call would end a graph capture in error.
     */
    STREAMPOOL_CAPTURING = 7,
    /**
     * A setting is unknown, or has a value that cannot be used.
     */
    STREAMPOOL_BAD_SETTING = 8,
    /**
     * The back end has no driver or no such device on this machine.
     */
    STREAMPOOL_UNAVAILABLE = 9,
    /**
     * The back end, or this version of the library, cannot do what was asked.
     */
    STREAMPOOL_UNSUPPORTED = 10,
    /**
     * A driver call failed. The message has the call and its status.
     */
    STREAMPOOL_DRIVER_ERROR = 11,
    /**
     * The device is gone, or its context is unusable.
     */
    STREAMPOOL_DEVICE_LOST = 12,
    /**
     * The driver has shut down, as it does at exit. Frees still succeed.
     */
    STREAMPOOL_SHUT_DOWN = 13,
    /**
     * This process was forked after the back end had started. Frees succeed and do nothing.
     */
    STREAMPOOL_FORKED = 14,
    /**
     * A bug in streampool.
     */
    STREAMPOOL_INTERNAL_ERROR = 15,
} streampool_status_t;

/**
 * Whether a queue runs its work in the order of submission.
 */
typedef enum streampool_order_t {
    /**
     * In order for a new queue, and what the driver says for a wrapped one.
     */
    STREAMPOOL_ORDER_DEFAULT = 0,
    /**
     * Each piece of work starts after the one before has finished.
     */
    STREAMPOOL_IN_ORDER = 1,
    /**
     * Only events order work.
     */
    STREAMPOOL_OUT_OF_ORDER = 2,
} streampool_order_t;

/**
 * Who destroys a wrapped handle.
 */
typedef enum streampool_ownership_t {
    /**
     * The caller does, after the wrapper is gone.
     */
    STREAMPOOL_BORROWED = 0,
    /**
     * The wrapper does, when it is destroyed.
     */
    STREAMPOOL_OWNED = 1,
} streampool_ownership_t;

/**
 * Where memory lives, and who can reach it.
 */
typedef enum streampool_kind_t {
    /**
     * On the device.
     */
    STREAMPOOL_KIND_DEVICE = 0,
    /**
     * Pinned on the host, and reachable from the device.
     */
    STREAMPOOL_KIND_HOST = 1,
    /**
     * Managed: the driver migrates it between host and device.
     */
    STREAMPOOL_KIND_SHARED = 2,
} streampool_kind_t;

/**
 * A device. Each has one handle, which lasts as long as the process.
 */
typedef struct streampool_device_t streampool_device_t;

/**
 * Queue-ordered allocation of one kind of one device's memory.
 */
typedef struct streampool_pool_t streampool_pool_t;

/**
 * What a call is ordered on. It is one of:
 *
 * - a registered queue, which is the fastest, as a pair on it makes no driver call;
 * - a bare stream, from `streampool_queue_bare`;
 * - no queue, from `streampool_no_queue`.
 */
typedef struct streampool_queue_t streampool_queue_t;

/**
 * What describes a device to people and to other processes.
 */
typedef struct streampool_device_info_t {
    /**
     * The size of this struct, which the caller sets.
     */
    size_t struct_size;
    /**
     * The back end's name.
     */
    char backend[64];
    /**
     * The product name.
     */
    char name[256];
    /**
     * Its position in the back end.
     */
    size_t ordinal;
    /**
     * Bytes of device memory.
     */
    size_t total_memory;
    /**
     * The same in every process, unlike the ordinal. All zeros if it has none.
     */
    uint8_t uuid[16];
    /**
     * Whether it is a GPU or another accelerator, rather than the host's processor.
     */
    bool accelerator;
} streampool_device_info_t;

/**
 * How to make or wrap a queue.
 */
typedef struct streampool_queue_options_t {
    /**
     * The size of this struct.
     */
    size_t struct_size;
    /**
     * Whether the queue orders its own work.
     */
    enum streampool_order_t order;
    /**
     * Record an event at each free, rather than when another queue wants the memory. Set it for
     * a queue that blocks on future work, such as a collective, where a late event can deadlock.
     */
    bool no_late_fences;
} streampool_queue_options_t;

/**
 * The settings of a new pool. For device memory, what is not set here comes from the `STREAMPOOL`
 * environment variable.
 */
typedef struct streampool_pool_options_t {
    /**
     * The size of this struct.
     */
    size_t struct_size;
    /**
     * The kind of memory.
     */
    enum streampool_kind_t kind;
    /**
     * A hint that kernels never write the pool's memory. Fills and copies still may.
     */
    bool read_only;
    /**
     * The most bytes that the pool ever holds, or 0 to leave that to `settings`.
     */
    size_t limit;
    /**
     * Null, or a list such as "initial_size=1GiB,backing=slabs". The names are alignment,
     * backing, headroom, initial_size, limit, pending_budget, release_threshold and slack.
     */
    const char *settings;
    /**
     * Null, or idle memory of the caller's to divide. The pool then never grows, and the memory
     * must stay valid until the pool and its blocks are gone and their work is done.
     */
    void *memory;
    /**
     * The bytes at `memory`.
     */
    size_t memory_size;
    /**
     * Null, or called with no lock held before a request of `size` bytes blocks the host or
     * fails. If it returns true the request is tried again, while each call frees something.
     */
    bool (*on_out_of_memory)(void *user, size_t size);
    /**
     * Passed to `on_out_of_memory`, on any thread.
     */
    void *user;
} streampool_pool_options_t;

/**
 * What to allocate.
 */
typedef struct streampool_request_t {
    /**
     * The size of this struct.
     */
    size_t struct_size;
    /**
     * The bytes wanted.
     */
    size_t size;
    /**
     * A power of two, or 0 for the pool's alignment, which is 256 unless set.
     */
    size_t alignment;
    /**
     * Fill the block with zeros in queue order, whether it is new or reused.
     */
    bool zeroed;
} streampool_request_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Why this thread's last failed call failed, or an empty string. A success leaves it as it is.
 * The text is valid until the thread's next failure or its end.
 */
const char *streampool_last_error(void);

/**
 * The library's version, such as "0.1.0".
 */
const char *streampool_version(void);

/**
 * Counts the devices of a back end: "host", "sim", "cuda", "hip", "level-zero" or "opencl".
 * With none, the status is `STREAMPOOL_UNAVAILABLE`, the count 0, and the message says why.
 */
enum streampool_status_t streampool_device_count(const char *backend, size_t *count);

/**
 * Gets a back end's device by the vendor's ordinal. The first call starts the driver.
 */
enum streampool_status_t streampool_device_get(const char *backend,
                                               size_t ordinal,
                                               struct streampool_device_t **device);

/**
 * Gets the first real GPU, or else the host.
 */
enum streampool_status_t streampool_default_device(struct streampool_device_t **device);

/**
 * Describes a device.
 */
enum streampool_status_t streampool_device_info(const struct streampool_device_t *device,
                                                struct streampool_device_info_t *info);

/**
 * Blocks until all work on the device is done. Its pools then return what is above their release
 * thresholds, and destroyed pools what they have left.
 */
enum streampool_status_t streampool_device_synchronize(const struct streampool_device_t *device);

/**
 * Makes a registered, in-order queue.
 */
enum streampool_status_t streampool_queue_create(const struct streampool_device_t *device,
                                                 struct streampool_queue_t **queue);

/**
 * Makes a registered queue with options.
 */
enum streampool_status_t streampool_queue_create_with(const struct streampool_device_t *device,
                                                      const struct streampool_queue_options_t *options,
                                                      struct streampool_queue_t **queue);

/**
 * Registers a stream that was made elsewhere: a `CUstream`, `hipStream_t`, immediate command list
 * or `cl_command_queue`. Null is the legacy default stream, where there is one.
 *
 * The stream must outlive the handle, and any graph capture that it joins must be announced.
 */
enum streampool_status_t streampool_queue_wrap(const struct streampool_device_t *device,
                                               void *stream,
                                               enum streampool_ownership_t ownership,
                                               const struct streampool_queue_options_t *options,
                                               struct streampool_queue_t **queue);

/**
 * Names a stream without registering it, and makes no driver call. Null is the legacy default
 * stream, where there is one.
 *
 * The stream need only be alive during calls that take the handle. It may be captured with no
 * announcement, and may be the per-thread default stream. Each free on it records an event.
 */
enum streampool_status_t streampool_queue_bare(const struct streampool_device_t *device,
                                               void *stream,
                                               struct streampool_queue_t **queue);

/**
 * Gets the handle that stands for no queue, which need not be destroyed. A block allocated on it
 * can be used at once by anything, and a free takes effect after all work already on the device.
 */
enum streampool_status_t streampool_no_queue(const struct streampool_device_t *device,
                                             struct streampool_queue_t **queue);

/**
 * Destroys a queue's handle, and its stream if it owns one. Does not wait, and its blocks stay
 * valid.
 */
enum streampool_status_t streampool_queue_destroy(struct streampool_queue_t *queue);

/**
 * Gets the vendor's handle of a queue, to launch work on. It stays the queue's.
 */
enum streampool_status_t streampool_queue_native(const struct streampool_queue_t *queue,
                                                 void **stream);

/**
 * Blocks until all work on the queue is done, or with no queue, all work on the device.
 */
enum streampool_status_t streampool_queue_synchronize(const struct streampool_queue_t *queue);

/**
 * Gets the pool that everything using this copy of the library shares for one kind of a device's
 * memory. It is made on first use, with the settings in the `STREAMPOOL` environment variable,
 * and need not be destroyed.
 */
enum streampool_status_t streampool_default_pool(const struct streampool_device_t *device,
                                                 enum streampool_kind_t kind,
                                                 struct streampool_pool_t **pool);

/**
 * Makes a pool of the caller's own.
 */
enum streampool_status_t streampool_pool_create(const struct streampool_device_t *device,
                                                const struct streampool_pool_options_t *options,
                                                struct streampool_pool_t **pool);

/**
 * Destroys a pool, and does not wait. Live blocks stay valid and can still be freed; memory goes
 * back to the driver as their frees complete. A default pool is left as it is.
 */
enum streampool_status_t streampool_pool_destroy(struct streampool_pool_t *pool);

/**
 * Returns completed frees to the driver until at most `keep` bytes are held, and says how many
 * bytes that was. It waits for no pending free, but a driver may wait to free a slab.
 */
enum streampool_status_t streampool_pool_trim(const struct streampool_pool_t *pool,
                                              size_t keep,
                                              size_t *released);

/**
 * Sets the limit, trimming if need be, or removes it with `SIZE_MAX`. If the pool still holds
 * more, that is an error and the old limit stays.
 */
enum streampool_status_t streampool_pool_set_limit(const struct streampool_pool_t *pool,
                                                   size_t limit);

/**
 * Lets `peer` reach all of the pool's memory, present and future.
 */
enum streampool_status_t streampool_pool_allow_peer(const struct streampool_pool_t *pool,
                                                    const struct streampool_device_t *peer);

/**
 * Allocates `size` bytes, for work put on `queue` from now on and for queues that are ordered
 * after that. Does not wait for the device, but for a last attempt before running out of memory.
 * Size 0 gives a null pointer, and so does a failure.
 */
enum streampool_status_t streampool_alloc(const struct streampool_pool_t *pool,
                                          const struct streampool_queue_t *queue,
                                          size_t size,
                                          void **ptr);

/**
 * Frees a block of any pool of the queue's back end, after the work already on `queue` and after
 * the block's declared uses. Does not wait. A null `ptr` does nothing.
 *
 * `queue` must be ordered after the allocation, and after all undeclared work on the block.
 */
enum streampool_status_t streampool_free(const struct streampool_queue_t *queue, void *ptr);

/**
 * As `streampool_alloc`, with an alignment or zeros.
 */
enum streampool_status_t streampool_alloc_with(const struct streampool_pool_t *pool,
                                               const struct streampool_queue_t *queue,
                                               const struct streampool_request_t *request,
                                               void **ptr);

/**
 * As `streampool_alloc` on a bare stream of the pool's device, with no handle to make.
 * `alignment` is a power of two, or 0 for the pool's.
 */
enum streampool_status_t streampool_alloc_bare(const struct streampool_pool_t *pool,
                                               void *stream,
                                               size_t size,
                                               size_t alignment,
                                               void **ptr);

/**
 * As `streampool_free` on a bare stream of `device`, with no handle to make.
 */
enum streampool_status_t streampool_free_bare(const struct streampool_device_t *device,
                                              void *stream,
                                              void *ptr);

/**
 * Frees a block that any queue can have at once, but for its declared uses and graphs. Its queue
 * must have passed the allocation, and all undeclared work on it must have finished.
 */
enum streampool_status_t streampool_free_idle(const struct streampool_device_t *device, void *ptr);

/**
 * Declares that `queue`, of any device of the back end, uses the block that holds `ptr`. The
 * block's free then also waits for that queue: for its work up to the free if it is registered,
 * and up to now if it is bare. A null `ptr` does nothing.
 */
enum streampool_status_t streampool_record_use(const struct streampool_queue_t *queue,
                                               const void *ptr);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* STREAMPOOL_H */
