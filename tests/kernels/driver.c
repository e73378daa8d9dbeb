// Runs launches that arrive on stdin, so that a build which Python cannot load (another architecture's, or a
// sanitised one) can serve the ordinary tests. Each buffer is allocated at its exact size. remote.py is the other end.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int run(const void *launches, int64_t count, int64_t threads, char *scratch);
int cpu_features(void);
extern const int64_t scratch_bytes;

static void receive(void *to, size_t size) {
    if (fread(to, 1, size, stdin) != size) exit(0);
}

static int64_t word(void) {
    int64_t value;
    receive(&value, sizeof value);
    return value;
}

int main(int argc, char **argv) {
    if (argc > 1) return printf("%d\n", cpu_features()) < 0;
    char *scratch = aligned_alloc(4096, 64 * scratch_bytes);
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
        const void *launch[] = {dlsym(RTLD_DEFAULT, name), arguments};
        if (!launch[0] || run(launch, 1, threads, scratch)) return 1;
        for (int i = 0; i < buffer_count; i++) {
            fwrite(buffers[i], 1, sizes[i], stdout);
            free(buffers[i]);
        }
        fputc('.', stdout);
        fflush(stdout);
    }
}
