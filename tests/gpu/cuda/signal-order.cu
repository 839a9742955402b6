// A kernel checks that data is whole when its signal shows.
//
// Ranks that share a GPU take turns on it, so a round trip is slow. Each round therefore has a
// message in flight in every slot, and each slot has a block that polls its signal.

#include "rank.cuh"

constexpr int SLOTS = 128;
constexpr int MAX_PIECES = 4;

struct Windows {
  ncclWindow_t outbox, inbox, words;
};

// One slot's signal. The slots cover the four kinds: by index or by address, adding 1 or more.
// NCCL resets the former by noting its value, and the latter by storing 0 behind the plugin's back.
struct Signal {
  const ncclGin& gin;
  ncclWindow_t words;
  int slot;

  __device__ bool by_address() const { return slot & 1; }
  __device__ bool adds_one() const { return slot & 2; }
  __device__ ncclGinSignal_t index() const { return slot; }
  __device__ size_t offset() const { return slot * sizeof(uint64_t); }

  // A large amount changes both halves of the word, so that a torn write shows.
  __device__ uint64_t amount(Message message) const {
    return adds_one() ? 1 : message.draw(Message::Amount) >> 16 | 1;
  }

  __device__ uint64_t read() const {
    return by_address() ? gin.readSignal(words, offset()) : gin.readSignal(index());
  }

  __device__ void reset() const {
    by_address() ? gin.resetSignal(words, offset()) : gin.resetSignal(index());
  }

  // Each kind is a type of its own, which `post` is called with.
  template <typename Post>
  __device__ void raise(Message message, Post post) const {
    if (by_address()) {
      adds_one() ? post(ncclGin_StrongVASignalInc{words, offset()})
                 : post(ncclGin_StrongVASignalAdd{words, offset(), amount(message)});
    } else {
      adds_one() ? post(ncclGin_StrongSignalInc{index()})
                 : post(ncclGin_StrongSignalAdd{index(), amount(message)});
    }
  }
};

// Sends a message as several puts. The signal rides on the last of them, or follows alone. Each put
// takes most of what is left, so that the small last one could easily overtake the others.
__device__ void send(Message message, int peer, Windows windows, Signal signal) {
  const ncclGin& gin = signal.gin;
  const ncclTeam world = ncclTeamWorld(gin.comm);
  size_t offset = message.offset(), left = message.size();
  auto put = [&](size_t bytes, auto action) {
    gin.put(world, peer, windows.inbox, offset, windows.outbox, offset, bytes, action);
    offset += bytes;
    left -= bytes;
  };
  for (int more = message.draw(Message::Pieces) % MAX_PIECES; more > 0 && left > 1; more--) {
    put(left * 7 / 8, ncclGin_None{});
  }
  if (message.draw(Message::LoneSignal) % 3 == 0) {
    put(left, ncclGin_None{});
    signal.raise(message, [&](auto action) { gin.signal(world, peer, action); });
  } else {
    signal.raise(message, [&](auto action) { put(left, action); });
  }
}

__global__ void __launch_bounds__(THREADS)
    exchange(ncclDevComm comm, Ring ring, Windows windows, int rounds, Tally tally) {
  const int slot = blockIdx.x;
  const ncclGin gin(comm, slot / 4 % comm.ginContextCount);
  const Signal signal{gin, windows.words, slot};
  // Counts the messages that the next rank is done with.
  const ncclGinSignal_t receipts = SLOTS + slot;
  uint64_t value = 0;

  for (int round = 0; round < rounds; round++) {
    const Message out{ring.self, round, slot}, in{ring.previous(), round, slot};
    write(out, static_cast<uint8_t*>(ncclGetLocalPointer(windows.outbox, 0)));
    if (threadIdx.x == 0) {
      send(out, ring.next(), windows, signal);
      await([&] { return signal.read(); }, value, value + signal.amount(in), in, slot, tally);
      value += signal.amount(in);
    }
    consume(in, static_cast<uint8_t*>(ncclGetLocalPointer(windows.inbox, 0)), tally);
    if (threadIdx.x == 0) {
      if (in.draw(Message::Reset) % 3 == 0) {
        signal.reset();
        value = 0;
      }
      gin.signal(ncclTeamWorld(comm), ring.previous(), ncclGin_StrongSignalInc{receipts});
      await([&] { return gin.readSignal(receipts); }, round, round + 1, out, receipts, tally);
    }
    gin.flush(ncclCoopCta());
  }
}

int main(int argc, char** argv) {
  const int rounds = rounds_from(argc, argv);
  const Rank rank;
  {
    const Window outbox(rank, SLOTS * SLOT_BYTES), inbox(rank, SLOTS * SLOT_BYTES);
    const Window words(rank, NCCL_WIN_REQUIRED_ALIGNMENT, NCCL_WIN_STRICT_ORDERING);
    const ncclDevComm comm = rank.create_device_comm(requirements(2 * SLOTS));
    const Windows windows{outbox.handle, inbox.handle, words.handle};
    exchange<<<SLOTS, THREADS, 0, rank.stream>>>(comm, rank.ring, windows, rounds, rank.tally);
    rank.wait();
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(ncclDevCommDestroy(rank.comm, &comm));
  }
  rank.finish();
}
