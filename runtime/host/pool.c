#define _GNU_SOURCE

#include "firmstep_threads.h"
#include "stretch.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_THREADS = 64,
    PATIENCE = 10000,         /* tries; a task that ends this soon is not worth a system call */
    SPIN_NANOSECONDS = 100000 /* bridges the two passes of a step; about the cost of a wake-up */
};

typedef struct member {
    stretch tasks;
    fstep_pool *pool;
    pthread_t thread;
} member;

struct fstep_pool {
    /* The job. A thread reads it only while it holds one of the job's tasks. */
    fstep_task task;
    void *argument;
    fenv_t float_mode;
    atomic_size_t unfinished;
    atomic_uint jobs;

    atomic_bool stopping;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    pid_t owner; /* the process in which the workers run */
    int caller_cpu;
    size_t threads, started; /* both count the caller */
    member members[];
};

static void take_tasks(fstep_pool *pool, size_t self) {
    for (size_t turn = 0; turn < pool->threads; ++turn) {
        member *owner = &pool->members[(self + turn) % pool->threads];
        size_t done = 0;
        for (size_t index; claim_task(&owner->tasks, &index); ++done) {
            if (self && !done) {
                fesetenv(&pool->float_mode); /* round and flush as the caller does */
            }
            pool->task(pool->argument, index);
        }
        if (done) {
            pool->unfinished -= done;
        }
    }
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void wait_for_job(fstep_pool *pool, unsigned last) {
    for (const int64_t deadline = now() + SPIN_NANOSECONDS; now() < deadline;) {
        if (pool->jobs != last) {
            return;
        }
    }
    pthread_mutex_lock(&pool->mutex);
    while (pool->jobs == last) {
        pthread_cond_wait(&pool->wake, &pool->mutex);
    }
    pthread_mutex_unlock(&pool->mutex);
}

static void wake_workers(fstep_pool *pool) {
    ++pool->jobs;
    /* Once the mutex has been free, each worker is either asleep or yet to look for work. */
    pthread_mutex_lock(&pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
}

static void *work(void *argument) {
    member *self = argument;
    fstep_pool *pool = self->pool;
    for (unsigned job = pool->jobs; !pool->stopping; job = pool->jobs) {
        take_tasks(pool, (size_t)(self - pool->members));
        wait_for_job(pool, job);
    }
    return NULL;
}

/* A forked child inherits no workers, and perhaps a mutex that one of them held. */
static void start_workers(fstep_pool *pool) {
    pool->owner = getpid();
    pool->caller_cpu = -1;
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    sigset_t all, before; /* signals are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->started = 1; pool->started < pool->threads; ++pool->started) {
        member *worker = &pool->members[pool->started];
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, work, worker) != 0) {
            break;
        }
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Linux tends to wake a thread on its waker's CPU, where it is of no help for milliseconds. */
static void keep_workers_off_this_cpu(fstep_pool *pool) {
#ifdef __linux__
    const int cpu = sched_getcpu();
    cpu_set_t others;
    if (cpu < 0 || cpu == pool->caller_cpu || sched_getaffinity(0, sizeof others, &others) != 0) {
        return;
    }
    pool->caller_cpu = cpu;
    CPU_CLR((size_t)cpu, &others);
    for (size_t i = 1; i < pool->started; ++i) { /* refused, harmlessly, if no CPU is left */
        pthread_setaffinity_np(pool->members[i].thread, sizeof others, &others);
    }
#else
    (void)pool;
#endif
}

fstep_pool *fstep_pool_create(size_t threads) {
    threads = threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : threads;
    const size_t bytes = sizeof(fstep_pool) + threads * sizeof(member);
    fstep_pool *pool = aligned_alloc(_Alignof(fstep_pool), bytes);
    if (pool) {
        memset(pool, 0, bytes);
        pool->threads = threads;
    }
    return pool;
}

void fstep_pool_destroy(fstep_pool *pool) {
    if (pool && pool->owner == getpid()) {
        pool->stopping = true;
        wake_workers(pool);
        while (--pool->started) {
            pthread_join(pool->members[pool->started].thread, NULL);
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
    keep_workers_off_this_cpu(pool);
    pool->task = task;
    pool->argument = argument;
    fegetenv(&pool->float_mode);
    pool->unfinished = count;
    for (size_t i = 0; i < pool->threads; ++i) {
        deal_tasks(&pool->members[i].tasks, i, pool->threads, count);
    }
    wake_workers(pool);
    /* The caller works too, and waits for tasks, never for a worker that is slow to wake. */
    take_tasks(pool, 0);
    for (size_t tries = 0; pool->unfinished; ++tries) {
        if (tries > PATIENCE) {
            sched_yield();
        }
    }
}

void fstep_pool_yield(void) { sched_yield(); }
