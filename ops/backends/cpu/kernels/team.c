// Runs a list of launches in order, on one team of threads: a single kernel, or a whole recorded decode step.
//
// There are no barriers. A thread draws tasks from a counter, then waits for the launch's tasks to be done, not for
// the other threads to arrive: one that has lost its core holds the rest up only if it holds a task.
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "kernel.h"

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
    Progress *progress;
    char *scratch;
    atomic_llong joined;
} Team;

static void *work(void *shared) {
    Team *team = shared;
    char *scratch = team->scratch + atomic_fetch_add(&team->joined, 1) * SCRATCH_BYTES;
    for (i64 i = 0; i < team->count; i++) {
        Launch launch = team->launches[i];
        Progress *progress = &team->progress[i];
        i64 tasks = launch.kernel->count(launch.arguments), mine = 0;
        for (i64 task; (task = atomic_fetch_add(&progress->drawn, 1)) < tasks; mine++)
            launch.kernel->task(launch.arguments, task, scratch);
        if (mine) atomic_fetch_add(&progress->done, mine);
        for (i64 spins = 0; atomic_load(&progress->done) < tasks; spins++) spins < 2000 ? relax() : (void)sched_yield();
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
    double start = omp_get_wtime(), working = 0;
#pragma omp parallel num_threads(start < crowded_until ? threads / 2 : threads)
    {
        double arrived = omp_get_wtime();
        work(team);
        if (omp_get_thread_num() == 0) working = omp_get_wtime() - arrived;
    }
    double end = omp_get_wtime(), waited = end - start - working;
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

// `scratch` has SCRATCH_BYTES for each thread. Returns 0 if memory ran out.
EXPORT int run(const Launch *launches, i64 count, i64 threads, char *scratch) {
    if (count == 1) threads = min(threads, launches->kernel->count(launches->arguments));
    Team team = {launches, count, calloc(count + 1, sizeof(Progress)), scratch, 0};
    if (!team.progress) return 0;
    threads > 1 ? in_parallel(&team, threads) : (void)work(&team);
    free(team.progress);
    return 1;
}

// How many of its architecture's vector builds this processor runs. Asked of the scalar build, which runs anywhere.
#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)
EXPORT int vector_builds(void) {
    if (!HAS("avx2") || !HAS("fma")) return 0;
    return HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") && HAS("avx512vbmi") && HAS("avx512vnni") ? 2 : 1;
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
EXPORT int vector_builds(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#elif defined(__aarch64__) && defined(__APPLE__)
EXPORT int vector_builds(void) { return 1; }
#else
EXPORT int vector_builds(void) { return 0; }
#endif
