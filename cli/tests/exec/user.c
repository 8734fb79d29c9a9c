/* A small user of the driver, which does what its arguments say and prints each status.
 *
 *   alloc MIB | async MIB | total | overrun | fork | library PATH MIB | unseen
 */

#include "driver.h"

#include <sys/wait.h>
#include <unistd.h>

#ifdef LIBRARY

int allocate(size_t size) {
    CUdeviceptr ptr;
    (void)start;
    return cuMemAlloc(&ptr, size) * 10 + cuMemAllocAsync(&ptr, size, NULL);
}

#else

int main(int count, char **word) {
    CUdeviceptr ptr;
    if (count == 2 && !strcmp(word[1], "unseen")) {
        /* Asking for a version of dlsym gives the C library's own. */
        void *(*find)(void *, const char *);
        *(void **)&find = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
        *(void **)&cu.cuInit = find(dlopen("libcuda.so.1", RTLD_NOW), "cuInit");
        return cu.cuInit(0);
    }
    if (count == 1) return 0;
    start("runtime");
    while (*++word) {
        if (!strcmp(*word, "alloc")) {
            printf("%d ", cu.cuMemAlloc(&ptr, atoi(*++word) * MIB));
        } else if (!strcmp(*word, "async")) {
            printf("%d ", cu.cuMemAllocAsync(&ptr, atoi(*++word) * MIB, NULL));
        } else if (!strcmp(*word, "total")) {
            size_t free, total;
            OK(cu.cuMemGetInfo(&free, &total));
            printf("%zu/%zu ", free / MIB, total / MIB);
        } else if (!strcmp(*word, "overrun")) {
            OK(cu.cuMemAlloc(&ptr, 1000));
            OK(cu.cuMemsetD8Async(ptr, 1, 1001, NULL));
            OK(cu.cuMemFree(ptr));
        } else if (!strcmp(*word, "fork")) {
            int status;
            if (!fork()) _exit(cu.cuMemAlloc(&ptr, MIB));
            wait(&status);
            printf("%d ", WEXITSTATUS(status));
        } else {
            int (*allocate)(size_t);
            *(void **)&allocate = dlsym(dlopen(*++word, RTLD_NOW), "allocate");
            printf("%02d ", allocate(atoi(*++word) * MIB));
        }
    }
    return 0;
}

#endif
