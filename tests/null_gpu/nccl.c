// NCCL between null devices. Small messages really travel, through FIFOs, since ranks send each other shapes
// and pickled objects. Of a large one only the size does. Reductions add nothing.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#define SMALL 16384
#define MOST_RANKS 8
#define INVALID_USAGE 5

extern long launches;

struct id { unsigned long value; char rest[120]; };
struct comm { unsigned long id; int rank, size, splits, fifos[MOST_RANKS][MOST_RANKS]; };
struct message { struct comm *comm; int peer; void *data; size_t size; };

// Within a group, receiving waits until all has been sent.
static __thread struct message deferred[1024];
static __thread int deferred_count, depth;

static size_t bytes(size_t count, int type) {
    static const int widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // by ncclDataType_t
    return count * widths[type];
}

static int fifo(struct comm *comm, int from, int to) {
    if (!comm->fifos[from][to]) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%lx-%d-%d", getenv("NULL_GPU_FIFOS"), comm->id, from, to);
        mkfifo(path, 0600);
        comm->fifos[from][to] = open(path, O_RDWR);
    }
    return comm->fifos[from][to];
}

static void send_to(struct message m) {
    int file = fifo(m.comm, m.comm->rank, m.peer);
    write(file, &m.size, sizeof m.size);
    if (m.size < SMALL) write(file, m.data, m.size);
}

static void read_whole(int file, void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = read(file, (char *)data + done, size - done);
        if (count > 0) done += count;
    }
}

static int receive(struct message m) {
    int file = fifo(m.comm, m.peer, m.comm->rank);
    size_t sent;
    read_whole(file, &sent, sizeof sent);
    if (sent != m.size) return INVALID_USAGE;  // real NCCL would hang, or corrupt memory
    if (m.size < SMALL) read_whole(file, m.data, m.size);
    return 0;
}

static int receive_or_defer(struct message m) {
    if (!depth) return receive(m);
    deferred[deferred_count++] = m;
    return 0;
}

int ncclGroupStart(void) { depth++; return 0; }
int ncclGroupEnd(void) {
    int error = 0;
    if (--depth) return 0;
    for (int index = 0; index < deferred_count && !error; index++) error = receive(deferred[index]);
    deferred_count = 0;
    return error;
}

int ncclGetUniqueId(struct id *id) { return getrandom(&id->value, sizeof id->value, 0) < 0; }
int ncclCommInitRank(struct comm **comm, int size, struct id id, int rank) {
    *comm = calloc(1, sizeof **comm);
    (*comm)->id = id.value, (*comm)->rank = rank, (*comm)->size = size;
    return 0;
}
int ncclCommInitRankConfig(struct comm **comm, int size, struct id id, int rank, void *config) {
    return ncclCommInitRank(comm, size, id, rank);
}
int ncclCommCount(struct comm *comm, int *size) { *size = comm->size; return 0; }
int ncclCommUserRank(struct comm *comm, int *rank) { *rank = comm->rank; return 0; }
int ncclCommGetAsyncError(struct comm *comm, int *error) { *error = 0; return 0; }

int ncclSend(void *data, size_t count, int type, int peer, struct comm *comm) {
    launches++;
    send_to((struct message){comm, peer, data, bytes(count, type)});
    return 0;
}
int ncclRecv(void *data, size_t count, int type, int peer, struct comm *comm) {
    launches++;
    return receive_or_defer((struct message){comm, peer, data, bytes(count, type)});
}
int ncclBroadcast(void *from, void *to, size_t count, int type, int root, struct comm *comm) {
    launches++;
    for (int peer = 0; comm->rank == root && peer < comm->size; peer++)
        send_to((struct message){comm, peer, from, bytes(count, type)});
    return receive_or_defer((struct message){comm, root, to, bytes(count, type)});
}
int ncclBcast(void *data, size_t count, int type, int root, struct comm *comm) {
    return ncclBroadcast(data, data, count, type, root, comm);
}
int ncclAllGather(void *from, char *to, size_t count, int type, struct comm *comm) {
    size_t size = bytes(count, type);
    int error = 0;
    launches++;
    for (int peer = 0; peer < comm->size; peer++) send_to((struct message){comm, peer, from, size});
    for (int peer = 0; peer < comm->size && !error; peer++)
        error = receive_or_defer((struct message){comm, peer, to + peer * size, size});
    return error;
}

// torch splits only a group that has all ranks, and gives each its new rank as the key.
int ncclCommSplit(struct comm *whole, int color, int key, struct comm **part, void *config) {
    struct id id = {whole->id * 31 + ++whole->splits};
    return ncclCommInitRank(part, whole->size, id, key);
}
