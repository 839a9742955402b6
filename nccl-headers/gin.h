/* The tables ncclGinPlugin_v11 to v15, and what they share with those of rma.h. Up to v13 they carry
 * proxy mode, and the later ones serve only kernels that drive the NIC themselves.
 *
 * An operation names memory by a handle from `regMrSym` and an offset into that registration. On
 * the remote side, the handle stands for what `rank` registered in the same collective call. */
#pragma once

#include <stdbool.h>

#include "net.h"

/* Bytes that `listen` may fill. */
static const size_t NCCL_GIN_HANDLE_MAXSIZE = 128;
/* The largest transfer from 2.30. Earlier releases have no limit. */
static const size_t MAX_GIN_SIZE = 1UL << 30;
/* A signal's `signalOp`: add 1, or add `signalValue`. */
static const uint32_t NCCL_NET_SIGNAL_OP_INC = 1, NCCL_NET_SIGNAL_OP_ADD = 2;
/* Bits of `mrFlags`: keep PCIe writes in order; only signals change this memory. */
static const uint64_t NCCL_NET_MR_FLAG_FORCE_SO = 1, NCCL_NET_MR_FLAG_SIGNAL_NEVER_RESET = 2;

typedef struct {
  int nSignals, nCounters, nContexts, queueDepth;
  int trafficClass; /* Any negative value means "not set". */
} ncclGinConfig_v13_t;

typedef struct {
  int nSignals, nCounters, nContexts, queueDepth, trafficClass;
  int backendVersion; /* Of the device code in the application's kernels. */
  int rankStride;     /* Only ranks a multiple of this far away will be addressed. */
} ncclGinConfig_v14_t;

typedef struct {
  int nSignals, nCounters, nContexts, queueDepth, trafficClass, backendVersion;
  int *peerArray; /* Only these ranks will be addressed. */
  int peerArrayCount;
} ncclGinConfig_v15_t;

typedef struct {
  bool supportsStrongSignals, supportsVASignals;
} ncclGinProperties_v14_t;

/* A value of `barrierOptions`: a barrier takes two signals, and not one for each rank. */
static const int NCCL_GIN_BARRIER_SIGNAL_EFFICIENT = 1;

typedef struct {
  bool supportsStrongSignals, supportsVASignals;
  int barrierOptions;
} ncclGinProperties_v15_t;

/* ---- Runs of arguments ---- */

/* One of the `nContexts` independent streams of what `createContext` gave. */
#define GIN_STREAM void *context, int index

#define GIN_PUT \
  uint64_t srcOff, void *srcMhandle, size_t size, uint64_t dstOff, void *dstMhandle, uint32_t rank

#define GIN_SIGNAL uint64_t signalOff, void *signalMhandle, uint64_t signalValue, uint32_t signalOp

#define GIN_GET                                                                                \
  uint64_t remoteOff, void *remoteMhandle, size_t size, uint64_t localOff, void *localMhandle, \
      uint32_t rank

/* ---- Runs of members ---- */

/* `connect` blocks until every rank has called it. `handles` includes the caller's own. */
#define GIN_SETUP(Properties)                                                                \
  const char *name;                                                                          \
  ncclResult_t (*init)(void **ctx, uint64_t commId, ncclDebugLogger_t log);                  \
  NET_DEVICES(Properties);                                                                   \
  ncclResult_t (*listen)(void *ctx, int dev, void *handle, void **listenComm);               \
  ncclResult_t (*connect)(void *ctx, void **handles, int nranks, int rank, void *listenComm, \
                          void **collComm)

/* Registering is collective, and deregistering is not. The macro's arguments are the outputs. */
#define GIN_MEMORY(...)                                                                         \
  ncclResult_t (*regMrSym)(void *collComm, void *data, size_t size, int type, uint64_t mrFlags, \
                           __VA_ARGS__);                                                        \
  ncclResult_t (*regMrSymDmaBuf)(void *collComm, void *data, size_t size, int type,             \
                                 uint64_t offset, int fd, uint64_t mrFlags, __VA_ARGS__);       \
  ncclResult_t (*deregMrSym)(void *collComm, void *mhandle)

#define GIN_CLOSE                                \
  ncclResult_t (*destroyContext)(void *context); \
  ncclResult_t (*closeColl)(void *collComm);     \
  ncclResult_t (*closeListen)(void *listenComm)

/* The only operation that may give a NULL request, which means done. */
#define GIN_FLUSH ncclResult_t (*iflush)(GIN_STREAM, void *mhandle, uint32_t rank, void **request)

