/* streampool: a stream-ordered memory pool for accelerators.
 *
 * Generated from the Rust sources by `UPDATE_HEADER=1 cargo test -p streampool-capi --test header`.
 *
 * - A call returns a status. After a failure, streampool_last_error() says why.
 * - Any thread may make any call. A handle must not be in use while it is destroyed.
 * - Null `options` are the defaults. Any other null handle, string, struct or output is an error,
 *   but pools, blocks and native streams may be null where their description says so.
 * - A struct that starts with `struct_size` can grow. Zero it and set that field to its size, as
 *   in `streampool_stats_t stats = {.struct_size = sizeof stats};`. A zero is the default.
 * - Later versions may add values to an enum, so give a `switch` a default.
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
enum streampool_status_t
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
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
    /**
     * A hint would have been ignored, and the back end is strict.
     */
    STREAMPOOL_ADAPTER_SPECIFIC = 16,
    /**
     * The bytes are not a share handle that this version can read.
     */
    STREAMPOOL_BAD_HANDLE = 17,
    /**
     * The share handle was withdrawn, or its block was freed.
     */
    STREAMPOOL_STALE_HANDLE = 18,
    /**
     * Sharing failed in another way, as when the other process has gone.
     */
    STREAMPOOL_SHARE_ERROR = 19,
    /**
     * The block is asleep, so there is no memory behind it.
     */
    STREAMPOOL_ASLEEP = 20,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum streampool_status_t streampool_status_t;
#else
typedef int32_t streampool_status_t;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * Whether a queue runs its work in the order of submission.
 */
enum streampool_order_t
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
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
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum streampool_order_t streampool_order_t;
#else
typedef int32_t streampool_order_t;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * Who destroys a wrapped handle.
 */
enum streampool_ownership_t
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * The caller does, after the wrapper is gone.
     */
    STREAMPOOL_BORROWED = 0,
    /**
     * The wrapper does, when it is destroyed.
     */
    STREAMPOOL_OWNED = 1,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum streampool_ownership_t streampool_ownership_t;
#else
typedef int32_t streampool_ownership_t;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * Where memory lives, and who can reach it.
 */
enum streampool_kind_t
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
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
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum streampool_kind_t streampool_kind_t;
#else
typedef int32_t streampool_kind_t;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * What a pool's memory is made of. Later versions may add others.
 */
enum streampool_backing_t
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Physical pages that move to where they are needed.
     */
    STREAMPOOL_BACKING_PAGES = 1,
    /**
     * Plain driver allocations.
     */
    STREAMPOOL_BACKING_SLABS = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum streampool_backing_t streampool_backing_t;
#else
typedef int32_t streampool_backing_t;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * Why a hint was ignored. Later versions may add reasons.
 */
enum streampool_reason_t
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * It was not: there is no warning.
     */
    STREAMPOOL_REASON_NONE = 0,
    /**
     * The memory is of another kind, or is unknown to the driver.
     */
    STREAMPOOL_REASON_NOT_SHARED = 1,
    /**
     * The vendor's interface has no such hint.
     */
    STREAMPOOL_REASON_BACKEND = 2,
    /**
     * The device lacks a capability.
     */
    STREAMPOOL_REASON_DEVICE = 3,
    /**
     * Each page of the range also holds other blocks, which the advice would reach.
     */
    STREAMPOOL_REASON_SHARED_PAGE = 4,
    /**
     * The queue is capturing a graph.
     */
    STREAMPOOL_REASON_CAPTURING = 5,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum streampool_reason_t streampool_reason_t;
#else
typedef int32_t streampool_reason_t;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * Where a prefetch moves shared memory.
 */
enum streampool_destination_t
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * The queue's device.
     */
    STREAMPOOL_TO_DEVICE = 0,
    /**
     * The host.
     */
    STREAMPOOL_TO_HOST = 1,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum streampool_destination_t streampool_destination_t;
#else
typedef int32_t streampool_destination_t;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * Hints about shared memory, with Unified Runtime's meanings and values. Join them with `|`.
 */
enum streampool_advice_t
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Clears all earlier advice.
     */
    STREAMPOOL_ADVICE_DEFAULT = (1 << 0),
    /**
     * Mostly read, so each reader may keep a copy.
     */
    STREAMPOOL_ADVICE_SET_READ_MOSTLY = (1 << 1),
    /**
     * Undoes `SET_READ_MOSTLY`.
     */
    STREAMPOOL_ADVICE_CLEAR_READ_MOSTLY = (1 << 2),
    /**
     * Best kept on the queue's device.
     */
    STREAMPOOL_ADVICE_SET_PREFERRED_LOCATION = (1 << 3),
    /**
     * Undoes `SET_PREFERRED_LOCATION`.
     */
    STREAMPOOL_ADVICE_CLEAR_PREFERRED_LOCATION = (1 << 4),
    /**
     * Mostly accessed without atomics.
     */
    STREAMPOOL_ADVICE_SET_NON_ATOMIC_MOSTLY = (1 << 5),
    /**
     * Undoes `SET_NON_ATOMIC_MOSTLY`.
     */
    STREAMPOOL_ADVICE_CLEAR_NON_ATOMIC_MOSTLY = (1 << 6),
    /**
     * Best cached.
     */
    STREAMPOOL_ADVICE_BIAS_CACHED = (1 << 7),
    /**
     * Best not cached.
     */
    STREAMPOOL_ADVICE_BIAS_UNCACHED = (1 << 8),
    /**
     * The queue's device will access it, so keep it mapped there.
     */
    STREAMPOOL_ADVICE_SET_ACCESSED_BY_DEVICE = (1 << 9),
    /**
     * Undoes `SET_ACCESSED_BY_DEVICE`.
     */
    STREAMPOOL_ADVICE_CLEAR_ACCESSED_BY_DEVICE = (1 << 10),
    /**
     * The host will access it, so keep it mapped there.
     */
    STREAMPOOL_ADVICE_SET_ACCESSED_BY_HOST = (1 << 11),
    /**
     * Undoes `SET_ACCESSED_BY_HOST`.
     */
    STREAMPOOL_ADVICE_CLEAR_ACCESSED_BY_HOST = (1 << 12),
    /**
     * Best kept on the host.
     */
    STREAMPOOL_ADVICE_SET_PREFERRED_LOCATION_HOST = (1 << 13),
    /**
     * Undoes `SET_PREFERRED_LOCATION_HOST`.
     */
    STREAMPOOL_ADVICE_CLEAR_PREFERRED_LOCATION_HOST = (1 << 14),
    /**
     * Needs to be coherent only at synchronisation points.
     */
    STREAMPOOL_ADVICE_SET_NON_COHERENT_MEMORY = (1 << 15),
    /**
     * Undoes `SET_NON_COHERENT_MEMORY`.
     */
    STREAMPOOL_ADVICE_CLEAR_NON_COHERENT_MEMORY = (1 << 16),
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum streampool_advice_t streampool_advice_t;
#else
typedef int32_t streampool_advice_t;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * What a `cudaStream_t` points to.
 */
