// Rank 0 waits in ncclWaitSignal for a peer that is late, and meanwhile makes a call that waits for
// the whole GPU. A plugin that applies signals by CUDA calls hangs here, behind that call.

#include "rank.cuh"

constexpr int SIGNAL = 0, CONTEXT = 0;
constexpr unsigned NO_FLAGS = 0;
// The last round has no such call. It is for CUDA_DEVICE_MAX_CONNECTIONS=1, under which all can hang.
enum Round { FirstLaunch, Free, Nothing, ROUNDS };

__global__ void write_one(Message message, uint8_t* outbox) { write(message, outbox); }

__global__ void consume_one(Message message, uint8_t* inbox, Tally tally) {
  consume(message, inbox, tally);
}

void send_late(const Rank& rank, Message message, const Window& outbox, const Window& inbox) {
  write_one<<<1, THREADS, 0, rank.stream>>>(message, outbox.bytes());
  std::this_thread::sleep_for(std::chrono::seconds(1));
  CHECK(ncclPutSignal(outbox.bytes() + message.offset(), message.size(), ncclUint8, 0, inbox.handle,
                      message.offset(), SIGNAL, CONTEXT, NO_FLAGS, rank.comm, rank.stream));
}

void receive(const Rank& rank, Message message, const Window& inbox) {
  void* spare = nullptr;
  if (message.round == Free) CHECK(cudaMalloc(&spare, 64 << 20));
  ncclWaitSignalDesc_t signal{1, message.sender, SIGNAL, CONTEXT};
  CHECK(ncclWaitSignal(1, &signal, rank.comm, rank.stream));
  if (spare) CHECK(cudaFree(spare));
  consume_one<<<1, THREADS, 0, rank.stream>>>(message, inbox.bytes(), rank.tally);
}

int main() {
  const Rank rank;
  if (rank.ring.size != 2) fail("it takes two ranks, not %d", rank.ring.size);
  {
    const Window outbox(rank, SLOT_BYTES), inbox(rank, SLOT_BYTES);
    static std::atomic<int> round;
    std::thread([] {
      std::this_thread::sleep_for(std::chrono::seconds(int{PATIENCE_SECONDS}));
      if (round < ROUNDS) fail("round %d has hung", round.load());
    }).detach();
    for (; round < ROUNDS; round++) {
      const Message message{1, round, 0};
      rank.ring.self == 0 ? receive(rank, message, inbox) : send_late(rank, message, outbox, inbox);
      rank.wait();
      MPI_Barrier(MPI_COMM_WORLD);
    }
  }
  rank.finish();
}
