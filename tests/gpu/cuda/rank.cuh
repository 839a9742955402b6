// What every program does on the host: join the job, own windows, wait for the GPU, and report.
#pragma once

#include <cuda_runtime.h>
#include <mpi.h>
#include <nccl.h>
#include <nccl_device.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "message.cuh"

// Skips the destructors, since they would wait for a kernel that may never end.
template <typename... Values>
[[noreturn]] void fail(const char* format, Values... values) {
  char reason[512];
  std::snprintf(reason, sizeof reason, format, values...);
  std::printf("FAILED: %s\n", reason);
  std::fflush(stdout);
  std::_Exit(EXIT_FAILURE);
}

inline void check(cudaError_t result, const char* call) {
  if (result != cudaSuccess) fail("%s: %s", call, cudaGetErrorString(result));
}

inline void check(ncclResult_t result, const char* call) {
  if (result != ncclSuccess) fail("%s: %s", call, ncclGetErrorString(result));
}

#define CHECK(call) check(call, #call)

// The only argument of each program.
inline int rounds_from(int argc, char** argv) {
  char* end = nullptr;
  const long rounds = argc == 2 ? std::strtol(argv[1], &end, 10) : 0;
  if (rounds < 1 || rounds > 1'000'000 || *end) fail("usage: %s ROUNDS (1 to 1000000)", argv[0]);
  return static_cast<int>(rounds);
}

inline ncclDevCommRequirements requirements(int signals) {
  ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
  needs.ginSignalCount = signals;
  return needs;
}

// NCCL passes GPU-driven GIN over unless the application says that weak signals will do.
inline ncclDevCommRequirements weak_requirements(int signals) {
  ncclDevCommRequirements needs = requirements(signals);
  needs.ginStrongSignalsRequired = needs.ginVaSignalsRequired = false;
  return needs;
}

// One process of the job, on GPU 0. MPI ends the job by itself if one of its calls fails.
class Rank {
 public:
  Ring ring{};
  ncclComm_t comm{};
  cudaStream_t stream{};
  Tally tally{};

  Rank() {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &ring.self);
    MPI_Comm_size(MPI_COMM_WORLD, &ring.size);
    CHECK(cudaSetDevice(0));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaMalloc(&tally.counts, sizeof(Counts)));
    CHECK(cudaMemsetAsync(tally.counts, 0, sizeof(Counts), stream));
    CHECK(cudaMallocHost(&tally.first_fault, sizeof(Fault)));
    *tally.first_fault = {};

    ncclUniqueId id;
    if (ring.self == 0) CHECK(ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    CHECK(ncclCommInitRank(&comm, ring.size, id, ring.self));
  }

  ncclDevComm create_device_comm(const ncclDevCommRequirements& requirements) const {
    ncclDevComm device_comm;
    CHECK(ncclDevCommCreate(comm, &requirements, &device_comm));
    return device_comm;
  }

  // Waits for the stream, and ends the process as soon as a kernel or NCCL reports a fault.
  void wait() const {
    CHECK(cudaGetLastError());
    cudaError_t state;
    do {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      state = cudaStreamQuery(stream);
      fail_on_fault();
    } while (state == cudaErrorNotReady);
    check(state, "the stream");
  }

  // Prints the line that the test looks for, once everything has closed without an error.
  void finish() const {
    Counts counts;
    CHECK(cudaMemcpy(&counts, tally.counts, sizeof counts, cudaMemcpyDeviceToHost));
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(ncclCommDestroy(comm));
    MPI_Finalize();
    std::printf("rank %d of %d: %llu messages were whole, %llu bytes\n", ring.self, ring.size,
                counts.messages, counts.bytes);
  }

 private:
  void fail_on_fault() const {
    ncclResult_t background;
    CHECK(ncclCommGetAsyncError(comm, &background));
    check(background, "NCCL's progress thread");

    const Fault& fault = *tally.first_fault;
    const Problem problem = fault.problem().load(cuda::memory_order_acquire);
    if (problem == Problem::None) return;
    fail("rank %d, round %d, slot %d, %d bytes: %s; at %d found %#llx, expected %#llx", ring.self,
         fault.message.round, fault.message.slot, fault.message.size(), describe(problem), fault.at,
         fault.found, fault.expected);
  }
};

// Zeroed GPU memory that is registered on every rank. Making one is a collective.
class Window {
 public:
  ncclWindow_t handle{};

  Window(const Rank& rank, size_t bytes, int flags = NCCL_WIN_COLL_SYMMETRIC) : comm_(rank.comm) {
    CHECK(ncclMemAlloc(&memory_, bytes));
    CHECK(cudaMemsetAsync(memory_, 0, bytes, rank.stream));
    rank.wait();
    CHECK(ncclCommWindowRegister(comm_, memory_, bytes, &handle, flags));
    if (!handle) fail("NCCL made no window of %zu bytes: it has no symmetric memory here", bytes);
    // No rank writes to a peer that is still setting up.
    MPI_Barrier(MPI_COMM_WORLD);
  }

  ~Window() {
    CHECK(ncclCommWindowDeregister(comm_, handle));
    CHECK(ncclMemFree(memory_));
  }

  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  uint8_t* bytes() const { return static_cast<uint8_t*>(memory_); }

 private:
  ncclComm_t comm_;
  void* memory_{};
};
