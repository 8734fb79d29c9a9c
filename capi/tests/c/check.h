/* Assertions, and a main that runs one named case on one back end. */

#ifndef CHECK_H
#define CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "streampool.h"

#define MIB ((size_t)1 << 20)

/* _exit, because a check may fail in an exit handler or a forked child. */
#define CHECK(condition)                                                                           \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: not true: %s\nlast error: %s\n", __FILE__, __LINE__,   \
                            #condition, streampool_last_error()),                                  \
                    _exit(1)))
#define OK(call) CHECK((call) == STREAMPOOL_SUCCESS)
#define FAILS(call, status, words)                                                                 \
    CHECK((call) == STREAMPOOL_##status && strstr(streampool_last_error(), words))

static const char *backend;
static streampool_device_t *device;
static streampool_pool_t *pool;
static streampool_queue_t *queue;

/* Sets the three handles above: the default pool, and a new queue. */
static inline void use(streampool_device_t *chosen) {
    device = chosen;
    OK(streampool_default_pool(device, STREAMPOOL_KIND_DEVICE, &pool));
    OK(streampool_queue_create(device, &queue));
}

static inline void open_backend(void) {
    OK(streampool_device_get(backend, 0, &device));
    use(device);
}

static inline streampool_stats_t stats_of(const streampool_pool_t *of) {
    streampool_stats_t stats = {.struct_size = sizeof stats};
    OK(streampool_pool_stats(of, &stats));
    return stats;
}

static inline void *alloc(const streampool_pool_t *from, const streampool_queue_t *on, size_t size) {
    void *ptr;
    OK(streampool_alloc(from, on, size, &ptr));
    CHECK(ptr != NULL);
    return ptr;
}

static inline streampool_pool_t *new_pool(streampool_pool_options_t options) {
    streampool_pool_t *made;
    options.struct_size = sizeof options;
    OK(streampool_pool_create(device, &options, &made));
    return made;
}

static inline unsigned char byte_at(const void *ptr) {
    unsigned char byte;
    OK(streampool_read(queue, &byte, ptr, 1));
    return byte;
}

typedef struct {
    const char *name;
    void (*run)(void);
} case_t;

#define CASE(name) {#name, name}

/* `PROGRAM` lists the cases, and `PROGRAM CASE BACKEND` runs one. */
#define MAIN(...)                                                                                  \
    int main(int argc, char **argv) {                                                              \
        const case_t cases[] = {__VA_ARGS__};                                                      \
        alarm(60);                                                                                 \
        for (size_t at = 0; at < sizeof cases / sizeof *cases; at++) {                             \
            if (argc != 3) {                                                                       \
                puts(cases[at].name);                                                              \
            } else if (strcmp(argv[1], cases[at].name) == 0) {                                     \
                backend = argv[2];                                                                 \
                cases[at].run();                                                                   \
                return 0;                                                                          \
            }                                                                                      \
        }                                                                                          \
        return argc == 3;                                                                          \
    }

#endif
