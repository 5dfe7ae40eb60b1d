// Stands in for hardware: a DAX device that is a file in memory, and `mbind` for any nodes.
#include "common.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

enum { DEVICE_SIZE = 16 * MIB, MAX_BINDS = 256 };

static struct {
    const char *start, *end;
    long mode, nodes;
} binds[MAX_BINDS];
static size_t bind_count;

long syscall(long number, ...) {
    long a[6], (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(list, long);
    va_end(list);
    if (number != SYS_mbind) return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
    OK(bind_count == MAX_BINDS);
    binds[bind_count].start = (char *)a[0], binds[bind_count].end = (char *)a[0] + a[1];
    binds[bind_count].mode = a[2], binds[bind_count++].nodes = a[3] && a[4] ? *(long *)a[3] : 0;
    return 0;
}

void show_placement(const char *name, const char *start, size_t size) {
    printf("%s%s=", subject, name);
    for (const char *page = start; page < start + size; page += PAGE) {
        long mode = 0, nodes = 0;
        for (size_t i = 0; i < bind_count; i++)
            if (binds[i].start <= page && page < binds[i].end) mode = binds[i].mode, nodes = binds[i].nodes;
        printf("%s%c%lx", page == start ? "" : " ", "-pbilP"[mode], nodes);
    }
    printf("\n");
    bind_count = 0;
}

static int device;

static int is_device(const char *path) { return !strcmp(path, "/dev/dax99.9"); }

int open(const char *path, int flags, ...) {
    va_list list;
    va_start(list, flags);
    int mode = va_arg(list, int);
    va_end(list);
    if (!is_device(path)) return openat(AT_FDCWD, path, flags, mode);
    if (!device) OK(ftruncate(device = memfd_create("dax", 0), DEVICE_SIZE));
    return dup(device);
}

int open64(const char *path, int flags, ...) __attribute__((alias("open")));

// UMF checks the device's type with this.
int __xstat(int version, const char *path, struct stat *status) {
    return fstatat(AT_FDCWD, is_device(path) ? "/dev/zero" : path, status, 0);
}

// The device takes MAP_SYNC, and is mapped at a multiple of its pages.
void *mmap(void *address, size_t size, int protection, int flags, int file, off_t offset) {
    struct stat given, ours;
    if (flags & MAP_SYNC && device && !fstat(file, &given) && !fstat(device, &ours) && given.st_ino == ours.st_ino) {
        char *room = mmap(NULL, size + 2 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        address = room + -(uintptr_t)room % (2 * MIB), flags = MAP_SHARED | MAP_FIXED;
    }
    return (void *)syscall(SYS_mmap, address, size, (long)protection, (long)flags, (long)file, offset);
}
