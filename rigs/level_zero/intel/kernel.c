// Preloaded in place of Linux's i915 driver, so that Intel's user-mode driver starts with no GPU.
// It poses as a Tiger Lake with 96 execution units. Buffers are parts of one sparse file, and
// nothing that is submitted runs.

#define _GNU_SOURCE
#include <drm/i915_drm.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { HANDLES = 1 << 16, SUBSLICES = 6, UNITS_PER_SUBSLICE = 16 };
static const uint64_t MEMORY = 16ull << 30;

static int device = -1;
static atomic_uint last_handle;
static uint64_t sizes[HANDLES];

static int fail(int error) {
    errno = error;
    return -1;
}

static uint32_t new_handle(uint64_t size) {
    uint32_t handle = ++last_handle;
    sizes[handle % HANDLES] = size;
    return handle;
}

static int sparse_file(const char *name, uint64_t size) {
    int fd = memfd_create(name, MFD_CLOEXEC);
    return fd < 0 || ftruncate(fd, size) ? -1 : fd;
}

static int open_path(const char *path, int flags, mode_t mode) {
    if (strcmp(path, "/dev/dri/renderD128"))
        return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
    return device = sparse_file("i915", HANDLES * MEMORY);
}

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    return open_path(path, flags, mode);
}

int __open_2(const char *path, int flags) { return open_path(path, flags, 0); }
int open64(const char *, int, ...) __attribute__((alias("open")));
int __open64_2(const char *, int) __attribute__((alias("__open_2")));

// The driver finds its device's PCI address this way.
ssize_t readlink(const char *path, char *out, size_t size) {
    const char *links = "/sys/dev/char/";
    if (strncmp(path, links, strlen(links)))
        return syscall(SYS_readlinkat, AT_FDCWD, path, out, size);
    return snprintf(out, size, "../../devices/pci0000:00/0000:00:02.0/drm/renderD128");
}

static int parameter(int which) {
    switch (which) {
    case I915_PARAM_CHIPSET_ID: return 0x9a49;
    case I915_PARAM_REVISION: return 3;
    case I915_PARAM_SUBSLICE_TOTAL: return SUBSLICES;
    case I915_PARAM_EU_TOTAL: return SUBSLICES * UNITS_PER_SUBSLICE;
    case I915_PARAM_HAS_EXEC_SOFTPIN: return 1;
    case I915_PARAM_HAS_SCHEDULER:
        return I915_SCHEDULER_CAP_ENABLED | I915_SCHEDULER_CAP_PRIORITY |
               I915_SCHEDULER_CAP_PREEMPTION;
    case I915_PARAM_CS_TIMESTAMP_FREQUENCY: return 19200000;
    default: return 0;
    }
}

// An item with no length asks only how long its answer is.
static void query(struct drm_i915_query_item *item) {
    _Alignas(8) char answer[256] = {0};
    int length = -EINVAL;
    if (item->query_id == DRM_I915_QUERY_TOPOLOGY_INFO) {
        struct drm_i915_query_topology_info *info = (void *)answer;
        *info = (struct drm_i915_query_topology_info){
            .max_slices = 1, .max_subslices = SUBSLICES, .max_eus_per_subslice = UNITS_PER_SUBSLICE,
            .subslice_offset = 1, .subslice_stride = 1, .eu_offset = 2, .eu_stride = 2,
        };
        // A bit for each slice, subslice and unit that is present.
        info->data[0] = 1;
        info->data[1] = (1 << SUBSLICES) - 1;
        memset(info->data + 2, 0xFF, 2 * SUBSLICES);
        length = sizeof *info + 2 + 2 * SUBSLICES;
    } else if (item->query_id == DRM_I915_QUERY_ENGINE_INFO) {
        struct drm_i915_query_engine_info *info = (void *)answer;
        info->num_engines = 2;
        info->engines[0].engine.engine_class = I915_ENGINE_CLASS_RENDER;
        info->engines[1].engine.engine_class = I915_ENGINE_CLASS_COPY;
        length = sizeof *info + 2 * sizeof *info->engines;
    } else if (item->query_id == DRM_I915_QUERY_MEMORY_REGIONS) {
        struct drm_i915_query_memory_regions *info = (void *)answer;
        info->num_regions = 1;
        info->regions[0].probed_size = info->regions[0].unallocated_size = MEMORY;
        length = sizeof *info + sizeof *info->regions;
    }
    if (item->length && length > 0) memcpy((void *)item->data_ptr, answer, length);
    item->length = length;
}

#define AS(type) ((struct type *)argument)

// Requests that are not listed succeed, and do nothing.
static int serve(unsigned number, void *argument) {
    switch (number) {
    case _IOC_NR(DRM_IOCTL_VERSION):
        AS(drm_version)->name_len = sprintf(AS(drm_version)->name, "i915");
        break;
    case _IOC_NR(DRM_IOCTL_I915_GETPARAM):
        *AS(drm_i915_getparam)->value = parameter(AS(drm_i915_getparam)->param);
        break;
    case _IOC_NR(DRM_IOCTL_I915_QUERY):
        for (unsigned at = 0; at < AS(drm_i915_query)->num_items; at++)
            query((struct drm_i915_query_item *)AS(drm_i915_query)->items_ptr + at);
        break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_CONTEXT_GETPARAM): {
        struct drm_i915_gem_context_param *asked = argument;
        if (asked->param == I915_CONTEXT_PARAM_SSEU) return fail(EINVAL);
        if (asked->param == I915_CONTEXT_PARAM_GTT_SIZE) asked->value = 1ull << 48;
        if (asked->param == I915_CONTEXT_PARAM_VM) asked->value = 1;
        break;
    }
    case _IOC_NR(DRM_IOCTL_I915_GEM_CONTEXT_CREATE):
        AS(drm_i915_gem_context_create)->ctx_id = new_handle(0);
        break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_VM_CREATE):
        AS(drm_i915_gem_vm_control)->vm_id = new_handle(0);
        break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_USERPTR):
        AS(drm_i915_gem_userptr)->handle = new_handle(AS(drm_i915_gem_userptr)->user_size);
        break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_CREATE):
    case _IOC_NR(DRM_IOCTL_I915_GEM_CREATE_EXT):
        AS(drm_i915_gem_create)->handle = new_handle(AS(drm_i915_gem_create)->size);
        break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_MMAP_OFFSET):
        AS(drm_i915_gem_mmap_offset)->offset =
            AS(drm_i915_gem_mmap_offset)->handle % HANDLES * MEMORY;
        break;
    case _IOC_NR(DRM_IOCTL_PRIME_HANDLE_TO_FD):
        AS(drm_prime_handle)->fd =
            sparse_file("dma-buf", sizes[AS(drm_prime_handle)->handle % HANDLES]);
        break;
    case _IOC_NR(DRM_IOCTL_PRIME_FD_TO_HANDLE):
        if (fcntl(AS(drm_prime_handle)->fd, F_GETFD) < 0) return -1;
        AS(drm_prime_handle)->handle = new_handle(0);
        break;
    }
    return 0;
}

int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (fd == device) return serve(_IOC_NR(request), argument);
    return syscall(SYS_ioctl, fd, request, argument);
}
