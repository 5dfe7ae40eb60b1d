// Preloaded into a program, prints what the simulated driver holds after all else has shut down.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

typedef bool command(const char *line, void (*reply)(void *, const char *, size_t), void *user);

static void print(void *name, const char *text, size_t len) {
    dprintf(1, "%s=%.*s\n", (const char *)name, (int)len, text);
}

static void report(int status, void *function) {
    static char *const lines[] = {"bytes device", "bytes host", "bytes shared",
                                  "calls zeMemAllocDevice", "calls zeMemAllocHost",
                                  "calls zeMemAllocShared"};
    (void)status;
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++) {
        ((command *)function)(lines[i], print, lines[i]);
    }
}

// Registered before `main` and tied to no library, the handler runs after every destructor.
__attribute__((constructor)) static void watch(void) {
    void *driver = dlopen(getenv("ZE_ENABLE_ALT_DRIVERS"), RTLD_NOW | RTLD_NODELETE);
    if (driver) on_exit(report, dlsym(driver, "simdrv_command"));
}
