/* A producer sends a block to a consumer. It forks first, so both processes can use the device. */

#define _POSIX_C_SOURCE 200809L

#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <streampool.h>

static int consume(int from) {
    streampool_share_handle_t handle;
    streampool_share_info_t info = {.struct_size = sizeof info};
    streampool_queue_t *queue;
    unsigned char last;
    void *block;
    return read(from, &handle, sizeof handle) != sizeof handle ||
           streampool_share_info(&handle, &info) || streampool_queue_create(info.device, &queue) ||
           streampool_share_open(queue, &handle, &block) || /* `queue` waits for the fill */
           streampool_read(queue, &last, (char *)block + info.size - 1, 1) ||
           streampool_share_close(queue, block) ||
           streampool_device_synchronize(info.device) || /* sends the close before the exit */
           printf("%d\n", last) < 0;
}

static int produce(int to) {
    streampool_pool_options_t options = {.struct_size = sizeof options, .settings = "shareable=true"};
    streampool_share_handle_t handle;
    streampool_device_t *device;
    streampool_pool_t *pool;
    streampool_queue_t *queue;
    void *block;
    int status;
    return streampool_default_device(&device) || streampool_pool_create(device, &options, &pool) ||
           streampool_queue_create(device, &queue) ||
           streampool_alloc(pool, queue, 8 << 20, &block) ||
           streampool_fill(queue, block, 42, 8 << 20) ||
           streampool_share_export(queue, block, &handle) ||
           write(to, &handle, sizeof handle) != sizeof handle || wait(&status) < 0 || status ||
           streampool_free(queue, block);
}

int main(void) {
    int ends[2];
    if (pipe(ends)) return 1;
    bool is_child = fork() == 0;
    close(ends[is_child]);
    int failed = is_child ? consume(ends[0]) : produce(ends[1]);
    if (failed) fprintf(stderr, "%s\n", streampool_last_error());
    return failed;
}
