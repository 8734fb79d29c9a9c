/* Uses dlsym and no CUDA. As a library it stands between a program and the C library's `getpid`. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#ifdef LIBRARY

pid_t getpid(void) {
    pid_t (*next)(void);
    *(void **)&next = dlsym(RTLD_NEXT, "getpid");
    return next == getpid ? 0 : -1;
}

int cuInit(void) { return 42; }

#else

int main(int count, char **arguments) {
    void *found = dlsym(RTLD_DEFAULT, "cuMemAlloc_v2");
    printf("found %d, with an error %d\n", found != NULL, dlerror() != NULL);
    found = dlsym(RTLD_DEFAULT, "puts");
    printf("found %d, with an error %d\n", found != NULL, dlerror() != NULL);
    printf("getpid %d\n", getpid());
    int (*namesake)(void);
    *(void **)&namesake = dlsym(dlopen(arguments[count - 1], RTLD_NOW), "cuInit");
    printf("a namesake %d\n", namesake());
    return 0;
}

#endif
