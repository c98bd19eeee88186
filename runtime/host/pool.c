#define _POSIX_C_SOURCE 200809L

#include "firmstep_threads.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_WORKERS = 63,
    SPIN_NANOSECONDS = 100000 /* bridges the two passes of a step; about the cost of a wake-up */
};

struct fstep_pool {
    /* The job. A thread reads it only while it holds one of the job's tasks. */
    fstep_task task;
    void *argument;
    size_t count;
    fenv_t float_mode;
    atomic_size_t unclaimed, unfinished;

    atomic_bool stopping;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    pid_t owner; /* the process in which the workers run */
    size_t wanted, started;
    pthread_t workers[MAX_WORKERS];
};

static void take_tasks(fstep_pool *pool, bool is_worker) {
    size_t left = pool->unclaimed;
    while (left) {
        if (atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) {
            if (is_worker) {
                fesetenv(&pool->float_mode); /* round and flush as the caller does */
            }
            pool->task(pool->argument, pool->count - left);
            --pool->unfinished;
            left = pool->unclaimed;
        }
    }
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static bool is_needed(fstep_pool *pool) { return pool->unclaimed || pool->stopping; }

static void wait_until_needed(fstep_pool *pool) {
    for (const int64_t deadline = now() + SPIN_NANOSECONDS; now() < deadline;) {
        if (is_needed(pool)) {
            return;
        }
    }
    pthread_mutex_lock(&pool->mutex);
    while (!is_needed(pool)) {
        pthread_cond_wait(&pool->wake, &pool->mutex);
    }
    pthread_mutex_unlock(&pool->mutex);
}

static void wake_workers(fstep_pool *pool) {
    /* Once the mutex has been free, each worker is either asleep or yet to look for work. */
    pthread_mutex_lock(&pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
}

static void *work(void *argument) {
    fstep_pool *pool = argument;
    while (!pool->stopping) {
        take_tasks(pool, true);
        wait_until_needed(pool);
    }
    return NULL;
}

/* A forked child inherits no workers, and perhaps a mutex that one of them held. */
static void start_workers(fstep_pool *pool) {
    pool->owner = getpid();
    pool->started = 0;
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    sigset_t all, before; /* signals are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool->started < pool->wanted &&
           pthread_create(&pool->workers[pool->started], NULL, work, pool) == 0) {
        ++pool->started;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

fstep_pool *fstep_pool_create(size_t threads) {
    fstep_pool *pool = calloc(1, sizeof *pool);
    if (pool && threads) {
        pool->wanted = threads > MAX_WORKERS ? MAX_WORKERS : threads - 1;
    }
    return pool;
}

void fstep_pool_destroy(fstep_pool *pool) {
    if (pool && pool->owner == getpid()) {
        pool->stopping = true;
        wake_workers(pool);
        while (pool->started) {
            pthread_join(pool->workers[--pool->started], NULL);
        }
        pthread_cond_destroy(&pool->wake);
        pthread_mutex_destroy(&pool->mutex);
    }
    free(pool);
}

void fstep_pool_for(void *context, fstep_task task, void *argument, size_t count) {
    fstep_pool *pool = context;
    if (pool->owner != getpid()) {
        start_workers(pool);
    }
    pool->task = task;
    pool->argument = argument;
    pool->count = count;
    fegetenv(&pool->float_mode);
    pool->unfinished = count;
    pool->unclaimed = count;
    wake_workers(pool);
    /* The caller works too, and waits for tasks, never for a worker that is slow to wake. */
    take_tasks(pool, false);
    while (pool->unfinished) {
        sched_yield();
    }
}
