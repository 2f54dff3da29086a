/* The transport of the calls from Python: messages between pairs of ranks, so that a missing rank can be named.

   Each call's first message to each peer is an envelope. It says what the ranks must agree on, and encloses the first
   data if that is small. Nothing else is sent, and nothing is unpacked, until every envelope has come and agrees. */
#include <pthread.h>

#include "cache.h"

enum { DISAGREED = 1, STALLED, LOST, INTERRUPTED }; /* how a call or a message ends, if not well */
/* A proposal of no chunks, where other ranks may want some. They cannot start until they hear it, so it is sent first. */
enum { DECLINED = -1 };

typedef struct Exchange Exchange;
/* Messages between two ranks match in order, and may be shorter than the room for them. */
typedef struct {
  int (*post)(Exchange *exchange, bool sending, int peer, void *data, int64_t bytes, int64_t *request);
  int (*wait)(Exchange *exchange, int64_t request, double seconds);
  int64_t words[5]; /* its own */
} Wire;

typedef struct { uint64_t facts; int64_t m, chunk_rows, enclosed; } Header;
typedef struct { int peer; char *data; int64_t bytes, chunk, request; } Message;
typedef struct { Message *items; int room, count, posted, done; } Queue;
typedef struct { char *in, *out; int64_t unpacked; } Peer;

struct Exchange {
  fractalmm_transport transport;
  Wire wire;
  int rank, size;
  bool allows_threads, in_use;
  int64_t envelope, messages, bytes; /* the size of one; and all that this rank has sent */
  Peer *peers;
  char *faults; /* for each rank: 0, STALLED or LOST */
  Array workspace;
  void *error; /* the exception that interrupted it */

  Header header; /* from here on, the call's */
  double seconds, sent_at, waited;
  Queue receives, sends;
  bool agreed, watched, ending;
  _Atomic bool urgent;
  _Atomic int outcome;
  pthread_t watcher;
  pthread_mutex_t mutex; /* for the queues and the wire's own calls, since the watcher shares them */
  pthread_cond_t changed;
};

double fmm_now(void);
Exchange *fmm_new_exchange(Wire wire, int rank, int size, bool allows_threads);
void fmm_free_exchange(Exchange *exchange);
/* A call's ending is its `outcome`. After any but 0 and DISAGREED, its arrays may yet be written, and so may the exchange. */
void fmm_gather_bytes(Exchange *exchange, uint64_t facts, double seconds, const Array *pieces);
/* The header's `chunk_rows` is this rank's proposal. A status other than 0 means that nothing has been sent. */
int fmm_run_together(Exchange *exchange, Header header, double seconds, RunOnRank run, void *context);
int fmm_enter_together(Exchange *exchange, const Entry *entry, Call call, const Array *workspace, double seconds);

/* mpi.c. Its words are the addresses of MPI_Isend, MPI_Irecv and MPI_Test, and the handles of a communicator and MPI_BYTE. */
extern const Wire fmm_mpi_wire;
/* python_wire.c. Its first word is an object with the methods `post` and `wait`. */
extern const Wire fmm_python_wire;
bool fmm_interrupted(Exchange *exchange);
