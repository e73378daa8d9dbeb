// What the threads need of the operating system, in Windows' form and in POSIX's.
#pragma once
#include <stdbool.h>

#define STACK_BYTES (1 << 22)  // a thread's default is as little as 128 KiB

#ifdef _WIN32
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef SRWLOCK Mutex;
typedef CONDITION_VARIABLE Condition;
typedef DWORD ThreadResult;
#define NEW_MUTEX SRWLOCK_INIT
#define NEW_CONDITION CONDITION_VARIABLE_INIT

static inline void lock(Mutex *mutex) { AcquireSRWLockExclusive(mutex); }
static inline void unlock(Mutex *mutex) { ReleaseSRWLockExclusive(mutex); }
static inline void sleep_on(Condition *condition, Mutex *mutex) {
    SleepConditionVariableSRW(condition, mutex, INFINITE, 0);
}
static inline void wake(Condition *condition) { WakeConditionVariable(condition); }
static inline void offer_core(void) { SwitchToThread(); }
static inline void after_fork(void (*in_child)(void)) {}

static inline bool start_thread(ThreadResult (*body)(void *), void *argument) {
    HANDLE thread = CreateThread(NULL, STACK_BYTES, body, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (thread) CloseHandle(thread);
    return thread != NULL;
}

#else
#include <pthread.h>
#include <sched.h>

typedef pthread_mutex_t Mutex;
typedef pthread_cond_t Condition;
typedef void *ThreadResult;
#define NEW_MUTEX PTHREAD_MUTEX_INITIALIZER
#define NEW_CONDITION PTHREAD_COND_INITIALIZER

static inline void lock(Mutex *mutex) { pthread_mutex_lock(mutex); }
static inline void unlock(Mutex *mutex) { pthread_mutex_unlock(mutex); }
static inline void sleep_on(Condition *condition, Mutex *mutex) { pthread_cond_wait(condition, mutex); }
static inline void wake(Condition *condition) { pthread_cond_signal(condition); }
static inline void offer_core(void) { sched_yield(); }
static inline void after_fork(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }

static inline bool start_thread(ThreadResult (*body)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_t thread;
    int error = pthread_create(&thread, &attributes, body, argument);
    pthread_attr_destroy(&attributes);
    return !error;
}
#endif
