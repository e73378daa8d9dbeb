// Loads a library of kernels and runs launches that arrive on stdin, so that a build which Python cannot load (another
// system's, or a sanitised one) can serve the ordinary tests. Each buffer is allocated at its exact size. remote.py is
// the other end.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#define dlopen(path, mode) LoadLibraryA(path)
#define dlsym GetProcAddress
#define aligned_alloc(alignment, size) _aligned_malloc(size, alignment)
__attribute__((constructor)) static void pass_bytes_unchanged(void) {
    _setmode(0, _O_BINARY);
    _setmode(1, _O_BINARY);
}
#else
#include <dlfcn.h>
#endif

static void *library;

static void *exported(const char *name) {
    void *address = library ? (void *)dlsym(library, name) : NULL;
    if (address) return address;
    fprintf(stderr, "the library is missing, or does not export %s\n", name);
    exit(1);
}

static void receive(void *to, size_t size) {
    if (fread(to, 1, size, stdin) != size) exit(0);
}

static int64_t word(void) {
    int64_t value;
    receive(&value, sizeof value);
    return value;
}

int main(int argc, char **argv) {
    library = dlopen(argv[1], RTLD_NOW);
    int (*run)(const void *launches, int64_t count, int64_t threads, char *scratch) = exported("run");
    char *scratch = aligned_alloc(4096, 64 * *(int64_t *)exported("scratch_bytes"));
    for (;;) {
        char name[64], *buffers[32];
        int64_t sizes[32], arguments[128];
        receive(name, sizeof name);
        int64_t threads = word(), buffer_count = word(), argument_count = word();
        for (int i = 0; i < buffer_count; i++) {
            sizes[i] = word();
            receive(buffers[i] = malloc(sizes[i]), sizes[i]);
        }
        for (int i = 0; i < argument_count; i++) {  // a value, or an offset into a buffer
            int64_t buffer = word();
            arguments[i] = word() + (buffer < 0 ? 0 : (intptr_t)buffers[buffer]);
        }
        const void *launch[] = {exported(name), arguments};
        snprintf(name, sizeof name, "%s_declaration", *(char **)launch[0]);  // which Python would read
        exported(name);
        if (run(launch, 1, threads, scratch)) return 1;
        for (int i = 0; i < buffer_count; i++) {
            fwrite(buffers[i], 1, sizes[i], stdout);
            free(buffers[i]);
        }
        fputc('.', stdout);
        fflush(stdout);
    }
}
