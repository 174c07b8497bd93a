// The thread pool. Threads claim work as they go, so one that loses its core holds up little.

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

typedef void Work(const void *context, long from, long to);

// A thread spins for this long before it sleeps. A forward's next job comes sooner than a sleeping
// thread wakes. But whoever waits long for a thread that has lost its core should lend it theirs.
static const double HELPER_SECONDS = 200e-6, CALLER_SECONDS = 50e-6;
// Work of fewer multiplications than this is over before another thread has heard of it.
static const double LEAST_SHARED = 1e5;

static struct {
  int threads;
  pthread_mutex_t owner;
  Work *work;
  const void *context;
  long count, grain;
  _Alignas(64) atomic_int unclaimed;
  atomic_int helpers_asleep, caller_cpu;
  _Alignas(64) atomic_int unfinished;
  atomic_int caller_asleep;
} pool = {1, PTHREAD_MUTEX_INITIALIZER};

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void wait_until(atomic_int *counter, int is_zero, double spin, atomic_int *asleep) {
  double bedtime = 0;
  for (int value, turn = 1; ((value = *counter) == 0) != is_zero; turn++) {
#ifdef X86
    _mm_pause();
#endif
    if (turn % 32) continue;
    if (!bedtime) bedtime = seconds() + spin;
    if (seconds() < bedtime) continue;
    ++*asleep;
    syscall(SYS_futex, counter, FUTEX_WAIT_PRIVATE, value, 0, 0, 0);
    --*asleep;
  }
}

static void wake(atomic_int *counter, atomic_int *asleep) {
  if (*asleep) syscall(SYS_futex, counter, FUTEX_WAKE_PRIVATE, INT_MAX, 0, 0, 0);
}

// Claims shrink towards the end. A job is read only once a piece of it is held, since it may change.
static void claim_work(void) {
  for (int left; (left = pool.unclaimed) > 0;) {
    int pieces = PIECES(left, 2 * pool.threads);
    if (!atomic_compare_exchange_weak(&pool.unclaimed, &left, left - pieces)) continue;
    long from = (PIECES(pool.count, pool.grain) - left) * pool.grain;
    pool.work(pool.context, from, MIN(from + pieces * pool.grain, pool.count));
    if (atomic_fetch_sub(&pool.unfinished, pieces) == pieces) wake(&pool.unfinished, &pool.caller_asleep);
  }
}

// Linux may wake a helper on the caller's core. The two then take turns to sleep, and never part.
static void leave_callers_cpu(void) {
  cpu_set_t allowed, others;
  int cpu = pool.caller_cpu;
  if (cpu != sched_getcpu() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  others = allowed;
  CPU_CLR(cpu, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}

static void *help(void *unused) {
  for (;;) {
    wait_until(&pool.unclaimed, 0, HELPER_SECONDS, &pool.helpers_asleep);
    leave_callers_cpu();
    claim_work();
  }
  return unused;
}

// Does `count` items in ranges that start at multiples of `grain`. Each costs about that many
// multiplications.
static void parallel(Work *work, const void *context, long count, long grain, double cost) {
  int alone = pool.threads == 1 || count <= grain || count * cost < LEAST_SHARED;
  if (alone || pthread_mutex_trylock(&pool.owner)) return work(context, 0, count);
  pool.work = work, pool.context = context, pool.count = count, pool.grain = grain;
  pool.caller_cpu = sched_getcpu();
  pool.unclaimed = pool.unfinished = PIECES(count, grain);
  wake(&pool.unclaimed, &pool.helpers_asleep);
  claim_work();
  wait_until(&pool.unfinished, 1, CALLER_SECONDS, &pool.caller_asleep);
  pthread_mutex_unlock(&pool.owner);
}

static void start_threads(int count) {
  pthread_t thread;
  for (; pool.threads < count && !pthread_create(&thread, 0, help, 0); pool.threads++) {
    pthread_detach(thread);
  }
}
