// Where the threads come from: OpenMP, or else a pool of our own.
#pragma once
#include "system.h"
#include "vector.h"

#define SPINS 2000  // before a waiting thread offers its core to others

// One turn of a loop that waits for another thread.
INLINE void wait_a_little(i64 turn) {
    if (turn < SPINS) relax();
    else offer_core();
}

// Calls work(shared) on this thread and on up to `threads - 1` others. Any one of the calls must be able to do it all.
void in_parallel(void (*work)(void *), void *shared, i64 threads);
