/* A back end from callbacks, with every optional part: two devices whose pages are a file's. */

#define _GNU_SOURCE

#include <sys/mman.h>

#include "check.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

typedef struct { size_t ordinal, held; int status; } unit_t;
typedef struct { size_t device; uint64_t capture; bool busy; } stream_t;

static unit_t units[2] = {{.ordinal = 0}, {.ordinal = 1}};
static streampool_device_t *devices[2];
static size_t peers_granted, waits;
static uint32_t advised;
static streampool_destination_t prefetched;
static void (*gone)(void *), *gone_token;

/* A callback that fails with its device's `status`, if that is set. */
#define CALLBACK(name, parameters, ...)                                                            \
    static int name parameters {                                                                   \
        unit_t *unit = context;                                                                    \
        if (unit->status) return unit->status;                                                     \
        __VA_ARGS__;                                                                               \
        return 0;                                                                                  \
    }
#define WITH(...) (void *context, __VA_ARGS__)
#define ANONYMOUS(at, size, flags)                                                                 \
    mmap(at, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0)

CALLBACK(slab_alloc, WITH(streampool_kind_t kind, size_t size, void **ptr),
         *ptr = aligned_alloc(4096, size); unit->held += size)
CALLBACK(slab_free, WITH(streampool_kind_t kind, void *ptr, size_t size),
         free(ptr); unit->held -= size)
CALLBACK(memory_info, WITH(streampool_kind_t kind, size_t *available, size_t *total),
         if (kind == STREAMPOOL_KIND_HOST) return STREAMPOOL_UNSUPPORTED;
         *total = 256 * MIB; *available = *total - unit->held)
CALLBACK(create_event, WITH(void **event), *event = calloc(1, sizeof(bool)))
CALLBACK(destroy, WITH(void *handle), free(handle))
CALLBACK(record, WITH(void *event, void *on), *(bool *)event = ((stream_t *)on)->busy)
CALLBACK(is_complete, WITH(void *event, bool *complete), *complete = !*(bool *)event)
CALLBACK(wait_for, WITH(void *on, void *event), waits++)
CALLBACK(synchronize_event, WITH(void *event), *(bool *)event = false)
CALLBACK(synchronize, (void *context), )
CALLBACK(describe_device, WITH(streampool_device_info_t *info),
         strcpy(info->name, "Abacus"); info->uuid[0] = 1 + unit->ordinal)
CALLBACK(describe_queue, WITH(void *of, streampool_queue_info_t *info),
         info->device = ((stream_t *)of)->device)
CALLBACK(identify_queue, WITH(void *of, uint64_t *id), *id = (uintptr_t)of)
CALLBACK(create_queue, WITH(bool out_of_order, void **made),
         *made = calloc(1, sizeof(stream_t)); ((stream_t *)*made)->device = unit->ordinal)
CALLBACK(fill, WITH(void *on, void *dst, uint8_t byte, size_t size), memset(dst, byte, size))
CALLBACK(copy, WITH(void *on, void *dst, const void *src, size_t size), memcpy(dst, src, size))
CALLBACK(allow_peer, WITH(streampool_kind_t kind, size_t peer), )
CALLBACK(reserve, WITH(size_t size, void **base), *base = ANONYMOUS(NULL, size + 2 * MIB, 0);
         *base = (void *)(((uintptr_t)*base | (2 * MIB - 1)) + 1))
CALLBACK(unreserve, WITH(void *base, size_t size), munmap(base, size))
CALLBACK(create_page, WITH(size_t size, size_t *page), *page = memfd_create("page", 0);
         CHECK(ftruncate(*page, size) == 0); unit->held += size)
CALLBACK(release_page, WITH(size_t page, size_t size), close(page); unit->held -= size)
CALLBACK(map, WITH(void *at, size_t page, size_t size),
         CHECK(mmap(at, size, PROT_NONE, MAP_SHARED | MAP_FIXED, page, 0) == at))
CALLBACK(grant, WITH(void *at, size_t size, const size_t *peers, size_t count),
         mprotect(at, size, PROT_READ | PROT_WRITE); if (count) peers_granted = 1 << *peers)
CALLBACK(unmap, WITH(void *at, size_t size), ANONYMOUS(at, size, MAP_FIXED))
CALLBACK(capture_id, WITH(void *of, uint64_t *id), *id = ((stream_t *)of)->capture)
CALLBACK(on_graph_gone, WITH(void *of, void (*call)(void *), void *token),
         gone = call; gone_token = token)
CALLBACK(advise, WITH(void *on, const void *ptr, size_t size, uint32_t flag), advised = flag)
CALLBACK(prefetch, WITH(void *on, const void *ptr, size_t size, streampool_destination_t to),
         prefetched = to)

