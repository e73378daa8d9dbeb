// Runs a list of launches in order, on one team of threads: a single kernel, or a whole recorded decode step.
//
// There are no barriers. A thread draws tasks from a counter, then waits for the launch's tasks to be done, not for
// the other threads to arrive: one that has lost its core holds the rest up only if it holds a task.
#include "pool.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "kernel.h"

enum { DONE, OUT_OF_MEMORY, REFUSED };

typedef struct {
    const Kernel *kernel;
    const void *arguments;
} Launch;

typedef struct {
    atomic_llong drawn, done;
    char rest_of_cache_line[48];
} Progress;

typedef struct {
    const Launch *launches;
    i64 count;
    Progress *progress;  // of each launch
    char *scratch;
    atomic_llong joined;
    atomic_int status;
} Team;

static void wait_for(Progress *progress, i64 tasks) {
    for (i64 turn = 0; atomic_load(&progress->done) < tasks; turn++) wait_a_little(turn);
}

static void work(void *shared) {
    Team *team = shared;
    char *scratch = team->scratch + atomic_fetch_add(&team->joined, 1) * SCRATCH_BYTES;
    for (i64 i = 0; i < team->count; i++) {
        Launch launch = team->launches[i];
        Progress *progress = &team->progress[i];
        i64 tasks = launch.kernel->count(launch.arguments);
        if (tasks == UNKNOWN_FORMAT) {
            team->status = REFUSED;
            break;
        }
        i64 mine = 0;
        for (i64 task; (task = atomic_fetch_add(&progress->drawn, 1)) < tasks; mine++)
            launch.kernel->task(launch.arguments, task, scratch);
        if (mine) atomic_fetch_add(&progress->done, mine);
        wait_for(progress, tasks);
    }
}

EXPORT const i64 scratch_bytes = SCRATCH_BYTES;

// `scratch` has SCRATCH_BYTES for each thread.
EXPORT int run(const Launch *launches, i64 count, i64 threads, char *scratch) {
    if (count == 1) threads = min(threads, launches->kernel->count(launches->arguments));
    Team team = {.launches = launches, .count = count, .scratch = scratch};
    team.progress = calloc(count + 1, sizeof(Progress));
    if (!team.progress) return OUT_OF_MEMORY;
    if (threads > 1) in_parallel(work, &team, threads);
    else work(&team);
    free(team.progress);
    return team.status;
}