typedef struct CUstream_st CUstream_st;

/**
 * A pool's block or another allocation of the driver's, which it frees if it owns it.
 */
typedef struct streampool_buffer_t streampool_buffer_t;

/**
 * An announced capture.
 */
typedef struct streampool_capture_t streampool_capture_t;

/**
 * A device. Each has one handle, which lasts as long as the process.
 */
typedef struct streampool_device_t streampool_device_t;

/**
 * A point in a queue's work, which the host and other queues can wait for.
 */
typedef struct streampool_event_t streampool_event_t;

/**
 * Owns what is allocated or freed in a graph capture, in any pool of one device, so that those
 * addresses stay valid for every replay. Graphs that share one reuse each other's freed blocks:
 * replay them one at a time, in the order of their capture.
 */
typedef struct streampool_graph_memory_t streampool_graph_memory_t;

/**
 * Who held the memory at one moment. The caller destroys it.
 */
typedef struct streampool_holders_t streampool_holders_t;

/**
 * Keeps a block's pages or slab at their addresses, through trims and moves.
 */
typedef struct streampool_pin_t streampool_pin_t;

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
    streampool_order_t order;
    /**
     * Record an event at each free, rather than when another queue wants the memory. Set it for
     * a queue that blocks on future work, such as a collective, where a late event can deadlock.
     */
    bool no_late_fences;
    /**
     * If not 0, other queues may still be using a block when it is freed here, with nothing
     * declared, as PyTorch and CuPy allow. This queue may then have the memory at once, so it must
     * wait for those uses before it works on a new block. Everyone else gets the memory only when
     * all work that was on the device at the free is done.
     */
    int undeclared_uses;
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
    streampool_kind_t kind;
    /**
     * A hint that kernels never write the pool's memory. Fills and copies still may.
     */
    bool read_only;
    /**
     * The most bytes that the pool ever holds. It overrides `settings`, unless it is 0.
     */
    size_t limit;
    /**
     * Null, or a list such as "initial_size=1GiB,backing=slabs". The names are alignment,
     * backing, check, headroom, initial_size, limit, passthrough, pending_budget,
     * release_threshold, shareable, slack and spill.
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
     * A power of two, or 0 for the pool's alignment.
     */
    size_t alignment;
    /**
     * Fill the block with zeros in queue order, whether it is new or reused.
     */
    bool zeroed;
    /**
     * Give the block zeroed pages or a slab of its own, so that an export shows no other block.
     */
    bool isolated;
} streampool_request_t;

/**
 * What a pool is.
 */
typedef struct streampool_pool_info_t {
    /**
     * The size of this struct, which the caller sets.
     */
    size_t struct_size;
    /**
     * The device whose memory it holds.
     */
    struct streampool_device_t *device;
    /**
     * Tells it from all other pools of this copy of the library.
     */
    uint64_t id;
    /**
     * The kind of its memory.
     */
    streampool_kind_t kind;
    /**
     * Whether it is on pages or slabs.
     */
    streampool_backing_t backing;
    /**
     * The most bytes that it may hold, or `SIZE_MAX`.
     */
    size_t limit;
    /**
     * Whether its blocks can be exported.
     */
    bool shareable;
} streampool_pool_info_t;

/**
 * A live block.
 */
typedef struct streampool_block_info_t {
    /**
     * The size of this struct, which the caller sets.
     */
    size_t struct_size;
    /**
     * Its first byte.
     */
    void *base;
    /**
     * The size that was asked for.
     */
    size_t size;
    /**
     * The size that it was rounded to, all of which may be used.
     */
    size_t usable_size;
    /**
     * Its pool's device.
     */
    struct streampool_device_t *device;
    /**
     * The `id` of its pool.
     */
    uint64_t pool_id;
    /**
     * Where it lives.
     */
    streampool_kind_t kind;
} streampool_block_info_t;

/**
 * A pool's figures: exact when it is quiet, and each a recent value while threads are in it.
 * `reserved + asleep + spilled = used + pending + cached`.
 */
typedef struct streampool_stats_t {
    /**
     * The size of this struct, which the caller sets.
     */
    size_t struct_size;
    /**
     * Bytes in live blocks, as rounded.
     */
    size_t used;
    /**
     * Bytes in live blocks, as asked for.
     */
    size_t requested;
    /**
     * Freed bytes that the pool has not yet seen complete. Their own queue can reuse them.
     */
    size_t pending;
    /**
     * Free bytes that any queue can have.
     */
    size_t cached;
    /**
     * All bytes held from the back end.
     */
    size_t reserved;
    /**
     * Bytes in pinned pages or slabs, whatever they hold.
     */
    size_t pinned;
    /**
     * The part of `used` and `pending` that graphs hold.
     */
    size_t graph_owned;
    /**
     * The part of `used` and `pending` in exported blocks.
     */
    size_t exported;
    /**
     * The most that `used` has been. It is exact for one queue. For several it is sampled at each
     * allocation that no bucket serves, so it may miss a peak that buckets alone made.
     */
    size_t peak_used;
    /**
     * The most that `reserved` has been. It is always exact.
     */
    size_t peak_reserved;
    /**
     * Allocations of more than 0 bytes.
     */
    uint64_t allocs;
    /**
     * Their frees.
     */
    uint64_t frees;
    /**
     * Allocations served by their queue's buckets.
     */
    uint64_t bucket_hits;
    /**
     * Allocations served by their queue's own free ranges.
     */
    uint64_t own_range_hits;
    /**
     * Allocations served by other frees: complete, ordered before their queue, or waited for.
     */
    uint64_t completed_hits;
    /**
     * Allocations for which pages moved.
     */
    uint64_t moves;
    /**
     * Allocations for which the pool grew, and no page moved.
     */
    uint64_t growths;
    /**
     * Times that the pool made one queue wait for another.
     */
    uint64_t inserted_waits;
    /**
     * Times that an allocation blocked the host: as a last attempt, or to zero with no queue.
     */
    uint64_t host_waits;
    /**
     * All driver calls made for this pool.
     */
    uint64_t driver_calls;
    /**
     * Those that created, mapped, unmapped or released a page.
     */
    uint64_t page_calls;
    /**
     * The part of `used` and `pending` that is asleep, and so not in `reserved`.
     */
    size_t asleep;
    /**
     * Bytes of host memory for the backups of sleeps.
     */
    size_t backup;
    /**
     * Bytes of the host pages that it has spilled to. They are not in `reserved`.
     */
    size_t spilled;
} streampool_stats_t;

