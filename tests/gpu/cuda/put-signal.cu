// NCCL's host API: ncclPutSignal fills every slot of the next rank, which checks them in a kernel
// that follows ncclWaitSignal in its stream, and answers with ncclSignal.

#include "rank.cuh"

constexpr int SLOTS = 32;
constexpr int SIGNAL = 0, CONTEXT = 0;
constexpr unsigned NO_FLAGS = 0;

__global__ void write_all(int sender, int round, uint8_t* outbox) {
  write(Message{sender, round, static_cast<int>(blockIdx.x)}, outbox);
}

__global__ void consume_all(int sender, int round, uint8_t* inbox, Tally tally) {
  consume(Message{sender, round, static_cast<int>(blockIdx.x)}, inbox, tally);
}

void wait_for_signals(const Rank& rank, int peer, int count) {
  ncclWaitSignalDesc_t signals{count, peer, SIGNAL, CONTEXT};
  CHECK(ncclWaitSignal(1, &signals, rank.comm, rank.stream));
}

// Outside a group NCCL finishes each put before it starts the next. In one, all are in flight.
void put_all(const Rank& rank, int round, const Window& outbox, const Window& inbox) {
  const bool grouped = round % 4 != 0;
  if (grouped) CHECK(ncclGroupStart());
  for (int slot = 0; slot < SLOTS; slot++) {
    const Message out{rank.ring.self, round, slot};
    CHECK(ncclPutSignal(outbox.bytes() + out.offset(), out.size(), ncclUint8, rank.ring.next(),
                        inbox.handle, out.offset(), SIGNAL, CONTEXT, NO_FLAGS, rank.comm,
                        rank.stream));
  }
  if (grouped) CHECK(ncclGroupEnd());
}

void exchange(const Rank& rank, int round, const Window& outbox, const Window& inbox) {
  const Ring ring = rank.ring;
  write_all<<<SLOTS, THREADS, 0, rank.stream>>>(ring.self, round, outbox.bytes());
  put_all(rank, round, outbox, inbox);
  wait_for_signals(rank, ring.previous(), SLOTS);
  consume_all<<<SLOTS, THREADS, 0, rank.stream>>>(ring.previous(), round, inbox.bytes(),
                                                  rank.tally);
  CHECK(ncclSignal(ring.previous(), SIGNAL, CONTEXT, NO_FLAGS, rank.comm, rank.stream));
  wait_for_signals(rank, ring.next(), 1);
  rank.wait();
}

int main(int argc, char** argv) {
  const int rounds = rounds_from(argc, argv);
  const Rank rank;
  // On tcp the plugin's copies are CUDA calls, which a kernel's first launch would hold up while
  // it waits for the stream. Asking for its attributes loads the kernel now.
  cudaFuncAttributes attributes;
  CHECK(cudaFuncGetAttributes(&attributes, consume_all));
  {
    const Window outbox(rank, SLOTS * SLOT_BYTES), inbox(rank, SLOTS * SLOT_BYTES);
    for (int round = 0; round < rounds; round++) exchange(rank, round, outbox, inbox);
    MPI_Barrier(MPI_COMM_WORLD);
  }
  rank.finish();
}
