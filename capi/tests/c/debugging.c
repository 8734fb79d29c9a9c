/* Records a run to the file that it is given, and leaves one block live. */

#include "check.h"

static void *leak_weights(void) {
    void *ptr;
    OK(streampool_alloc(pool, queue, 3000, &ptr));
    return ptr;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    backend = "host";
    open_backend();
    leak_weights();
    OK(streampool_start_recording(argv[1]));
    FAILS(streampool_start_recording(argv[1]), BAD_SETTING, "already recording");
    OK(streampool_free(queue, alloc(pool, queue, 100)));
    OK(streampool_stop_recording());
    OK(streampool_free(queue, alloc(pool, queue, 200)));
    return 0;
}