/**
 * One figure of an answer. Its strings are valid until the answer is destroyed.
 */
typedef struct streampool_holder_t {
    /**
     * The size of this struct, which the caller sets.
     */
    size_t struct_size;
    /**
     * "line", "library", "tag" or "graph_pool", each with its largest holder first. Then come the
     * totals: "used", "unattributed" and "other_pools", and where the driver can tell,
     * "elsewhere", "outside_pools" and "other_processes". Later versions may add groups.
     */
    const char *group;
    /**
     * Such as "train.py:12". It is empty for a total.
     */
    const char *name;
    /**
     * In bytes.
     */
    size_t size;
} streampool_holder_t;

/**
 * An adapter-specific warning: a hint that had no effect.
 */
typedef struct streampool_warning_t {
    /**
     * The size of this struct, which the caller of a hint sets.
     */
    size_t struct_size;
    /**
     * Why the hint was ignored, if it was.
     */
    streampool_reason_t reason;
    /**
     * The flags of the advice that were not applied, or 0 for a prefetch.
     */
    uint32_t ignored_advice;
    /**
     * Which back end ignored what, and what to do instead.
     */
    char message[512];
} streampool_warning_t;

/**
 * What to put to sleep or to wake, and how. Null stands for all blocks, with a backup.
 */
typedef struct streampool_sleep_options_t {
    /**
     * The size of this struct.
     */
    size_t struct_size;
    /**
     * The names of `tag_count` tags.
     */
    const char *const *tags;
    /**
     * With 0, it applies to all blocks.
     */
    size_t tag_count;
    /**
     * For a sleep: do not save the bytes, so that the blocks wake with any contents.
     */
    bool no_backup;
    /**
     * For a wake: keep the backup's host memory for the tag's next sleep, which is then faster. A
     * later wake without this returns it, even if the tag is awake.
     */
    bool keep_backup;
} streampool_sleep_options_t;

/**
 * What a sleep came to. Its figures are bytes.
 */
typedef struct streampool_slept_t {
    /**
     * The size of this struct, which the caller sets.
     */
    size_t struct_size;
    /**
     * Given back to the driver, with the pools' free memory.
     */
    size_t released;
    /**
     * Copied to the host.
     */
    size_t saved;
    /**
     * In the live blocks that stay awake: those that are pinned, exported, isolated or on slabs,
     * and those that lie wholly on their pages.
     */
    size_t awake;
} streampool_slept_t;

/**
 * One tag's part in a pool. Its figures are bytes.
 */
typedef struct streampool_tag_stats_t {
    /**
     * The size of this struct, which the caller sets.
     */
    size_t struct_size;
    /**
     * In its live blocks, as rounded, whether they are awake or asleep.
     */
    size_t used;
    /**
     * In the pages or slabs that are at its addresses now, spilled ones too.
     */
    size_t reserved;
    /**
     * In its blocks that are asleep, and in its graphs' ranges that are.
     */
    size_t asleep;
    /**
     * In host memory for its backups.
     */
    size_t backup;
} streampool_tag_stats_t;

/**
 * Names an exported block. Send its bytes to another process of this machine in any way.
 */
typedef struct streampool_share_handle_t {
    /**
     * Opaque.
     */
    uint8_t bytes[80];
} streampool_share_handle_t;

/**
 * What a handle says about its block.
 */
typedef struct streampool_share_info_t {
    /**
     * The size of this struct, which the caller sets.
     */
    size_t struct_size;
    /**
     * The size that the block was asked for with.
     */
    size_t size;
    /**
     * The block's device, whatever its ordinal is here, or null if this process lacks it.
     */
    struct streampool_device_t *device;
    /**
     * Where the block lives.
     */
    streampool_kind_t kind;
} streampool_share_info_t;

/**
 * What a buffer was found to be.
 */
typedef struct streampool_buffer_info_t {
    /**
     * The size of this struct, which the caller sets.
     */
    size_t struct_size;
    /**
     * Its address, which stays the buffer's.
     */
    void *ptr;
    /**
     * The bytes from there to the end of the block or allocation.
     */
    size_t size;
    /**
     * The memory's device.
     */
    struct streampool_device_t *device;
    /**
     * Where it lives.
     */
    streampool_kind_t kind;
} streampool_buffer_info_t;

/**
 * What a back end says about one of its queues. It starts as an in-order queue of the device that
 * is asked, which takes events at any time.
 */
typedef struct streampool_queue_info_t {
    /**
     * The size of this struct, which the library sets.
     */
    size_t struct_size;
    /**
     * The ordinal of the queue's device.
     */
    size_t device;
    /**
     * Only events order its work.
     */
    bool out_of_order;
    /**
     * An event may be recorded on it only during a call that names it.
     */
    bool record_in_call_only;
} streampool_queue_info_t;

/**
 * A back end. Each callback gets its device's context, and returns 0 or a failure: one of
 * `STREAMPOOL_OUT_OF_MEMORY`, `_UNSUPPORTED`, `_DEVICE_LOST` and `_SHUT_DOWN` where that fits, or
 * else `STREAMPOOL_DRIVER_ERROR` or a negative code of its own. A failed call changes nothing.
 *
 * Callbacks come from any thread, several at once, and never in a forked child. None may call
 * streampool, wait for the device or disturb a capture unless it says so.
 *
 * Events follow CUDA's rules. A record covers all work already on the queue and replaces the
 * event's earlier record. A wait holds back later work until the record that was current at the
 * call has finished, whatever then happens to the event. Work reaches the device unprompted.
 */
