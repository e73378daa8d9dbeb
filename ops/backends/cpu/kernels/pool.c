#include "pool.h"

#ifdef _OPENMP  // shares torch's threads
#include <omp.h>

// OpenMP does wait for every thread, at both ends of a region. Beside a busy neighbour that can cost a time slice for
// each small kernel. So after such a wait, use half the threads for twenty times as long. One wait alone is let pass:
// virtual machines pause now and then.
void in_parallel(void (*work)(void *), void *shared, i64 threads) {
    static _Thread_local double crowded_until, wary_until;
    double start = omp_get_wtime();
    double working = 0;
#pragma omp parallel num_threads(start < crowded_until ? threads / 2 : threads)
    {
        double arrived = omp_get_wtime();
        work(shared);
        if (omp_get_thread_num() == 0) working = omp_get_wtime() - arrived;
    }
    double end = omp_get_wtime();
    double waited = end - start - working;
    if (waited < 1e-3 || waited < working / 4) return;
    if (start < wary_until) crowded_until = end + fmin(20 * waited, 0.25);
    wary_until = fmax(end, crowded_until) + 0.05;
}

#else
// Workers start when first needed, and last as long as the process. A caller hires the first that are free, so callers
// at the same time get different ones. It takes its offer back from any that has not begun when the work is done.
#include <stdatomic.h>

#define MOST_WORKERS 512
#define TURNS_AWAKE (SPINS + 1000)  // to outlast the Python between two launches

enum { IDLE, OFFERED, WORKING };

typedef struct {
    _Alignas(128) atomic_int state;  // on cache lines of its own
    atomic_bool hired;               // whoever sets it may write the next three
    bool started;
    void (*work)(void *);
    void *shared;
    Mutex mutex;
    Condition offered;
} Worker;

static Worker workers[MOST_WORKERS];

static void forget_workers(void) { memset(workers, 0, sizeof workers); }  // their threads do not survive a fork
__attribute__((constructor)) static void prepare_for_forks(void) { after_fork(forget_workers); }

static void wait_for_offer(Worker *worker) {
    for (i64 turn = 0; turn < TURNS_AWAKE; turn++) {
        if (worker->state == OFFERED) return;
        wait_a_little(turn);
    }
    lock(&worker->mutex);
    if (worker->state != OFFERED) sleep_on(&worker->offered, &worker->mutex);
    unlock(&worker->mutex);
}

// The worker, to accept an offer, and its caller, to withdraw it. Only one of them succeeds.
static bool settle_offer(Worker *worker, int state) {
    int expected = OFFERED;
    return atomic_compare_exchange_strong(&worker->state, &expected, state);
}

static ThreadResult serve(void *self) {
    for (Worker *worker = self;;) {
        wait_for_offer(worker);
        if (!settle_offer(worker, WORKING)) continue;
        worker->work(worker->shared);
        worker->state = IDLE;
    }
}

static void offer(Worker *worker, void (*work)(void *), void *shared) {
    if (!worker->started) {  // if the system has no thread to give, the offer is just never accepted
        worker->mutex = (Mutex)NEW_MUTEX;
        worker->offered = (Condition)NEW_CONDITION;
        worker->started = start_thread(serve, worker);
    }
    worker->work = work;
    worker->shared = shared;
    lock(&worker->mutex);
    worker->state = OFFERED;
    unlock(&worker->mutex);
    wake(&worker->offered);
}

static void dismiss(Worker *worker) {
    settle_offer(worker, IDLE);
    for (i64 turn = 0; worker->state != IDLE; turn++) wait_a_little(turn);
    worker->hired = false;
}

void in_parallel(void (*work)(void *), void *shared, i64 threads) {
    Worker *hired[MOST_WORKERS];
    i64 count = 0;
    for (Worker *worker = workers; count < threads - 1 && worker < workers + MOST_WORKERS; worker++) {
        if (atomic_exchange(&worker->hired, true)) continue;
        offer(worker, work, shared);
        hired[count++] = worker;
    }
    work(shared);
    while (count) dismiss(hired[--count]);
}
#endif