static streampool_backend_t table = {
    .struct_size = sizeof table, .name = "abacus",
    .alloc = slab_alloc, .free = slab_free, .memory_info = memory_info,
    .create_event = create_event, .destroy_event = destroy, .record = record,
    .is_complete = is_complete, .wait = wait_for, .synchronize_event = synchronize_event,
    .synchronize = synchronize, .describe_device = describe_device,
    .describe_queue = describe_queue, .identify_queue = identify_queue,
    .create_queue = create_queue, .destroy_queue = destroy, .fill = fill, .copy = copy,
    .allow_peer = allow_peer, .granularity = 2 * MIB, .reserve = reserve, .unreserve = unreserve,
    .create_page = create_page, .release_page = release_page, .map = map, .grant = grant,
    .unmap = unmap, .capture_id = capture_id, .on_graph_gone = on_graph_gone, .advise = advise,
    .prefetch = prefetch, .overcommits = true,
    .supported_advice = STREAMPOOL_ADVICE_SET_READ_MOSTLY | STREAMPOOL_ADVICE_CLEAR_READ_MOSTLY,
};
static void *const contexts[] = {&units[0], &units[1]};

static stream_t *start(void) {
    void *stream;
    OK(streampool_backend_create(&table, contexts, 2, devices));
    use(devices[0]);
    OK(streampool_queue_native(queue, &stream));
    return stream;
}

static size_t trimmed(void) {
    size_t released;
    OK(streampool_device_synchronize(device));
    OK(streampool_pool_trim(pool, 0, &released));
    return units[0].held;
}

static void a_bad_table_is_refused(void) {
#define REFUSED(change, words)                                                                     \
    do {                                                                                           \
        streampool_backend_t bad = table;                                                          \
        bad.change;                                                                                \
        FAILS(streampool_backend_create(&bad, contexts, 2, devices), INVALID_ARGUMENT, words);     \
    } while (0)
    REFUSED(record = NULL, "`backend->record` is null");
    REFUSED(unmap = NULL, "`backend->unmap` is null");
    REFUSED(destroy_queue = NULL, "`backend->destroy_queue` is null");
    REFUSED(granularity = 3, "power of two");
    REFUSED(name = "cuda", "cannot be named");
    REFUSED(name = NULL, "`backend->name` is null");
    FAILS(streampool_backend_create(NULL, contexts, 2, devices), INVALID_ARGUMENT, "`backend`");
    FAILS(streampool_backend_create(&table, NULL, 2, devices), INVALID_ARGUMENT, "`contexts`");
    FAILS(streampool_backend_create(&table, contexts, 2, NULL), INVALID_ARGUMENT, "`devices`");
    FAILS(streampool_backend_create(&table, contexts, 0, devices), INVALID_ARGUMENT, "`count`");
}

static void pages_move(void) {
    char *blocks[4];
    start();
    for (int at = 0; at < 4; at++) blocks[at] = alloc(pool, queue, 64 * MIB);
    OK(streampool_fill(queue, blocks[1], 9, 1));
    OK(streampool_free(queue, blocks[0]));
    OK(streampool_free(queue, blocks[2]));
    char *joined = alloc(pool, queue, 128 * MIB);
    joined[0] = joined[128 * MIB - 1] = 1;
    CHECK(stats_of(pool).moves == 1 && units[0].held == 256 * MIB && byte_at(blocks[1]) == 9);
    OK(streampool_free(queue, joined));
    OK(streampool_free(queue, blocks[1]));
    OK(streampool_free(queue, blocks[3]));
    CHECK(trimmed() == 0);
}

static void a_pending_free_is_waited_for_on_the_device(void) {
    stream_t busy = {.busy = true};
    void *ptr;
    table.granularity = 0;
    start();
    OK(streampool_alloc_bare(pool, &busy, 200 * MIB, 0, &ptr));
    OK(streampool_free_bare(device, &busy, ptr));
    CHECK(waits == 0 && alloc(pool, queue, 200 * MIB) == ptr);
    CHECK(waits == 1 && stats_of(pool).host_waits == 0);
}

static void two_devices(void) {
    streampool_device_info_t info = {.struct_size = sizeof info};
    streampool_queue_t *peer_queue;
    streampool_pool_t *lacking;
    void *ptr;
    start();
    OK(streampool_device_info(devices[1], &info));
    CHECK(!strcmp(info.name, "Abacus") && !strcmp(info.backend, "abacus") && info.uuid[0] == 2);
    CHECK(info.ordinal == 1 && info.total_memory == 256 * MIB);
    FAILS(streampool_default_pool(device, STREAMPOOL_KIND_HOST, &lacking), UNSUPPORTED, "memory");
    OK(streampool_queue_create(devices[1], &peer_queue));
    FAILS(streampool_alloc(pool, peer_queue, 1, &ptr), WRONG_DEVICE, "on device 1");
    ptr = alloc(pool, queue, MIB);
    OK(streampool_pool_allow_peer(pool, devices[1]));
    OK(streampool_free(peer_queue, ptr));
    CHECK(peers_granted == 1 << 1 && stats_of(pool).used == 0);
}