typedef struct streampool_backend_t {
    /**
     * The size of this struct.
     */
    size_t struct_size;
    /**
     * Its name, which no built-in back end has.
     */
    const char *name;
    /**
     * Allocates a slab, best aligned to 256 bytes or more. A kind that it lacks is unsupported.
     */
    int (*alloc)(void *context, streampool_kind_t kind, size_t size, void **ptr);
    /**
     * Frees a slab that no work can touch. May wait for the device if `free_waits` is set.
     */
    int (*free)(void *context, streampool_kind_t kind, void *ptr, size_t size);
    /**
     * Says how many bytes of a kind could still be allocated, and how many there are in all.
     */
    int (*memory_info)(void *context, streampool_kind_t kind, size_t *available, size_t *total);
    /**
     * Makes an event.
     */
    int (*create_event)(void *context, void **event);
    /**
     * Destroys an event, finished or not.
     */
    int (*destroy_event)(void *context, void *event);
    /**
     * Records an event after all work on a queue.
     */
    int (*record)(void *context, void *event, void *queue);
    /**
     * Says whether an event's last record has finished.
     */
    int (*is_complete)(void *context, void *event, bool *complete);
    /**
     * Makes later work on a queue wait for an event, which may be another device's.
     */
    int (*wait)(void *context, void *queue, void *event);
    /**
     * Blocks until an event has finished.
     */
    int (*synchronize_event)(void *context, void *event);
    /**
     * Blocks until all work on the device has finished. It is the last that must not be null.
     */
    int (*synchronize)(void *context);
    /**
     * Fills in a device's `name`, `total_memory`, `uuid` and `accelerator`.
     */
    int (*describe_device)(void *context, struct streampool_device_info_t *info);
    /**
     * Describes a queue of any of the devices.
     */
    int (*describe_queue)(void *context, void *queue, struct streampool_queue_info_t *info);
    /**
     * Gives a number that no other queue ever has, even if the handle is reused. Without it, what
     * a bare stream frees is reused only once it is complete or has been waited for.
     */
    int (*identify_queue)(void *context, void *queue, uint64_t *id);
    /**
     * Makes a queue. Without it, queues must be wrapped or bare. It needs `destroy_queue`.
     */
    int (*create_queue)(void *context, bool out_of_order, void **queue);
    /**
     * Destroys a queue. Its work still runs, and its events stay valid.
     */
    int (*destroy_queue)(void *context, void *queue);
    /**
     * Enqueues setting bytes, which zeroed requests need.
     */
    int (*fill)(void *context, void *queue, void *dst, uint8_t byte, size_t size);
    /**
     * Enqueues a copy. Either range may be the host's own memory, and then it may block.
     */
    int (*copy)(void *context, void *queue, void *dst, const void *src, size_t size);
    /**
     * Lets the device with ordinal `peer` reach all slabs of a kind, present and future.
     */
    int (*allow_peer)(void *context, streampool_kind_t kind, size_t peer);
    /**
     * The smallest page of device memory, a power of two; or 0 for slabs alone. Pages make all
     * free memory usable, and need the seven callbacks below.
     */
    size_t granularity;
    /**
     * Reserves addresses, with no memory behind them.
     */
    int (*reserve)(void *context, size_t size, void **base);
    /**
     * Gives back one whole reservation, which has no mapping.
     */
    int (*unreserve)(void *context, void *base, size_t size);
    /**
     * Makes a page: physical memory with no address.
     */
    int (*create_page)(void *context, size_t size, size_t *page);
    /**
     * Returns the memory of a page that has no mapping.
     */
    int (*release_page)(void *context, size_t page, size_t size);
    /**
     * Maps a whole page. It may be mapped at several addresses at once.
     */
    int (*map)(void *context, void *at, size_t page, size_t size);
    /**
     * Opens a run of whole mappings to the device, and to `count` peers.
     */
    int (*grant)(void *context, void *at, size_t size, const size_t *peers, size_t count);
    /**
     * Removes one mapping that no work can touch.
     */
    int (*unmap)(void *context, void *at, size_t size);
    /**
     * Gives the graph capture that a queue is part of, as a number that is never reused, or 0.
     */
    int (*capture_id)(void *context, void *queue, uint64_t *id);
    /**
     * Arranges to call `gone(token)` once, when the graph that a queue is capturing is destroyed
     * and its last replay has finished. Without it, captures must be announced.
     */
    int (*on_graph_gone)(void *context, void *queue, void (*gone)(void *token), void *token);
    /**
     * Applies one flag of `supported_advice` to shared memory, at once or in queue order.
     */
    int (*advise)(void *context, void *queue, const void *ptr, size_t size, uint32_t flag);
    /**
     * Enqueues a migration of shared memory.
     */
    int (*prefetch)(void *context,
                    void *queue,
                    const void *ptr,
                    size_t size,
                    streampool_destination_t to);
    /**
     * The `streampool_advice_t` flags that `advise` takes.
     */
    uint32_t supported_advice;
    /**
     * Whether `free` waits for unrelated work, as `cudaFree` does.
     */
    bool free_waits;
    /**
     * Whether the runtime grants more than it has. The pool then keeps within `memory_info`.
     */
    bool overcommits;
    /**
     * The largest slab or page, or 0 for any size.
     */
    size_t max_alloc;
} streampool_backend_t;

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
streampool_status_t streampool_device_count(const char *backend, size_t *count);

/**
 * Gets a back end's device by the vendor's ordinal. The first call starts the driver.
 */
streampool_status_t streampool_device_get(const char *backend,
                                          size_t ordinal,
                                          struct streampool_device_t **device);

/**
 * Gets the first real GPU, or else the host.
 */
streampool_status_t streampool_default_device(struct streampool_device_t **device);

/**
 * Describes a device.
 */
streampool_status_t streampool_device_info(const struct streampool_device_t *device,
                                           struct streampool_device_info_t *info);

/**
 * Blocks until all work on the device is done. Its pools then return what is above their release
 * thresholds, and destroyed pools what they have left.
 */
streampool_status_t streampool_device_synchronize(const struct streampool_device_t *device);

/**
 * Sends failures of `device`'s back end that have no caller, as in a destroy, to `handler` rather
 * than to standard error. It runs on any thread, with no lock held. It replaces the last handler,
 * and null removes that; a call that another thread has begun may still reach it.
 */
streampool_status_t streampool_on_error(const struct streampool_device_t *device,
                                        void (*handler)(void *user,
                                                        streampool_status_t status,
                                                        const char *message),
                                        void *user);

