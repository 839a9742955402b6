// Each round allocates a window, registers it, moves messages through it by GIN, deregisters it
// and frees it. Sizes vary and addresses come back, so a stale registration would misplace data.

#include <filesystem>
#include <iterator>

#include "rank.cuh"

constexpr int SLOTS = 8;
constexpr size_t BOX_BYTES = SLOTS * SLOT_BYTES;

// The window starts with the outbox, and has the inbox at `inbox_offset`.
__global__ void __launch_bounds__(THREADS)
    exchange(ncclDevComm comm, Ring ring, ncclWindow_t window, size_t inbox_offset, int round,
             Tally tally) {
  const int slot = blockIdx.x;
  const ncclGinSignal_t signal = slot;
  const ncclGin gin(comm, slot % comm.ginContextCount);
  const Message out{ring.self, round, slot}, in{ring.previous(), round, slot};
  auto* memory = static_cast<uint8_t*>(ncclGetLocalPointer(window, 0));

  write(out, memory);
  if (threadIdx.x == 0) {
    gin.put(ncclTeamWorld(comm), ring.next(), window, inbox_offset + out.offset(), window,
            out.offset(), out.size(), ncclGin_StrongSignalInc{signal});
    await([&] { return gin.readSignal(signal); }, round, round + 1, in, signal, tally);
  }
  consume(in, memory + inbox_offset, tally);
  gin.flush(ncclCoopCta());
}

long open_files() {
  using Folder = std::filesystem::directory_iterator;
  return std::distance(Folder("/proc/self/fd"), Folder());
}

int main(int argc, char** argv) {
  const int rounds = rounds_from(argc, argv);
  const Rank rank;
  const ncclDevComm comm = rank.create_device_comm(requirements(SLOTS));
  long files_at_first = 0;
  for (int round = 0; round < rounds; round++) {
    if (round == 1) files_at_first = open_files();
    const size_t inbox_offset = BOX_BYTES + round % 5 * SLOT_BYTES;
    const Window window(rank, inbox_offset + BOX_BYTES);
    exchange<<<SLOTS, THREADS, 0, rank.stream>>>(comm, rank.ring, window.handle, inbox_offset,
                                                 round, rank.tally);
    rank.wait();
  }
  // A DMA-BUF that stays open keeps its memory alive. A few files may come with late connections.
  if (const long more = open_files() - files_at_first; rounds > 1 && more > 8 + rounds / 4) {
    fail("rank %d has %ld more open files after %d rounds", rank.ring.self, more, rounds);
  }
  MPI_Barrier(MPI_COMM_WORLD);
  CHECK(ncclDevCommDestroy(rank.comm, &comm));
  rank.finish();
}
