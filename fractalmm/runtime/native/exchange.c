#include "exchange.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_ENCLOSED = 64 << 10, ALL_ENCLOSED = 2 << 20, KEPT_WORKSPACE = 64 << 20, ENVELOPES = -1 };
enum { LARGEST_MESSAGE = 1 << 30 }; /* before MPI 4, a count is an int */
#define LEAST_SECONDS 0.001
#define SIGNAL_NANOSECONDS 50000000
#define EACH_PEER(e, peer) for (int peer = (e->rank + 1) % e->size; peer != e->rank; peer = (peer + 1) % e->size)

static void lock(Exchange *e) { pthread_mutex_lock(&e->mutex); }
static void unlock(Exchange *e) { pthread_mutex_unlock(&e->mutex); }
static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

double fmm_now(void) {
  struct timespec now;
  return clock_gettime(CLOCK_MONOTONIC, &now), now.tv_sec + 1e-9 * now.tv_nsec;
}

static void add(Exchange *e, Queue *q, int64_t chunk, int peer, const char *data, int64_t bytes) {
  lock(e);
  for (int64_t at = 0; at < bytes && !e->outcome; at += LARGEST_MESSAGE) {
    Message *items = q->count < q->room ? q->items : realloc(q->items, (q->room = 2 * q->count + 16) * sizeof *items);
    if (!items) e->outcome = INTERRUPTED;
    else (q->items = items)[q->count++] = (Message){peer, (char *)data + at, least(bytes - at, LARGEST_MESSAGE), chunk};
  }
  unlock(e);
}

/* Receives go first, since their notices to the peers would otherwise queue behind the data. */
static void post(Exchange *e, int most) {
  lock(e);
  for (Queue *q = &e->receives; q <= &e->sends; q++)
    for (bool sending = q == &e->sends; q->posted < least(q->count, most) && !e->outcome; q->posted++) {
      Message *m = &q->items[q->posted];
      if (m->bytes && e->wire.post(e, sending, m->peer, m->data, m->bytes, &m->request)) e->outcome = INTERRUPTED;
      if (m->bytes && sending) e->messages++, e->bytes += m->bytes;
    }
  pthread_cond_broadcast(&e->changed), unlock(e);
}

/* The next chunk's messages. It goes on past a missing peer, to name them all. The caller holds the lock. */
static void complete(Exchange *e, Queue *q) {
  double deadline = fmm_now() + e->seconds;
  int next = q->done, outcome = 0;
  for (; next < q->posted && q->items[next].chunk == q->items[q->done].chunk && outcome != INTERRUPTED; next++) {
    Message m = q->items[next];
    if (!m.bytes) continue;
    double left = deadline - fmm_now();
    unlock(e);
    int state = e->wire.wait(e, m.request, left > LEAST_SECONDS ? left : LEAST_SECONDS);
    lock(e);
    if (state) outcome = state, e->faults[m.peer] = state == INTERRUPTED ? 0 : state;
  }
  if (outcome) e->outcome = outcome;
  else q->done = next;
  pthread_cond_broadcast(&e->changed);
}

/* It sees the messages through while the caller computes, which is what makes MPI move data. */
static void *watch(void *exchange) {
  Exchange *e = exchange;
  for (lock(e); !e->outcome && !e->ending;) {
    Queue *q = e->receives.done < e->receives.posted ? &e->receives : &e->sends;
    if (q->done < q->posted) complete(e, q);
    else pthread_cond_wait(&e->changed, &e->mutex);
  }
  return unlock(e), NULL;
}

static void wait_for_watcher(Exchange *e) {
  struct timespec until;
  clock_gettime(CLOCK_REALTIME, &until), until.tv_nsec += SIGNAL_NANOSECONDS;
  until.tv_sec += until.tv_nsec / 1000000000, until.tv_nsec %= 1000000000;
  if (!pthread_cond_timedwait(&e->changed, &e->mutex, &until)) return;
  unlock(e);
  if (fmm_interrupted(e)) e->outcome = INTERRUPTED;
  lock(e);
}

/* Gives the first chunk that is not complete. */
static int64_t await(Exchange *e, Queue *q, int64_t chunk) {
  lock(e), e->urgent = true;
  while (!e->outcome && q->done < q->posted && q->items[q->done].chunk <= chunk)
    e->watched ? wait_for_watcher(e) : complete(e, q);
  int64_t next = q->done < q->posted ? q->items[q->done].chunk : q->done ? q->items[q->done - 1].chunk + 1 : 0;
  return e->urgent = false, unlock(e), next;
}