/**
 * Makes a registered, in-order queue.
 */
streampool_status_t streampool_queue_create(const struct streampool_device_t *device,
                                            struct streampool_queue_t **queue);

/**
 * Makes a registered queue with options.
 */
streampool_status_t streampool_queue_create_with(const struct streampool_device_t *device,
                                                 const struct streampool_queue_options_t *options,
                                                 struct streampool_queue_t **queue);

/**
 * Registers a stream that was made elsewhere: a `CUstream`, `hipStream_t`, immediate command list
 * or `cl_command_queue`. Null is the legacy default stream, where there is one.
 *
 * The stream must outlive the handle, and any graph capture that it joins must be announced.
 */
streampool_status_t streampool_queue_wrap(const struct streampool_device_t *device,
                                          void *stream,
                                          streampool_ownership_t ownership,
                                          const struct streampool_queue_options_t *options,
                                          struct streampool_queue_t **queue);

/**
 * Names a stream without registering it, and makes no driver call. Null is the legacy default
 * stream, where there is one.
 *
 * The stream need only be alive during calls that take the handle. It may be captured with no
 * announcement, and may be the per-thread default stream. Each free on it records an event.
 */
streampool_status_t streampool_queue_bare(const struct streampool_device_t *device,
                                          void *stream,
                                          struct streampool_queue_t **queue);

/**
 * Gets the handle that stands for no queue, which need not be destroyed. A block allocated on it
 * can be used at once by anything, and a free takes effect after all work already on the device.
 */
streampool_status_t streampool_no_queue(const struct streampool_device_t *device,
                                        struct streampool_queue_t **queue);

/**
 * Destroys a queue's handle, and its stream if it owns one. Does not wait, and its blocks stay
 * valid.
 */
streampool_status_t streampool_queue_destroy(struct streampool_queue_t *queue);

/**
 * Gets the vendor's handle of a queue, to launch work on. It stays the queue's.
 */
streampool_status_t streampool_queue_native(const struct streampool_queue_t *queue, void **stream);

/**
 * Blocks until all work on the queue is done, or with no queue, all work on the device.
 */
streampool_status_t streampool_queue_synchronize(const struct streampool_queue_t *queue);

/**
 * Gets the pool that everything using this copy of the library shares for one kind of a device's
 * memory. It is made on first use, with the settings in the `STREAMPOOL` environment variable,
 * and need not be destroyed.
 */
streampool_status_t streampool_default_pool(const struct streampool_device_t *device,
                                            streampool_kind_t kind,
                                            struct streampool_pool_t **pool);

/**
 * Makes a pool of the caller's own.
 */
streampool_status_t streampool_pool_create(const struct streampool_device_t *device,
                                           const struct streampool_pool_options_t *options,
                                           struct streampool_pool_t **pool);

/**
 * Destroys a pool, and does not wait. Live blocks stay valid and can still be freed; memory goes
 * back to the driver as their frees complete. A default pool is left as it is.
 */
streampool_status_t streampool_pool_destroy(struct streampool_pool_t *pool);

/**
 * Returns completed frees to the driver until at most `keep` bytes are held, and says how many
 * bytes that was. It waits for no pending free, but a driver may wait to free a slab.
 */
streampool_status_t streampool_pool_trim(const struct streampool_pool_t *pool,
                                         size_t keep,
                                         size_t *released);

/**
 * Asks the driver which frees have finished, whoever synchronised with their work, so that the
 * pool's figures are up to date. Then applies the release threshold. It waits for nothing, so it
 * leaves slabs that the driver frees only after waiting for the device.
 */
streampool_status_t streampool_pool_catch_up(const struct streampool_pool_t *pool);

/**
 * Sets the limit, trimming if need be, or removes it with `SIZE_MAX`. If the pool still holds
 * more, that is an error and the old limit stays.
 */
streampool_status_t streampool_pool_set_limit(const struct streampool_pool_t *pool, size_t limit);

/**
 * Lets `peer` reach all of the pool's memory, present and future. For a pool of device memory,
 * that includes the blocks that its device opens from other processes.
 */
streampool_status_t streampool_pool_allow_peer(const struct streampool_pool_t *pool,
                                               const struct streampool_device_t *peer);

/**
 * Allocates `size` bytes, for work put on `queue` from now on and for queues that are ordered
 * after that. Does not wait for the device, but for a last attempt before running out of memory.
 * Size 0 gives a null pointer, and so does a failure. A null `pool` is the default pool of device
 * memory on the queue's device.
 */
streampool_status_t streampool_alloc(const struct streampool_pool_t *pool,
                                     const struct streampool_queue_t *queue,
                                     size_t size,
                                     void **ptr);

/**
 * Frees a block of any pool of the queue's back end, after the work already on `queue` and after
 * the block's declared uses. Does not wait. A null `ptr` does nothing.
 *
 * `queue` must be ordered after the allocation, and after all undeclared work on the block.
 */
streampool_status_t streampool_free(const struct streampool_queue_t *queue, void *ptr);

/**
 * As `streampool_alloc`, with more than a size to ask for.
 */
streampool_status_t streampool_alloc_with(const struct streampool_pool_t *pool,
                                          const struct streampool_queue_t *queue,
                                          const struct streampool_request_t *request,
                                          void **ptr);

/**
 * As `streampool_alloc` on a bare stream of the pool's device, with no handle to make.
 * `alignment` is a power of two, or 0 for the pool's.
 */
streampool_status_t streampool_alloc_bare(const struct streampool_pool_t *pool,
                                          void *stream,
                                          size_t size,
                                          size_t alignment,
                                          void **ptr);

/**
 * As `streampool_free` on a bare stream of `device`, with no handle to make.
 */
streampool_status_t streampool_free_bare(const struct streampool_device_t *device,
                                         void *stream,
                                         void *ptr);

/**
 * Frees a block that any queue can have at once, but for its declared uses and graphs. Its queue
 * must have passed the allocation, and all undeclared work on it must have finished.
 */
streampool_status_t streampool_free_idle(const struct streampool_device_t *device, void *ptr);

/**
 * Declares that `queue`, of any device of the back end, uses the block that holds `ptr`. The
 * block's free then also waits for that queue: for its work up to the free if it is registered,
 * and up to now if it is bare. A null `ptr` does nothing.
 */
streampool_status_t streampool_record_use(const struct streampool_queue_t *queue, const void *ptr);

