// An all-to-all by each operation that GPU-driven GIN has, with weak signals alone.
//
// Each block has one way to move its messages and to tell that they are whole. A signal counts the
// messages of all peers, and a barrier ends each round.

#include "rank.cuh"

enum Way { PutWithSignal, FlushThenSignal, CounterThenValue, FlushThenBarrier, GetThenFlush };
// In NCCL 2.31, a get through EFA-GDA silently does nothing.
constexpr int WAYS = NCCL_VERSION_CODE >= NCCL_VERSION(2, 32, 0) ? GetThenFlush + 1 : GetThenFlush;
constexpr int CONTEXTS = 2;
constexpr ncclGinCounter_t COUNTER = 0;

struct Windows {
  ncclWindow_t outbox, inbox, values;
};

__device__ Message between(int from, int to, int ranks, int round, Way way) {
  return {from, round, (from * ranks + to) * WAYS + way};
}

template <typename Work>
__device__ void for_each_peer(Ring ring, Work work) {
  for (int step = 1; step < ring.size; step++) work((ring.self + step) % ring.size);
}

// One thread starts what this rank has to do for its messages with `peer`.
__device__ void start(const ncclGin& gin, Windows windows, int peer, Message out, Message in, Way way) {
  const ncclTeam world = ncclTeamWorld(gin.comm);
  const ncclGin_WeakSignalInc signal{static_cast<ncclGinSignal_t>(way)};
  auto put = [&](auto there, auto here) {
    gin.put(world, peer, windows.inbox, out.offset(), windows.outbox, out.offset(), out.size(), there, here);
  };
  switch (way) {
    case PutWithSignal: return put(signal, ncclGin_None{});
    case FlushThenSignal:
      put(ncclGin_None{}, ncclGin_None{});
      gin.flush(ncclCoopThread());
      return gin.signal(world, peer, signal);
    case CounterThenValue:
      gin.resetCounter(COUNTER);
      put(ncclGin_None{}, ncclGin_WeakCounterInc{COUNTER});
      gin.waitCounter(ncclCoopThread(), COUNTER, 1);
      return gin.putValue(world, peer, windows.values, out.sender * sizeof(uint64_t), out.draw(Message::Amount), signal);
    case FlushThenBarrier: return put(ncclGin_None{}, ncclGin_None{});
    case GetThenFlush:
      return gin.get(world, peer, windows.outbox, in.offset(), windows.inbox, in.offset(), in.size());
  }
}

__global__ void __launch_bounds__(THREADS)
    exchange(ncclDevComm comm, Ring ring, Windows windows, int rounds, Tally tally) {
  const Way way = static_cast<Way>(blockIdx.x);
  const ncclGin gin(comm, way % comm.ginContextCount);
  ncclGinBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), gin, ncclTeamTagWorld(), way);
  auto meet = [&] {
    gin.flush(ncclCoopCta());
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel, ncclGinFenceLevel::None);
  };
  auto bytes = [](ncclWindow_t window) { return static_cast<uint8_t*>(ncclGetLocalPointer(window, 0)); };

  for (int round = 0; round < rounds; round++) {
    auto out = [&](int peer) { return between(ring.self, peer, ring.size, round, way); };
    auto in = [&](int peer) { return between(peer, ring.self, ring.size, round, way); };
    for_each_peer(ring, [&](int peer) { write(out(peer), bytes(windows.outbox)); });
    meet();
    if (threadIdx.x == 0) {
      for_each_peer(ring, [&](int peer) { start(gin, windows, peer, out(peer), in(peer), way); });
    }
    if (way >= FlushThenBarrier) {
      meet();
    } else if (threadIdx.x == 0) {
      const uint64_t all = (round + 1) * (ring.size - 1);
      auto read = [&] { const uint64_t now = gin.readSignal(way); return now < all ? 0 : now; };
      await(read, 0, all, in(ring.previous()), way, tally);
    }
    for_each_peer(ring, [&](int peer) {
      if (way == CounterThenValue && threadIdx.x == 0) {
        const uint64_t found = reinterpret_cast<volatile uint64_t*>(bytes(windows.values))[peer];
        const uint64_t expected = in(peer).draw(Message::Amount);
        if (found != expected) tally.report(Problem::WrongByte, in(peer), -1, found, expected);
      }
      consume(in(peer), bytes(windows.inbox), tally);
    });
    // The outbox is written again only when its puts have ended.
    gin.flush(ncclCoopCta());
  }
  meet();
  gin.flush(ncclCoopCta());
}

int main(int argc, char** argv) {
  const int rounds = rounds_from(argc, argv);
  const Rank rank;
  {
    const size_t size = rank.ring.size * rank.ring.size * WAYS * SLOT_BYTES;
    const Window outbox(rank, size), inbox(rank, size), values(rank, NCCL_WIN_REQUIRED_ALIGNMENT);
    ncclDevCommRequirements needs = weak_requirements(FlushThenBarrier);
    needs.ginContextCount = CONTEXTS;
    needs.ginCounterCount = COUNTER + 1;
    needs.worldGinBarrierCount = WAYS;
    const ncclDevComm comm = rank.create_device_comm(needs);
    const Windows windows{outbox.handle, inbox.handle, values.handle};
    exchange<<<WAYS, THREADS, 0, rank.stream>>>(comm, rank.ring, windows, rounds, rank.tally);
    rank.wait();
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(ncclDevCommDestroy(rank.comm, &comm));
  }
  rank.finish();
}
