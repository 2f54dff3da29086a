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
#define MOST_CREDIT 0.05       /* seconds */
#define MOST_DEBT 0.002
#define REST_PER_DEBT 20
#define LONGEST_REST 0.5

typedef struct { void *barrier; int32_t tasks; } TaskGroup; /* TVMParallelGroupEnv */
typedef int (*Task)(int task, TaskGroup *group, void *data);
typedef struct { _Alignas(64) atomic_int next; int end; } Share;

static atomic_int thread_limit;
static atomic_flag team_in_use = ATOMIC_FLAG_INIT; /* it also guards the next two */
static double credit;                              /* seconds that the team has lately saved over one thread */
static double resting_until;
static bool main_team_is_lost;
static _Thread_local int64_t planned_tasks, planned_cycles;
static _Thread_local cpu_set_t team_cores;

/* For a process that was forked, before it loaded this library, from one that may have had an OpenMP team. */
void fmm_main_team_is_lost(void) { main_team_is_lost = true; }
static bool team_is_lost(void) { return main_team_is_lost && syscall(SYS_gettid) == getpid(); }

/* libgomp waits for ever on threads that fork did not copy, so they are dismissed first. It hires new ones itself. */
static void dismiss_team(void) { if (!team_is_lost()) omp_pause_resource_all(omp_pause_soft); }
static void after_fork(void) { atomic_flag_clear(&team_in_use); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(dismiss_team, NULL, after_fork); }

static int threads_on(cpu_set_t *cores) {
  bool known = sched_getaffinity(0, sizeof *cores, cores) == 0 && !omp_get_proc_bind();
  int count = known ? CPU_COUNT(cores) : omp_get_num_procs(), wanted = omp_get_max_threads();
  return thread_limit ? thread_limit : wanted < count ? wanted : count;
}

void fmm_set_num_threads(int threads) { thread_limit = threads; }
int fmm_get_num_threads(void) { return threads_on(&(cpu_set_t){0}); }

int fmm_plan(int64_t tasks, int64_t cycles) {
  planned_tasks = tasks, planned_cycles = cycles;
  return 0;
}

/* Each thread takes neighbouring tasks, which keeps its reads in one stream, and then helps the others. */
static int run_team(Task task, void *data, int threads) {
  TaskGroup group = {NULL, planned_tasks};
  Share shares[threads];
  for (int t = 0; t < threads; t++) shares[t] = (Share){planned_tasks * t / threads, planned_tasks * (t + 1) / threads};
  atomic_int status = 0;
  double start = omp_get_wtime(), alone = 0;
#pragma omp parallel num_threads(threads)
  {
    int self = omp_get_thread_num(), done = 0;
    double began = omp_get_wtime();
    for (int turn = 0; turn < threads; turn++) {
      Share *share = &shares[(self + turn) % threads];
      for (int next; share->next < share->end && (next = share->next++) < share->end; done++)
        if (task(next, &group, data)) status = -1;
    }
    if (self == 0 && done) alone = (omp_get_wtime() - began) / done * group.tasks;
  }
  /* A team waits for every member, even one whose core another process has taken. When that costs time, it rests. */
  double end = omp_get_wtime();
  credit += alone - (end - start);
  if (credit > MOST_CREDIT) credit = MOST_CREDIT;
  if (credit < -MOST_DEBT) {
    resting_until = end + (-credit * REST_PER_DEBT < LONGEST_REST ? -credit * REST_PER_DEBT : LONGEST_REST);
    credit = 0;
  }
  return status;
}

int fmm_launch(Task task, void *data, int unused) {
  int64_t threads = planned_cycles / CYCLES_PER_THREAD < planned_tasks ? planned_cycles / CYCLES_PER_THREAD : planned_tasks;
  if (threads > 1 && thread_limit != 1 && !team_is_lost() && !atomic_flag_test_and_set(&team_in_use)) {
    cpu_set_t cores = {0};
    int allowed = threads_on(&cores), status = 0;
    if (!CPU_EQUAL(&cores, &team_cores)) dismiss_team(), team_cores = cores; /* new threads inherit the caller's cores */
    /* All or none: libgomp ends and restarts threads whenever a team changes size. */
    bool together = allowed > 1 && omp_get_wtime() >= resting_until;
    if (together) status = run_team(task, data, allowed);
    atomic_flag_clear(&team_in_use);
    if (together) return status;
  }
  return task(0, &(TaskGroup){NULL, 1}, data);
}