/**
 * Makes an event that finishes after all work now on the queue.
 */
streampool_status_t streampool_event_record(const struct streampool_queue_t *queue,
                                            struct streampool_event_t **event);

/**
 * Wraps a vendor's event that has been recorded. It must outlive the handle and the waits for it.
 */
streampool_status_t streampool_event_wrap(const struct streampool_device_t *device,
                                          void *native,
                                          streampool_ownership_t ownership,
                                          struct streampool_event_t **event);

/**
 * Destroys an event, finished or not. Waits for it stay in force.
 */
streampool_status_t streampool_event_destroy(struct streampool_event_t *event);

/**
 * Gets the vendor's handle, which stays the event's: wait for it or query it, but never record it.
 */
streampool_status_t streampool_event_native(const struct streampool_event_t *event, void **native);

/**
 * Says whether the work before an event has finished. Does not wait.
 */
streampool_status_t streampool_event_is_complete(const struct streampool_event_t *event,
                                                 bool *complete);

/**
 * Blocks until the work before an event has finished.
 */
streampool_status_t streampool_event_synchronize(const struct streampool_event_t *event);

/**
 * Makes later work on the queue wait for an event. The pool remembers it, and lets this queue
 * reuse what was freed before the event.
 */
streampool_status_t streampool_queue_wait(const struct streampool_queue_t *queue,
                                          const struct streampool_event_t *event);

/**
 * As `streampool_alloc_with`, after making the queue wait for `count` events. `wait` may be null
 * if there are none. The new event finishes when the block is ready for other queues.
 */
streampool_status_t streampool_alloc_after(const struct streampool_pool_t *pool,
                                           const struct streampool_queue_t *queue,
                                           const struct streampool_request_t *request,
                                           struct streampool_event_t *const *wait,
                                           size_t count,
                                           void **ptr,
                                           struct streampool_event_t **event);

/**
 * As `streampool_free`, after making the queue wait for `count` events. `wait` may be null if
 * there are none. The new event finishes when the queue has passed the free.
 */
streampool_status_t streampool_free_after(const struct streampool_queue_t *queue,
                                          void *ptr,
                                          struct streampool_event_t *const *wait,
                                          size_t count,
                                          struct streampool_event_t **event);

/**
 * Enqueues setting `size` bytes to `byte`, on a registered queue.
 */
streampool_status_t streampool_fill(const struct streampool_queue_t *queue,
                                    void *dst,
                                    uint8_t byte,
                                    size_t size);

/**
 * Enqueues a copy between ranges that do not overlap, on a registered queue.
 */
streampool_status_t streampool_copy(const struct streampool_queue_t *queue,
                                    void *dst,
                                    const void *src,
                                    size_t size);

/**
 * Copies from the host's own memory in the order of a registered queue, and waits for that.
 */
streampool_status_t streampool_write(const struct streampool_queue_t *queue,
                                     void *dst,
                                     const void *src,
                                     size_t size);

/**
 * Copies to the host's own memory in the order of a registered queue, and waits for that.
 */
streampool_status_t streampool_read(const struct streampool_queue_t *queue,
                                    void *dst,
                                    const void *src,
                                    size_t size);

/**
 * Enqueues `kernel(user)` on a registered queue of the host back end. It may allocate and free,
 * but must not wait for its own queue or for later work.
 */
streampool_status_t streampool_host_launch(const struct streampool_queue_t *queue,
                                           void (*kernel)(void *user),
                                           void *user);

/**
 * Calls `submit` at once with a registered queue's native handle. Level Zero forbids concurrent
 * appends, so this is how to put work on a list that streampool made: other threads are kept off
 * it meanwhile. `submit` must not call streampool.
 */
streampool_status_t streampool_queue_submit(const struct streampool_queue_t *queue,
                                            void (*submit)(void *user, void *stream),
                                            void *user);

/**
 * Describes a pool.
 */
streampool_status_t streampool_pool_info(const struct streampool_pool_t *pool,
                                         struct streampool_pool_info_t *info);

/**
 * Describes the live block that holds `ptr`, in any pool of `device`'s back end. If there is none,
 * the status is `STREAMPOOL_FOREIGN_POINTER` or `STREAMPOOL_DOUBLE_FREE`.
 */
streampool_status_t streampool_find(const struct streampool_device_t *device,
                                    const void *ptr,
                                    struct streampool_block_info_t *info);

/**
 * Gets a pool's figures. Makes no driver call, so `pending` lags until `streampool_pool_catch_up`.
 */
streampool_status_t streampool_pool_stats(const struct streampool_pool_t *pool,
                                          struct streampool_stats_t *stats);

/**
 * Sets a pool's peaks to the present values.
 */
streampool_status_t streampool_pool_reset_peaks(const struct streampool_pool_t *pool);

/**
 * Finds who holds a pool's memory: by source line, library, tag and graph pool, and on the rest of
 * the device. Native callers have lines only with the setting `stacks=true`.
 */
streampool_status_t streampool_pool_holders(const struct streampool_pool_t *pool,
                                            struct streampool_holders_t **holders);

/**
 * The same for all this process's pools, on all devices. Host memory is left out.
 */
streampool_status_t streampool_process_holders(struct streampool_holders_t **holders);

/**
 * Finds what has grown between two answers, and by how much.
 */
streampool_status_t streampool_holders_since(const struct streampool_holders_t *holders,
                                             const struct streampool_holders_t *earlier,
                                             struct streampool_holders_t **growth);

/**
 * Gets an answer as text for people, which is valid until the answer is destroyed.
 */
streampool_status_t streampool_holders_text(const struct streampool_holders_t *holders,
                                            const char **text);

/**
 * Counts an answer's figures.
 */
streampool_status_t streampool_holders_count(const struct streampool_holders_t *holders,
                                             size_t *count);

/**
 * Gets one of an answer's figures.
 */
streampool_status_t streampool_holders_get(const struct streampool_holders_t *holders,
                                           size_t index,
                                           struct streampool_holder_t *holder);

/**
 * Destroys an answer.
 */
streampool_status_t streampool_holders_destroy(struct streampool_holders_t *holders);

/**
 * Starts to write a trace for `streampool replay`: every allocation, free, declared use, event
 * and wait of this copy of the library. A pool's blocks that are already live come first.
 *
 * Each row is in the file when its call returns, so there is no need to stop before the process
 * ends. It fails with `STREAMPOOL_BAD_SETTING` if the file exists or cannot be made, or if a
 * recording is in progress.
 */
