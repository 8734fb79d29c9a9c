/* As a library, a plug-in that allocates. As a program, it loads two of those, which were linked
 * against two copies of libstreampool.so, and unloads the first before it loads the second. */

#include <dlfcn.h>

#ifdef PLUG_IN
#include "check.h"

size_t allocate_and_count(void) {
    backend = "host";
    open_backend();
    alloc(pool, queue, MIB);
    return stats_of(pool).used / MIB;
}
#else
#include <stdio.h>

int main(int argc, char **argv) {
    for (int at = 1; at < argc; at++) {
        size_t (*allocate_and_count)(void);
        void *plug_in = dlopen(argv[at], RTLD_NOW | RTLD_LOCAL);
        if (!plug_in) return puts(dlerror());
        *(void **)&allocate_and_count = dlsym(plug_in, "allocate_and_count");
        printf("%zu\n", allocate_and_count());
        dlclose(plug_in);
    }
    return 0;
}
#endif
