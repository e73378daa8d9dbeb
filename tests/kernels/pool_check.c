// Drives the pool of threads in the way that its argument names, and prints what it saw.
#include "pool.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CALLERS 3
#define TASKS 64

static atomic_int threads_seen, callers_done, wrong;

typedef struct {
    int expected;
    atomic_int arrived;
} Meeting;

// It ends only if all the threads come.
static void attend(void *shared) {
    static _Thread_local bool seen;
    if (!seen) threads_seen++;
    seen = true;
    Meeting *meeting = shared;
    meeting->arrived++;
    while (meeting->arrived < meeting->expected) usleep(1000);
}

static void meet(int threads) {
    Meeting meeting = {.expected = threads};
    in_parallel(attend, &meeting, threads);
    wrong += meeting.arrived != threads;
}

typedef struct {
    atomic_int drawn;
    int done[TASKS];
} Chores;

// So short that most offers are withdrawn.
static void do_chores(void *shared) {
    Chores *chores = shared;
    for (int task; (task = chores->drawn++) < TASKS;) chores->done[task]++;
}

static ThreadResult call(void *unused) {
    for (int round = 0; round < 3000; round++) {
        Chores *chores = calloc(1, sizeof(Chores));
        in_parallel(do_chores, chores, 1 + round % 4);
        for (int task = 0; task < TASKS; task++) wrong += chores->done[task] != 1;
        free(chores);
        if (round % 500 == 0) meet(3);
    }
    callers_done++;
    return 0;
}

static void change_counts(void) {
    const int counts[] = {2, 5, 1, 3, 5, 2};
    for (int round = 0; round < 30; round++) {
        meet(counts[round % 6]);
        if (round % 10 == 0) usleep(100 * 1000);  // the workers fall asleep
    }
    printf("%d threads", threads_seen);
}

static void call_together(void) {
    for (int i = 0; i < CALLERS; i++) wrong += !start_thread(call, NULL);
    while (callers_done < CALLERS) usleep(1000);
    printf("%d callers", callers_done);
}

#ifndef _WIN32
#include <sys/wait.h>

static void fork_while_busy(void) {
    meet(4);
    start_thread(call, NULL);
    int children = 0;
    for (int status; children < 5; children++) {
        if (fork() == 0) {
            alarm(60);
            meet(4);
            _exit(wrong);
        }
        wait(&status);
        wrong += status != 0;
        meet(4);
    }
    printf("%d children", children);
}
#endif

int main(int argc, char **argv) {
    if (!strcmp(argv[1], "counts")) change_counts();
    if (!strcmp(argv[1], "callers")) call_together();
#ifndef _WIN32
    if (!strcmp(argv[1], "forks")) fork_while_busy();
#endif
    printf(", %d wrong", wrong);
}
