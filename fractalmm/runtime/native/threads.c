/* Runs the parallel loops of TVM's generated code on OpenMP, in place of TVM's own pool. */
#define _GNU_SOURCE
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CYCLES_PER_THREAD 8000 /* less work is done before another thread has started on it */
#define CYCLES_PER_MEMBER 400  /* each one passes the team's barriers, with a task or without */
#define MOST_CREDIT 0.05       /* seconds */
#define MOST_DEBT 0.002
#define REST_PER_DEBT 20
#define LONGEST_REST 0.5

typedef struct { void *barrier; int32_t tasks; } TaskGroup; /* TVMParallelGroupEnv */
typedef int (*Task)(int task, TaskGroup *group, void *data);
typedef struct { _Alignas(64) atomic_int next; int end, done; double began, finished; } Member;
/* A team waits for every member, even one whose core another process has taken. When that costs time, some rest. */
typedef struct {
  double credit; /* seconds that the slowest members have lately saved */
  int resting;
  double until;
} Rest;

int fmm_cpu_quota(const char *groups, const char *root);

static atomic_int thread_limit, quota;
static atomic_flag team_in_use = ATOMIC_FLAG_INIT; /* it also guards `rest` */
static Rest rest;
static bool main_team_is_lost;
static _Thread_local int64_t planned_tasks, planned_cycles, own_share, shares;
static _Thread_local cpu_set_t team_cores;

/* For a process that was forked, before it loaded this library, from one that may have had an OpenMP team. */
void fmm_main_team_is_lost(void) { main_team_is_lost = true; }
static bool team_is_lost(void) { return main_team_is_lost && syscall(SYS_gettid) == getpid(); }

/* libgomp waits for ever on threads that fork did not copy, so they are dismissed first. It hires new ones itself. */
static void dismiss_team(void) { if (!team_is_lost()) omp_pause_resource_all(omp_pause_soft); }
static void after_fork(void) { atomic_flag_clear(&team_in_use); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(dismiss_team, NULL, after_fork); }

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static int threads_on(cpu_set_t *cores) {
  if (!quota) quota = fmm_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup");
  bool known = sched_getaffinity(0, sizeof *cores, cores) == 0 && !omp_get_proc_bind();
  int count = known ? CPU_COUNT(cores) : omp_get_num_procs();
  return thread_limit ? thread_limit : least(least(count, quota), omp_get_max_threads());
}

void fmm_set_num_threads(int threads) { thread_limit = threads; }
int fmm_get_num_threads(void) { return team_is_lost() ? 1 : threads_on(&(cpu_set_t){0}); }

/* How many of `allowed` threads so much work keeps busy. It is one, unless that pays for waking them all. */
static int64_t workers(int64_t cycles, int allowed) {
  return cycles < 2 * CYCLES_PER_THREAD + (allowed - 2) * CYCLES_PER_MEMBER ? 1 : least(cycles / CYCLES_PER_THREAD, allowed);
}

/* For a kernel to cut its tasks by. */
int64_t fmm_workers(int64_t cycles) { return shares ? shares : workers(cycles, 2) > 1 ? workers(cycles, fmm_get_num_threads()) : 1; }

/* For a task that launches a parallel loop itself. It runs only this share of that, until `count` is 0 again. */
int fmm_share(int64_t share, int64_t count) { return own_share = share, shares = count, 0; }

int fmm_plan(int64_t tasks, int64_t cycles) {
  planned_tasks = tasks, planned_cycles = cycles;
  return 0;
}

/* Weighs what the late members did against the wait for them. If it has lately been less, as many threads rest. */
static void review(Rest *rest, const Member *members, int threads, int64_t tasks, double start, double end) {
  double first = end, last = start, busy = 0;
  for (const Member *member = members; member < members + threads; member++) {
    if (member->finished < first) first = member->finished;
    if (member->finished > last) last = member->finished;
    busy += member->finished - member->began;
  }
  int late = 0, by_others = tasks;
  for (const Member *member = members; member < members + threads; member++)
    if (member->finished > first + 2 * busy / tasks) late++, by_others -= member->done;
  if (late) rest->credit += (by_others ? (first - start) * tasks / by_others : busy) - (end - start);
  else rest->credit += (last - start) / (threads - 1) - (end - last);
  if (rest->credit > MOST_CREDIT) rest->credit = MOST_CREDIT;
  if (rest->credit < -MOST_DEBT) {
    double seconds = -rest->credit * REST_PER_DEBT;
    *rest = (Rest){0, rest->resting + (late ? late : 1), end + (seconds < LONGEST_REST ? seconds : LONGEST_REST)};
  }
}

/* Each thread takes neighbouring tasks, which keeps its reads in one stream, and then helps the others. */
static int run_team(Task task, void *data, int threads) {
  TaskGroup group = {NULL, planned_tasks};
  Member members[threads];
  for (int t = 0; t < threads; t++) members[t] = (Member){planned_tasks * t / threads, planned_tasks * (t + 1) / threads};
  atomic_int status = 0;
  int present = 1; /* OpenMP may give fewer threads than it is asked for */
  double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
  {
    int self = omp_get_thread_num(), done = 0;
    double began = omp_get_wtime();
    for (int turn = 0; turn < threads; turn++) {
      Member *owner = &members[(self + turn) % threads];
      for (int next; owner->next < owner->end && (next = owner->next++) < owner->end; done++)
        if (task(next, &group, data)) status = -1;
    }
    members[self].done = done, members[self].began = began, members[self].finished = omp_get_wtime();
    if (self == 0) present = omp_get_num_threads();
  }
  if (present > 1) review(&rest, members, present, group.tasks, start, omp_get_wtime());
  return status;
}

int fmm_launch(Task task, void *data, int unused) {
  if (shares) return task(own_share, &(TaskGroup){NULL, shares}, data);
  bool may_share = planned_tasks > 1 && workers(planned_cycles, 2) > 1 && thread_limit != 1;
  if (may_share && !team_is_lost() && !atomic_flag_test_and_set(&team_in_use)) {
    cpu_set_t cores = {0};
    int threads = threads_on(&cores), status = 0;
    if (!CPU_EQUAL(&cores, &team_cores)) dismiss_team(), team_cores = cores; /* new threads inherit the caller's cores */
    if (rest.resting && omp_get_wtime() >= rest.until) rest.resting = 0;
    threads -= rest.resting;
    /* All or none: libgomp ends and restarts threads whenever a team changes size. */
    bool together = threads > 1 && workers(planned_cycles, threads) > 1;
    if (together) status = run_team(task, data, threads);
    atomic_flag_clear(&team_in_use);
    if (together) return status;
  }
  return task(0, &(TaskGroup){NULL, 1}, data);
}
