/* Starts NVIDIA's own runtime, and prints whose function it has taken for each symbol named.
 *
 * The runtime refuses the rig, but only after it has filled its table of the driver's functions.
 */

#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

static void *driver;

static int search(struct dl_phdr_info *object, size_t size, void *wanted) {
    (void)size;
    if (*object->dlpi_name && !strstr(object->dlpi_name, "libcudart")) return 0;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_W)) continue;
        char *start = (char *)(object->dlpi_addr + segment->p_vaddr);
        if (memmem(start, segment->p_memsz, &wanted, sizeof wanted)) return 1;
    }
    return 0;
}

int main(int count, char **symbols) {
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    cudaFree(NULL);
    for (int i = 1; i < count; i++) {
        /* Under `exec` the first is the replacement, and the second is the driver's own. */
        void *(*plain_dlsym)(void *, const char *);
        *(void **)&plain_dlsym = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
        void *given = dlsym(driver, symbols[i]), *real = plain_dlsym(driver, symbols[i]);
        const char *has = dl_iterate_phdr(search, real)    ? "driver"
                          : dl_iterate_phdr(search, given) ? "replacement"
                                                           : "none";
        printf("%s ", has);
    }
    return 0;
}