streampool_status_t streampool_start_recording(const char *path);

/**
 * Ends the recording, if there is one, whoever started it. It fails with
 * `STREAMPOOL_BAD_SETTING` if a failed write ended it early.
 */
streampool_status_t streampool_stop_recording(void);

/**
 * Advises the driver about `size` bytes of shared memory, a pool's or anyone's. `advice` is made
 * of `streampool_advice_t` flags. Those that cannot be applied are a success with a warning, and
 * the others still are applied. A pool's block loses its advice when it is freed.
 */
streampool_status_t streampool_advise(const struct streampool_queue_t *queue,
                                      const void *ptr,
                                      size_t size,
                                      uint32_t advice,
                                      struct streampool_warning_t *warning);

/**
 * Enqueues moving `size` bytes of shared memory, a pool's or anyone's. If they cannot be moved,
 * that is a success with a warning.
 */
streampool_status_t streampool_prefetch(const struct streampool_queue_t *queue,
                                        const void *ptr,
                                        size_t size,
                                        streampool_destination_t to,
                                        struct streampool_warning_t *warning);

/**
 * Also sends the warnings of `device`'s back end to `handler`, on any thread and with no lock
 * held. It hears of each flag or direction once for each reason and device. It replaces the last
 * handler, and null removes that; a call that another thread has begun may still reach it.
 */
streampool_status_t streampool_on_warning(const struct streampool_device_t *device,
                                          void (*handler)(void *user,
                                                          const struct streampool_warning_t *warning),
                                          void *user);

/**
 * Sets whether, on `device`'s back end, a hint that would give a warning does nothing and fails
 * with `STREAMPOOL_ADAPTER_SPECIFIC`. The default is `strict` in `STREAMPOOL`, or else false.
 */
streampool_status_t streampool_set_strict(const struct streampool_device_t *device, bool strict);

/**
 * Pins the block that holds `ptr`, as NCCL and RDMA registrations need. The block can still be
 * freed, and its addresses reused.
 */
streampool_status_t streampool_pin_create(const struct streampool_device_t *device,
                                          const void *ptr,
                                          struct streampool_pin_t **pin);

/**
 * Ends a pin, before or after its block's free.
 */
streampool_status_t streampool_pin_destroy(struct streampool_pin_t *pin);

/**
 * Makes memory for graphs on a device. It holds nothing yet. Captures on bare streams need none.
 */
streampool_status_t streampool_graph_memory_create(const struct streampool_device_t *device,
                                                   struct streampool_graph_memory_t **memory);

/**
 * Lets the memory go after the work now on `queue`, where the last replay has been put. Does not
 * wait. Its graphs must not be replayed afterwards, but it can serve new captures.
 */
streampool_status_t streampool_graph_memory_release(const struct streampool_graph_memory_t *memory,
                                                    const struct streampool_queue_t *queue);

/**
 * Destroys the handle, and releases what it still holds after all work now on the device.
 */
streampool_status_t streampool_graph_memory_destroy(struct streampool_graph_memory_t *memory);

/**
 * Announces a capture on a registered queue. Call it before the vendor's call that begins the
 * capture. Other queues and threads carry on.
 */
streampool_status_t streampool_capture_announce(const struct streampool_graph_memory_t *memory,
                                                const struct streampool_queue_t *queue,
                                                struct streampool_capture_t **capture);

/**
 * Ends the announcement and destroys its handle, after the vendor's call that ends the capture.
 */
streampool_status_t streampool_capture_end(struct streampool_capture_t *capture);

/**
 * Makes a block of size 0 that `streampool_resize` can take up to `capacity`, with no copy and no
 * change of address. The capacity takes only addresses. It is freed as any other block. The pool
 * must be on pages.
 */
streampool_status_t streampool_alloc_growable(const struct streampool_pool_t *pool,
                                              const struct streampool_queue_t *queue,
                                              size_t capacity,
                                              void **ptr);

/**
 * Grows or shrinks a growable block in the order of `queue`, and does not wait. The bytes that stay
 * keep their values, and new ones have any. After a failure it has its old size.
 *
 * `queue` must be ordered after the last resize, and as for a free of the bytes that go.
 */
streampool_status_t streampool_resize(const struct streampool_queue_t *queue,
                                      void *ptr,
                                      size_t size);

/**
 * Gives a tag to the device memory that this thread allocates, from any pool, until
 * `streampool_tag_pop`. Such blocks share no page with others, and can sleep together. Tags nest,
 * and the innermost counts. The empty name stands for no tag.
 */
streampool_status_t streampool_tag_push(const char *tag);

/**
 * Ends this thread's innermost tag.
 */
streampool_status_t streampool_tag_pop(void);

/**
 * Gives the driver the device memory of the blocks that have these tags, in every pool of the
 * process. Their addresses stay theirs. No thread may launch work on them until they wake.
 *
 * It waits for the device, and saves the bytes unless told not to. A sleeping block can be freed,
 * and other calls on it give `STREAMPOOL_ASLEEP`. Blocks that are allocated later are awake,
 * whatever their tag. After a failure, nothing has gone to sleep.
 */
streampool_status_t streampool_sleep(const struct streampool_sleep_options_t *options,
                                     struct streampool_slept_t *slept);

/**
 * Gives memory again to the sleeping blocks that have these tags, and restores what was saved. Any
 * queue can then use them. After a failure they are all still asleep, with their backups.
 */
streampool_status_t streampool_wake(const struct streampool_sleep_options_t *options);

/**
 * Gets a tag's figures, which are all 0 if it holds nothing in this pool.
 */
streampool_status_t streampool_pool_tag_stats(const struct streampool_pool_t *pool,
                                              const char *tag,
                                              struct streampool_tag_stats_t *stats);

/**
 * Exports the block that starts at `ptr`, of a pool that is `shareable`. Whoever opens it is
 * ordered after the work now on `queue`. Does not wait. Its free withdraws the handle, and its
 * memory is not reused until every importer has closed it.
 */
streampool_status_t streampool_share_export(const struct streampool_queue_t *queue,
                                            void *ptr,
                                            struct streampool_share_handle_t *handle);

/**
 * Makes a handle of this pool stale. Those who have it open keep it. A null `pool` is the default
 * one of the handle's device and kind.
 */
