/* A wire over the MPI that mpi4py has loaded. A handle is an int or a pointer, by the library, and a word holds either. */
#include <sched.h>
#include <time.h>

#include "exchange.h"

enum { SEND, RECEIVE, TEST, COMMUNICATOR, BYTE, TAG = 0, POLL_NANOSECONDS = 500000 };
#define SPIN_SECONDS 0.01
typedef int (*Post)(void *data, int count, int64_t type, int peer, int tag, int64_t communicator, int64_t *request);
typedef int (*Test)(int64_t *request, int *done, void *status);

static int post(Exchange *e, bool sending, int peer, void *data, int64_t bytes, int64_t *request) {
  const int64_t *words = e->wire.words;
  if (((Post)words[sending ? SEND : RECEIVE])(data, bytes, words[BYTE], peer, TAG, words[COMMUNICATOR], request))
    return e->faults[peer] = LOST;
  return 0;
}

/* MPI has no wait with a time limit, and moves large messages only from within its own calls. */
static int wait_for(Exchange *e, int64_t request, double seconds) {
  for (double start = 0, waited;;) {
    int64_t status[8];
    int done = 0;
    pthread_mutex_lock(&e->mutex);
    int failed = ((Test)e->wire.words[TEST])(&request, &done, status);
    pthread_mutex_unlock(&e->mutex);
    if (failed || done) return failed ? LOST : 0;
    if (!start) start = fmm_now();
    if ((waited = fmm_now() - start) > seconds) return STALLED;
    if (e->urgent && waited < SPIN_SECONDS) sched_yield();
    else if (nanosleep(&(struct timespec){0, POLL_NANOSECONDS}, NULL), e->watched ? e->outcome : fmm_interrupted(e)) return INTERRUPTED;
  }
}

const Wire fmm_mpi_wire = {post, wait_for};