/* Each peer's data goes in its envelope if all of it fits. The first messages of a queue are the envelopes. */
static void enclose(Exchange *e) {
  Message *data = e->sends.items + e->size - 1, *end = e->sends.items + e->sends.count;
  int64_t wanted[e->size];
  EACH_PEER(e, peer) wanted[peer] = sizeof(Header), *(Header *)e->peers[peer].out = e->header;
  for (Message *m = data; m < end; m++) wanted[m->peer] += m->bytes;
  for (Message *m = data; m < end; m++) {
    Header *header = (Header *)e->peers[m->peer].out;
    if (wanted[m->peer] > e->envelope) continue;
    memcpy((char *)(header + 1) + header->enclosed, m->data, m->bytes);
    header->enclosed += m->bytes, m->bytes = 0;
  }
  for (Message *m = e->sends.items; m < data; m++) m->bytes = sizeof(Header) + ((Header *)m->data)->enclosed;
}

static void unpack(Exchange *e) {
  for (Message *m = e->receives.items + e->receives.posted; m < e->receives.items + e->receives.count; m++) {
    Peer *peer = &e->peers[m->peer];
    const Header *header = (Header *)peer->in;
    if (m->bytes > header->enclosed - peer->unpacked) continue;
    memcpy(m->data, (char *)(header + 1) + peer->unpacked, m->bytes);
    peer->unpacked += m->bytes, m->bytes = 0;
  }
}

/* The ranks use rank 0's chunks, unless one of them wants none. */
static void agree(Exchange *e) {
  if (e->agreed || e->outcome) return;
  e->agreed = true;
  enclose(e), post(e, e->size - 1), await(e, &e->receives, ENVELOPES);
  bool same = true;
  EACH_PEER(e, peer) {
    const Header *header = (Header *)e->peers[peer].in;
    same &= header->facts == e->header.facts && header->m == e->header.m;
    if (e->header.chunk_rows && (peer == 0 || !header->chunk_rows)) e->header.chunk_rows = header->chunk_rows;
  }
  if (!same) await(e, &e->sends, ENVELOPES);
  if (!same && !e->outcome) e->outcome = DISAGREED;
}

static void flush(Exchange *e) {
  agree(e);
  if (!e->sent_at) e->sent_at = fmm_now();
  if (!e->outcome) unpack(e), post(e, INT32_MAX);
}

static void report(Exchange *e) { e->transport.status = e->outcome; }

static void start(fractalmm_transport *self, int64_t chunk, void *pieces, int64_t stride, int64_t bytes) {
  Exchange *e = (Exchange *)self;
  EACH_PEER(e, peer) {
    add(e, &e->receives, chunk, peer, (char *)pieces + peer * stride, bytes);
    add(e, &e->sends, chunk, peer, (char *)pieces + e->rank * stride, bytes);
  }
  report(e);
}

static void swap(fractalmm_transport *self, int64_t chunk, int64_t to, const void *data, int64_t bytes, int64_t from,
                 void *into, int64_t room) {
  Exchange *e = (Exchange *)self;
  add(e, &e->receives, chunk, from, into, room), add(e, &e->sends, chunk, to, data, bytes), report(e);
}

static void overlap(fractalmm_transport *self) {
  Exchange *e = (Exchange *)self;
  flush(e), lock(e);
  if (e->allows_threads && !e->watched && !e->outcome) e->watched = !pthread_create(&e->watcher, NULL, watch, e);
  unlock(e), report(e);
}

/* Sends are left for the end of the call. Kernels do not write again to what they have sent. */
static void wait_for(fractalmm_transport *self, int64_t chunk) {
  Exchange *e = (Exchange *)self;
  flush(e);
  int64_t arrived = await(e, &e->receives, chunk);
  if (arrived > self->arrived) self->arrived = arrived;
  e->waited = fmm_now() - e->sent_at, report(e);
}

