// Runs a list of launches in order, on one team of threads: a single kernel, or a whole recorded decode step.
//
// There are no barriers. A thread draws tasks from a counter, then waits for the launch's tasks to be done, not for
// the other threads to arrive: one that has lost its core holds the rest up only if it holds a task.
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "kernel.h"

#define SPINS 2000  // before a waiting thread offers its core to others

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
    for (i64 spins = 0; atomic_load(&progress->done) < tasks; spins++) {
        if (spins < SPINS) relax();
        else sched_yield();
    }
}

static void *work(void *shared) {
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
    return NULL;
}

#ifdef _OPENMP  // shares torch's threads
#include <omp.h>

// OpenMP does wait for every thread, at both ends of a region. Beside a busy neighbour that can cost a time slice for
// each small kernel. So after such a wait, use half the threads for twenty times as long. One wait alone is let pass:
// virtual machines pause now and then.
static void in_parallel(Team *team, i64 threads) {
    static _Thread_local double crowded_until, wary_until;
    double start = omp_get_wtime();
    double working = 0;
#pragma omp parallel num_threads(start < crowded_until ? threads / 2 : threads)
    {
        double arrived = omp_get_wtime();
        work(team);
        if (omp_get_thread_num() == 0) working = omp_get_wtime() - arrived;
    }
    double end = omp_get_wtime();
    double waited = end - start - working;
    if (waited < 1e-3 || waited < working / 4) return;
    if (start < wary_until) crowded_until = end + fmin(20 * waited, 0.25);
    wary_until = fmax(end, crowded_until) + 0.05;
}
#else
#include <pthread.h>

static void in_parallel(Team *team, i64 threads) {
    pthread_t others[threads];
    i64 started = 0;
    while (started < threads - 1 && pthread_create(&others[started], NULL, work, team) == 0) started++;
    work(team);
    while (started) pthread_join(others[--started], NULL);
}
#endif

EXPORT const i64 scratch_bytes = SCRATCH_BYTES;

// `scratch` has SCRATCH_BYTES for each thread.
EXPORT int run(const Launch *launches, i64 count, i64 threads, char *scratch) {
    if (count == 1) threads = min(threads, launches->kernel->count(launches->arguments));
    Team team = {.launches = launches, .count = count, .scratch = scratch};
    team.progress = calloc(count + 1, sizeof(Progress));
    if (!team.progress) return OUT_OF_MEMORY;
    if (threads > 1) in_parallel(&team, threads);
    else work(&team);
    free(team.progress);
    return team.status;
}