streampool_status_t streampool_share_withdraw(const struct streampool_pool_t *pool,
                                              const struct streampool_share_handle_t *handle);

/**
 * Says whether anyone has a handle of this pool open. `pool` may be null, as for a withdrawal.
 */
streampool_status_t streampool_share_is_open(const struct streampool_pool_t *pool,
                                             const struct streampool_share_handle_t *handle,
                                             bool *open);

/**
 * Checks and describes a handle. It starts the handle's back end, but does not ask the exporter.
 */
streampool_status_t streampool_share_info(const struct streampool_share_handle_t *handle,
                                          struct streampool_share_info_t *info);

/**
 * Opens an exported block on the queue's device, which is the block's or can reach it as a peer.
 * Later work on `queue` waits for the work before the export; with no queue, the host waits. Opens
 * are counted, and give the same address. Only the export and the close are ordered between the
 * processes.
 */
streampool_status_t streampool_share_open(const struct streampool_queue_t *queue,
                                          const struct streampool_share_handle_t *handle,
                                          void **ptr);

/**
 * Undoes one open, after the work already on `queue`. Does not wait.
 */
streampool_status_t streampool_share_close(const struct streampool_queue_t *queue, void *ptr);

/**
 * Gets the vendor's handle or ordinal for a device, and the context that its queues and memory
 * belong to, which stays the back end's.
 */
streampool_status_t streampool_device_native(const struct streampool_device_t *device,
                                             size_t *native,
                                             void **context);

/**
 * Gets the device with a vendor's handle or ordinal, working in `context`: the same handle each
 * time. On OpenCL and Level Zero that may be a context of the caller's, which then has pools of
 * its own and must never be destroyed. On CUDA and HIP it is the device's primary context.
 */
streampool_status_t streampool_device_wrap(const char *backend,
                                           size_t native,
                                           void *context,
                                           struct streampool_device_t **device);

/**
 * Gets this thread's current device of "cuda" or "hip", as `cudaGetDevice` and `hipGetDevice` do.
 */
streampool_status_t streampool_current_device(const char *backend,
                                              struct streampool_device_t **device);

/**
 * Wraps the memory from `native` to its end. That may be a live block of any pool, or any
 * allocation that the driver knows, on any device of the queue's back end. To own it, pass its
 * first byte; after a failure it is still the caller's.
 *
 * Earlier work on the memory must have finished, or be before this point on `queue`. A registered
 * queue is where the buffer is freed, and its stream must outlive the buffer. With any other, the
 * buffer is freed after all work then on the memory's device.
 */
streampool_status_t streampool_buffer_wrap(const struct streampool_queue_t *queue,
                                           void *native,
                                           streampool_ownership_t ownership,
                                           struct streampool_buffer_t **buffer);

/**
 * Describes a buffer.
 */
streampool_status_t streampool_buffer_info(const struct streampool_buffer_t *buffer,
                                           struct streampool_buffer_info_t *info);

/**
 * As `streampool_record_use`, for a registered queue and a buffer that need be in no pool.
 */
streampool_status_t streampool_buffer_record_use(const struct streampool_buffer_t *buffer,
                                                 const struct streampool_queue_t *queue);

/**
 * Destroys the handle, whatever the result, and frees the memory if the buffer owns it. A pool's
 * block is freed in queue order, with no wait. Other memory goes to the driver, after a wait for
 * its device and those of its declared uses.
 */
streampool_status_t streampool_buffer_destroy(struct streampool_buffer_t *buffer);

/**
 * As `cudaMallocAsync`, from the default pool of the stream's device; for a default stream, that
 * is the current device. `streampool_cuda.h` wraps it with CUDA's types and error codes.
 */
streampool_status_t streampool_cuda_alloc(void **ptr, size_t size, void *stream);

/**
 * As `cudaFreeAsync`, for a block of any of streampool's CUDA pools.
 */
streampool_status_t streampool_cuda_free(void *ptr, void *stream);

/**
 * As `hipMallocAsync`, from the default pool of the stream's device; for a default stream, that
 * is the current device. `streampool_hip.h` wraps it with HIP's types and error codes.
 */
streampool_status_t streampool_hip_alloc(void **ptr, size_t size, void *stream);

/**
 * As `hipFreeAsync`, for a block of any of streampool's HIP pools.
 */
streampool_status_t streampool_hip_free(void *ptr, void *stream);

/**
 * The `device_alloc` of cuDSS's and cuQuantum's memory handlers. `context` is a pool, or null for
 * what `streampool_cuda_alloc` would use. Returns a `streampool_status_t`.
 */
int streampool_handler_alloc(void *context, void **ptr, size_t size, struct CUstream_st *stream);

/**
 * The `device_free` that goes with `streampool_handler_alloc`. `size` is not needed.
 */
int streampool_handler_free(void *context, void *ptr, size_t size, struct CUstream_st *stream);

/**
 * The `alloc_fn` of PyTorch's `CUDAPluggableAllocator`, from the default pool of `device`.
 *
 * PyTorch would put a null pointer in a tensor, so where PyTorch is loaded a failure throws
 * `std::runtime_error`, which Python sees as a `RuntimeError`. Elsewhere it returns null.
 */
void *streampool_torch_alloc(size_t size, int device, void *stream);

/**
 * The `free_fn` that goes with `streampool_torch_alloc`. As in PyTorch's own allocator, `stream`
 * may have the memory at once, and others only when all work now on the device is done. A failure
 * is written to standard error.
 */
void streampool_torch_free(void *ptr, size_t size, int device, void *stream);

/**
 * For `set_record_stream_fn`, without which `Tensor.record_stream` silently does nothing. The
 * block's `streampool_torch_free` then waits for the stream's work up to that free.
 */
void streampool_torch_record_stream(void *ptr, void *stream);

/**
 * For `set_reset_fn`, which `torch.cuda.empty_cache` calls. Trims each default pool that is in
 * use, and first waits for its device if that frees more.
 */
void streampool_torch_empty_cache(void);

/**
 * Makes a back end of `count` devices, one for each of `contexts`, and writes their handles to
 * `devices`. The table is copied. The callbacks and contexts must stay valid as long as the
 * process, and can end the back end's life by returning `STREAMPOOL_SHUT_DOWN`.
 */
streampool_status_t streampool_backend_create(const struct streampool_backend_t *backend,
                                              void *const *contexts,
                                              size_t count,
                                              struct streampool_device_t **devices);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* STREAMPOOL_H */
