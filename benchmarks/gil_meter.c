/* Adds up the CPU time that threads spend holding the GIL. gil.py builds and preloads it.

   CPython signals one condition variable whenever it drops the GIL, and another whenever it takes
   it. This library stands in for pthread_cond_signal, and reads the thread's clock at those two. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

static int (*signal_condition)(pthread_cond_t *);
static pthread_cond_t *on_drop, *on_take;
static double held; /* Only the GIL's holder adds to it. */

static __thread pthread_cond_t *signalled_last;
static __thread int is_calibrating;
static __thread double taken_at;

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* Call this with the GIL released. The thread has then just dropped it, and takes it next. */
double gil_seconds(void) {
    on_drop = signalled_last;
    is_calibrating = 1;
    return held;
}

int pthread_cond_signal(pthread_cond_t *condition) {
    if (!signal_condition) signal_condition = dlsym(RTLD_NEXT, "pthread_cond_signal");
    signalled_last = condition;
    if (is_calibrating) {
        on_take = condition;
        is_calibrating = 0;
    }
    if (condition == on_take) {
        taken_at = thread_seconds();
    } else if (condition == on_drop && taken_at) {
        held += thread_seconds() - taken_at;
        taken_at = 0;
    }
    return signal_condition(condition);
}