static void keep_status(void *kept, streampool_status_t status, const char *message) {
    CHECK(strstr(message, "(status -1)"));
    *(streampool_status_t *)kept = status;
}

/* What that writes to standard error. */
static const char *complaint_of_destroying(streampool_queue_t *doomed) {
    static char text[256];
    int ends[2], saved = dup(STDERR_FILENO);
    CHECK(saved >= 0 && pipe(ends) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    streampool_status_t status = streampool_queue_destroy(doomed);
    CHECK(dup2(saved, STDERR_FILENO) >= 0 && close(ends[1]) == 0 && status == STREAMPOOL_SUCCESS);
    CHECK(read(ends[0], text, sizeof text - 1) > 0);
    return text;
}

static void failures_keep_their_meaning(void) {
    streampool_status_t stray = STREAMPOOL_SUCCESS;
    streampool_queue_t *none;
    void *ptr, *stream = start(), *block = alloc(pool, queue, MIB);
    OK(streampool_no_queue(device, &none));
    units[0].status = -42;
    FAILS(streampool_alloc(pool, none, 64 * MIB, &ptr), DRIVER_ERROR, "status -42");
    units[0].status = STREAMPOOL_DEVICE_LOST;
    FAILS(streampool_free_bare(device, stream, block), DEVICE_LOST, "lost");
    CHECK(stats_of(pool).used == MIB);
    units[0].status = 0;
    OK(streampool_queue_create(device, &queue));
    OK(streampool_on_error(device, keep_status, &stray));
    units[0].status = -1;
    OK(streampool_queue_destroy(queue));
    CHECK(stray == STREAMPOOL_DRIVER_ERROR);
    units[0].status = 0;
    stray = STREAMPOOL_SUCCESS;
    OK(streampool_queue_create(device, &queue));
    OK(streampool_on_error(device, NULL, NULL));
    units[0].status = -7;
    CHECK(strstr(complaint_of_destroying(queue), "status -7") && stray == STREAMPOOL_SUCCESS);
    units[0].status = STREAMPOOL_SHUT_DOWN;
    OK(streampool_free_bare(device, stream, block));
}

static void an_announced_capture(void) {
    streampool_graph_memory_t *memory;
    streampool_capture_t *capture;
    stream_t *stream = start();
    OK(streampool_graph_memory_create(device, &memory));
    OK(streampool_capture_announce(memory, queue, &capture));
    stream->capture = 1;
    void *ptr = alloc(pool, queue, 4 * MIB);
    OK(streampool_free(queue, ptr));
    FAILS(streampool_graph_memory_release(memory, queue), CAPTURING, "during a graph capture");
    stream->capture = 0;
    OK(streampool_capture_end(capture));
    CHECK(trimmed() >= 4 * MIB && stats_of(pool).graph_owned == 4 * MIB);
    OK(streampool_graph_memory_release(memory, queue));
    CHECK(trimmed() == 0);
    OK(streampool_graph_memory_destroy(memory));
}

static void a_capture_on_a_bare_stream(void) {
    stream_t stream = {.capture = 1};
    void *ptr;
    start();
    OK(streampool_alloc_bare(pool, &stream, 4 * MIB, 0, &ptr));
    OK(streampool_free_bare(device, &stream, ptr));
    CHECK(trimmed() >= 4 * MIB && gone);
    gone(gone_token);
    CHECK(trimmed() == 0);
}

static void hints(void) {
    const uint32_t had = STREAMPOOL_ADVICE_SET_READ_MOSTLY, lacked = STREAMPOOL_ADVICE_BIAS_UNCACHED;
    streampool_warning_t warning = {.struct_size = sizeof warning};
    start();
    OK(streampool_default_pool(device, STREAMPOOL_KIND_SHARED, &pool));
    void *ptr = alloc(pool, queue, MIB);
    OK(streampool_advise(queue, ptr, MIB, had | lacked, &warning));
    CHECK(advised == had && warning.ignored_advice == lacked);
    CHECK(warning.reason == STREAMPOOL_REASON_BACKEND);
    OK(streampool_prefetch(queue, ptr, MIB, STREAMPOOL_TO_HOST, &warning));
    CHECK(prefetched == STREAMPOOL_TO_HOST && !warning.reason && !*warning.message);
    OK(streampool_free(queue, ptr));
    CHECK(advised == STREAMPOOL_ADVICE_CLEAR_READ_MOSTLY);
}

MAIN(CASE(a_bad_table_is_refused), CASE(pages_move),
     CASE(a_pending_free_is_waited_for_on_the_device), CASE(two_devices),
     CASE(failures_keep_their_meaning), CASE(an_announced_capture),
     CASE(a_capture_on_a_bare_stream), CASE(hints))
