/* The tables ncclTunerPlugin_v2 to ncclTunerPlugin_v7.
 *
 * An error from `init` fails the communicator, and one from `getCollInfo` fails the collective.
 * A tuner abstains by returning success and changing nothing. */
#pragma once

#include "common.h"

/* Newer releases go on counting. */
typedef enum {
  ncclFuncBroadcast,
  ncclFuncReduce,
  ncclFuncAllGather,
  ncclFuncReduceScatter,
  ncclFuncAllReduce,
  ncclFuncSendRecv,
  ncclFuncSend,
  ncclFuncRecv,
} ncclFunc_t;

static const int
    NCCL_ALGO_UNDEF = -1, NCCL_ALGO_TREE = 0, NCCL_ALGO_RING = 1, NCCL_ALGO_COLLNET_DIRECT = 2,
    NCCL_ALGO_COLLNET_CHAIN = 3, NCCL_ALGO_NVLS = 4, NCCL_ALGO_NVLS_TREE = 5, NCCL_ALGO_PAT = 6;
static const int
    NCCL_PROTO_UNDEF = -1, NCCL_PROTO_LL = 0, NCCL_PROTO_LL128 = 1, NCCL_PROTO_SIMPLE = 2;
/* The cost of a pair of algorithm and protocol that must not be used. */
static const float NCCL_ALGO_PROTO_IGNORE = -1.0f;

typedef struct {
  int nNvlDomains;
  int minRanksPerNvlDomain, maxRanksPerNvlDomain;
} ncclNvlDomainInfo_v5_t;
typedef ncclNvlDomainInfo_v5_t ncclNvlDomainInfo_v6_t;

/* NCCL's cost model, which `init` may edit. The latencies are by algorithm and protocol, and
 * hwLatencies by kind of link first. The bandwidths are by GPU generation and number of nodes. */
#define TUNER_CONSTANTS(generations)                                         \
  double baseLatencies[7][3], hwLatencies[3][7][3];                          \
  double llMaxBws[generations][3], perChMaxRingLL128Bws[generations][3],     \
      perChMaxTreeLL128Bws[generations][3], perChMaxTreeBws[generations][3], \
      perChMaxNVLSTreeBws[generations][3]

typedef struct {
  TUNER_CONSTANTS(4);
} ncclTunerConstants_v5_t;
typedef ncclTunerConstants_v5_t ncclTunerConstants_v6_t;

typedef struct {
  TUNER_CONSTANTS(5);
} ncclTunerConstants_v7_t;

#define TUNER_SETUP_V2_TO_V4 \
  const char *name;          \
  ncclResult_t (*init)(size_t nRanks, size_t nNodes, ncclDebugLogger_t log, void **ctx)

/* Despite its type, `costTable` points at numAlgo rows of numProto floats. The lowest wins. */
#define TUNER_CHOOSE_SINCE_V4                                                            \
  ncclResult_t (*getCollInfo)(void *ctx, ncclFunc_t func, size_t nBytes, int numPipeOps, \
                              float **costTable, int numAlgo, int numProto, int regBuff, \
                              int *nChannels)

#define TUNER_SINCE_V5(Constants)                                                 \
  const char *name;                                                               \
  ncclResult_t (*init)(void **ctx, uint64_t commId, size_t nRanks, size_t nNodes, \
                       ncclDebugLogger_t log, ncclNvlDomainInfo_v5_t *nvl,        \
                       Constants *constants);                                     \
  TUNER_CHOOSE_SINCE_V4;                                                          \
  ncclResult_t (*finalize)(void *ctx)

typedef struct {
  TUNER_SETUP_V2_TO_V4;
  ncclResult_t (*getCollInfo)(void *ctx, ncclFunc_t func, size_t nBytes, int collNetSupport,
                              int nvlsSupport, int numPipeOps, int *algo, int *proto,
                              int *nChannels);
  ncclResult_t (*destroy)(void *ctx);
} ncclTuner_v2_t;

typedef struct {
  TUNER_SETUP_V2_TO_V4;
  ncclResult_t (*getCollInfo)(void *ctx, ncclFunc_t func, size_t nBytes, int numPipeOps,
                              float **costTable, int numAlgo, int numProto, int *nChannels);
  ncclResult_t (*destroy)(void *ctx);
} ncclTuner_v3_t;

typedef struct {
  TUNER_SETUP_V2_TO_V4;
  TUNER_CHOOSE_SINCE_V4;
  ncclResult_t (*destroy)(void *ctx);
} ncclTuner_v4_t;

typedef struct {
  TUNER_SINCE_V5(ncclTunerConstants_v5_t);
} ncclTuner_v5_t;

/* May be NULL. Except for CollNet, `nBytes` is one channel's share, and `nChannels` is 1. */
#define TUNER_CHUNK_SINCE_V6                                                                   \
  ncclResult_t (*getChunkSize)(void *ctx, ncclFunc_t func, size_t nBytes, int algo, int proto, \
                               int nChannels, size_t *chunkSize)

typedef struct {
  TUNER_SINCE_V5(ncclTunerConstants_v5_t);
  TUNER_CHUNK_SINCE_V6;
} ncclTuner_v6_t;

typedef struct {
  TUNER_SINCE_V5(ncclTunerConstants_v7_t);
  TUNER_CHUNK_SINCE_V6;
} ncclTuner_v7_t;
