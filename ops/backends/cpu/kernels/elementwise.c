// The residual sum and the soft cap.
#include "functions.h"
#include "kernel.h"

ARGUMENTS(Add,
    const float *x, *y;
    i64 count;
    float *out;
);

KERNEL(add, Add, row_tasks(a->count, 1)) {
    const float *x = a->x, *y = a->y;
    float *restrict out = a->out;
    EACH_ROW(i, task, a->count, 1) out[i] = x[i] + y[i];
}

ARGUMENTS(Softcap,
    const float *x;
    i64 count;
    double cap;
    float *out;
);

KERNEL(softcap, Softcap, row_tasks(a->count, 1)) {
    const i64 stop = min((task + 1) * TASK_ELEMENTS, a->count);
    for (i64 i = task * TASK_ELEMENTS; i < stop; i += LANES)
        store_some(a->out + i, stop - i, capped(load_some(a->x + i, stop - i, 0), a->cap));
}
