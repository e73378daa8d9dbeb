// A kernel is a number of independent tasks. Each output belongs to one task, whose arithmetic does not depend on how
// the work was divided: so any number of threads gives the same bits.
#pragma once
#include "vector.h"

#ifdef _WIN32
#ifndef __clang__
#error "GCC misaligns vectors on the stack under Windows: unset CC, and ziglang's compiler is used"
#endif
#define EXPORT __attribute__((dllexport))
#define ONE_COPY __attribute__((selectany))  // of a header's definition, however many files include it
#else
#define EXPORT __attribute__((visibility("default")))
#define ONE_COPY __attribute__((weak))
#endif

#define SCRATCH_BYTES (1 << 21)  // each thread's own, aligned to a page

// A struct that Python fills in. Its declaration is exported as text, from which layout.py learns the name, type and
// place of each field. A field is a pointer, an i64, a double, a Format or another such struct.
#define ARGUMENTS(Name, ...) \
    typedef struct {         \
        __VA_ARGS__          \
    } Name;                  \
    EXPORT ONE_COPY const char Name##_declaration[] = #__VA_ARGS__

#define UNKNOWN_FORMAT (-1)  // in place of a number of tasks: nothing runs, and Python raises

typedef struct {
    const char *arguments_name;
    i64 arguments_size;
    i64 (*count)(const void *arguments);  // asked when the earlier launches are done, so it may read their results
    void (*task)(const void *arguments, i64 index, void *scratch);
} Kernel;

// `tasks` is an expression of `a`, the arguments. The body of one task follows, and sees `a`, `task` and `scratch`.
#define KERNEL(name, Arguments, tasks)                                                      \
    INLINE void name##_body(const Arguments *restrict a, i64 task, void *scratch);          \
    static i64 name##_count(const void *arguments) {                                        \
        const Arguments *a = arguments;                                                     \
        return tasks;                                                                       \
    }                                                                                       \
    static void name##_task(const void *a, i64 task, void *scratch) {                       \
        name##_body(a, task, scratch);                                                      \
    }                                                                                       \
    EXPORT const Kernel name##_kernel = {#Arguments, sizeof(Arguments), name##_count, name##_task}; \
    INLINE void name##_body(const Arguments *restrict a, i64 task, __attribute__((unused)) void *scratch)

// Cheap work goes in tasks of whole rows, about this many elements each.
#define TASK_ELEMENTS 8192

INLINE i64 rows_per_task(i64 width) { return max(1, TASK_ELEMENTS / max(width, 1)); }
INLINE i64 row_tasks(i64 rows, i64 width) { return width ? ceil_div(rows, rows_per_task(width)) : 0; }

#define EACH_ROW(row, task, rows, width) \
    for (i64 row = (task) * rows_per_task(width), stop_ = min(row + rows_per_task(width), rows); row < stop_; row++)
#define EACH_VECTOR(i, count) for (i64 i = 0; i < (count); i += LANES)