static void begin(Exchange *e, Header header, double seconds) {
  e->header = header, e->seconds = seconds, e->agreed = e->ending = false, e->outcome = 0, e->sent_at = e->waited = 0;
  for (Queue *q = &e->receives; q <= &e->sends; q++) q->count = q->posted = q->done = 0;
  EACH_PEER(e, peer) {
    e->peers[peer].unpacked = 0;
    add(e, &e->receives, ENVELOPES, peer, e->peers[peer].in, e->envelope);
    add(e, &e->sends, ENVELOPES, peer, e->peers[peer].out, e->envelope);
  }
}

/* An interrupted call leaves the watcher behind, as that may be in a long wait. */
static void end(Exchange *e) {
  flush(e), await(e, &e->receives, INT64_MAX), await(e, &e->sends, INT64_MAX);
  if (!e->watched) return;
  lock(e), e->ending = true, pthread_cond_broadcast(&e->changed), unlock(e);
  if (e->outcome == INTERRUPTED) pthread_detach(e->watcher);
  else pthread_join(e->watcher, NULL), e->watched = false;
}

void fmm_gather_bytes(Exchange *e, uint64_t facts, double seconds, const Array *pieces) {
  begin(e, (Header){facts}, seconds);
  start(&e->transport, 0, pieces->data, pieces->bytes / e->size, pieces->bytes / e->size);
  end(e);
}

static void resize_workspace(Exchange *e, int64_t bytes) {
  free(e->workspace.data);
  e->workspace = (Array){bytes ? malloc(bytes) : NULL, bytes, ON_CPU, true};
  if (!e->workspace.data) e->workspace.bytes = 0;
}

int fmm_run_together(Exchange *e, Header header, double seconds, RunOnRank run, void *context) {
  bool may_overlap = header.chunk_rows;
  if (header.chunk_rows == DECLINED) header.chunk_rows = 0;
  begin(e, header, seconds);
  if (may_overlap) agree(e);
  int status = e->outcome ? 0 : run(context, e->rank, e->header.chunk_rows, &e->transport);
  if (status && !e->outcome && !e->agreed) return status;
  if (status && !e->outcome) e->outcome = INTERRUPTED;
  return end(e), 0;
}

typedef struct { const Kernel *kernel; Call call; const Array *workspace; } Entering;
static int enter(void *context, int64_t rank, int64_t chunk_rows, fractalmm_transport *transport) {
  Entering *own = context;
  own->call.chunk_rows = chunk_rows, own->call.transport = transport;
  return fmm_enter(own->kernel, &own->call, own->workspace, NULL);
}

int fmm_enter_together(Exchange *e, const Entry *entry, Call call, const Array *workspace, double seconds) {
  const Kernel *kernel = &entry->kernel;
  int64_t size = workspace ? 0 : fmm_workspace_size(kernel, &call);
  if (size > e->workspace.bytes) resize_workspace(e, size);
  if (size > e->workspace.bytes) return fmm_fail(NO_MEMORY, "there is no memory for the kernel's workspace");
  Header header = {entry->facts, call.m, call.chunk_rows};
  if (call.chunk_rows == DECLINED) call.chunk_rows = 0;
  int status = header.chunk_rows ? fmm_check(kernel->signature, kernel->device, &call, kernel->signature->count) : 0;
  Entering own = {kernel, call, workspace ? workspace : &e->workspace};
  if (!status) status = fmm_run_together(e, header, seconds, enter, &own);
  if (e->outcome <= DISAGREED && e->workspace.bytes > KEPT_WORKSPACE) resize_workspace(e, 0);
  return status;
}

Exchange *fmm_new_exchange(Wire wire, int rank, int size, bool allows_threads) {
  int64_t envelope = sizeof(Header) + (least(MOST_ENCLOSED, ALL_ENCLOSED / size) & -8);
  Exchange *e = calloc(1, sizeof *e + size * (sizeof(Peer) + 2 * envelope + 1));
  if (!e) return NULL;
  *e = (Exchange){{start, overlap, wait_for, .swap = swap}, wire, rank, size, allows_threads, .envelope = envelope,
                  .peers = (Peer *)(e + 1), .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
  char *next = (char *)(e->peers + size);
  for (int peer = 0; peer < size; peer++, next += 2 * envelope) e->peers[peer] = (Peer){next, next + envelope};
  return e->faults = next, e;
}

void fmm_free_exchange(Exchange *e) {
  if (!e->watched) free(e->receives.items), free(e->sends.items), free(e->workspace.data), free(e);
}