#define GIN_FINISH(progress)                                      \
  ncclResult_t (*test)(void *collComm, void *request, int *done); \
  ncclResult_t (*progress)(void *context);                        \
  ncclResult_t (*queryLastError)(void *context, bool *hasError);  \
  ncclResult_t (*finalize)(void *ctx)

/* ---- Tables ---- */

/* In proxy mode the collComm is the only context: it is what `ginProgress` gets. */
typedef struct {
  GIN_SETUP(ncclNetProperties_v11_t);
  ncclResult_t (*createContext)(void *collComm, int nSignals, int nCounters, void **context,
                                ncclNetDeviceHandle_v11_t **dev);
  GIN_MEMORY(void **mhandle, void **ginHandle);
  GIN_CLOSE;
  ncclResult_t (*iput)(void *collComm, GIN_PUT, void **request);
  ncclResult_t (*iputSignal)(void *collComm, GIN_PUT, GIN_SIGNAL, void **request);
  GIN_FINISH(ginProgress);
} ncclGin_v11_t;

/* As v11, with several streams in one collComm. */
typedef struct {
  const char *name;
  ncclResult_t (*init)(void **ctx, uint64_t commId, ncclDebugLogger_t log);
  NET_DEVICES(ncclNetProperties_v11_t);
  ncclResult_t (*listen)(void *ctx, int dev, void *handle, void **listenComm);
  ncclResult_t (*connect)(void *ctx, void **handles, int nranks, int rank, int streams,
                          int queueDepth, void *listenComm, void **collComm);
  ncclResult_t (*createContext)(void *collComm, int nSignals, int nCounters, int nContexts,
                                void **context, ncclNetDeviceHandle_v11_t **dev);
  GIN_MEMORY(void **mhandle, void **ginHandle);
  GIN_CLOSE;
  ncclResult_t (*iput)(void *collComm, GIN_PUT, int stream, void **request);
  ncclResult_t (*iputSignal)(void *collComm, GIN_PUT, GIN_SIGNAL, int stream, void **request);
  GIN_FINISH(ginProgress);
} ncclGin_v12_t;

/* In proxy mode `dev` is NULL, and `queryLastError` may get a context that is not the plugin's. */
typedef struct {
  GIN_SETUP(ncclNetProperties_v12_t);
  ncclResult_t (*createContext)(void *collComm, ncclGinConfig_v13_t *config, void **context,
                                ncclNetDeviceHandle_v11_t **dev);
  GIN_MEMORY(void **mhandle, void **ginHandle);
  GIN_CLOSE;
  ncclResult_t (*iput)(GIN_STREAM, GIN_PUT, void **request);
  ncclResult_t (*iputSignal)(GIN_STREAM, GIN_PUT, GIN_SIGNAL, void **request);
  ncclResult_t (*iget)(GIN_STREAM, GIN_GET, void **request);
  GIN_FLUSH;
  GIN_FINISH(ginProgress);
} ncclGin_v13_t;

/* The plugin owns what `dev` leads to. `ginHandle` is an address on the GPU, and does not come back
 * to `deregMrSym`. The macro's last arguments are those with which `connect` ends. */
#define GIN_FOR_KERNELS(GinProperties, Config, ...)                                          \
  const char *name;                                                                          \
  ncclResult_t (*init)(void **ctx, uint64_t commId, ncclDebugLogger_t log);                  \
  ncclResult_t (*devices)(int *ndev);                                                        \
  ncclResult_t (*getGinProperties)(GinProperties *props);                                    \
  ncclResult_t (*getProperties)(int dev, ncclNetProperties_v12_t *props);                    \
  ncclResult_t (*listen)(void *ctx, int dev, void *handle, void **listenComm);               \
  ncclResult_t (*connect)(void *ctx, void **handles, int nranks, int rank, void *listenComm, \
                          __VA_ARGS__);                                                      \
  ncclResult_t (*createContext)(void *collComm, Config *config, void **context,              \
                                ncclNetDeviceHandle_v11_t **dev);                            \
  GIN_MEMORY(void **mhandle, void **ginHandle);                                              \
  GIN_CLOSE;                                                                                 \
  ncclResult_t (*ginProgress)(void *context);                                                \
  ncclResult_t (*queryLastError)(void *context, bool *hasError);                             \
  ncclResult_t (*finalize)(void *ctx)

typedef struct {
  GIN_FOR_KERNELS(ncclGinProperties_v14_t, ncclGinConfig_v14_t, void **collComm);
} ncclGin_v14_t;

typedef struct {
  GIN_FOR_KERNELS(ncclGinProperties_v15_t, ncclGinConfig_v15_t, void **collComm,
                  volatile uint32_t *abortFlag);
} ncclGin_v15_t;
