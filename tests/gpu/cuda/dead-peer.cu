// The last rank kills itself while the others' kernels write to it and wait for its signal. Each of
// them must get an error from NCCL, and must then be able to abort.

#include <csignal>

#include "rank.cuh"

using Clock = std::chrono::steady_clock;
constexpr ncclGinSignal_t SIGNAL = 0;
constexpr uint64_t PATIENCE_CYCLES = 8'000'000'000;

__global__ void signal_and_wait(ncclDevComm comm, int to, uint64_t least) {
  const ncclGin gin(comm, 0);
  gin.signal(ncclTeamWorld(comm), to, ncclGin_WeakSignalInc{SIGNAL});
  gin.flush(ncclCoopThread());
  // NCCL's abort does not end the waits of an application's kernels, so this one has a limit. The flush
  // needs none, since the plugin ends it.
  gin.waitSignal(ncclCoopThread(), SIGNAL, least, 64, cuda::memory_order_acquire, PATIENCE_CYCLES);
}

int main() {
  const Rank rank;
  const int last = rank.ring.size - 1;
  const ncclDevComm comm = rank.create_device_comm(weak_requirements(1));
  signal_and_wait<<<1, 1, 0, rank.stream>>>(comm, rank.ring.next(), 1);
  rank.wait();
  // From here on, MPI does not mind a rank's death.
  MPI_Finalize();
  if (rank.ring.self == last) std::raise(SIGKILL);

  const auto start = Clock::now();
  auto seconds = [&] { return std::chrono::duration<double>(Clock::now() - start).count(); };
  std::this_thread::sleep_for(std::chrono::seconds(1));
  signal_and_wait<<<1, 1, 0, rank.stream>>>(comm, last, 2);
  ncclResult_t state = ncclSuccess;
  while (state == ncclSuccess) {
    if (seconds() > PATIENCE_SECONDS) fail("rank %d was told of no error", rank.ring.self);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    CHECK(ncclCommGetAsyncError(rank.comm, &state));
  }
  std::printf("rank %d got an error after %.1f s: %s\n", rank.ring.self, seconds(), ncclGetErrorString(state));
  std::fflush(stdout);
  CHECK(ncclCommAbort(rank.comm));
  std::printf("rank %d has aborted\n", rank.ring.self);
}
