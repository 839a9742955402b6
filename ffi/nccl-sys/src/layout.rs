//! The sizes and offsets that NCCL's own headers give on a 64-bit machine.
//!
//! The numbers are literals, so a mistake in `nccl-headers/` fails the build even after the
//! bindings have been regenerated.

use crate::*;
use core::mem::offset_of;

/// Asserts that each of the structs has the given size.
macro_rules! size {
    ($bytes:literal: $($struct:ty),+) => {
        $(const _: () = assert!(size_of::<$struct>() == $bytes);)+
    };
}

/// Asserts that each of the structs has each of the fields at the given offset.
macro_rules! offsets {
    ($($struct:ty),+ => $fields:tt) => {
        $(offsets!(@one $struct, $fields);)+
    };
    (@one $struct:ty, { $($field:ident: $offset:literal),+ $(,)? }) => {
        $(const _: () = assert!(offset_of!($struct, $field) == $offset);)+
    };
}

size!(4: ncclResult_t, ncclDebugLogLevel, ncclNetDeviceType, ncclFunc_t);

// Net tables only ever grew at the end.
size!(136: ncclNet_v6_t);
size!(152: ncclNet_v7_t, ncclNet_v8_t);
size!(160: ncclNet_v9_t, ncclNet_v10_t);
size!(176: ncclNet_v11_t, ncclNet_v12_t);
offsets!(
    ncclNet_v6_t, ncclNet_v7_t, ncclNet_v8_t, ncclNet_v9_t, ncclNet_v10_t, ncclNet_v11_t,
    ncclNet_v12_t => {
        name: 0, init: 8, devices: 16, getProperties: 24, listen: 32, connect: 40, accept: 48,
        regMr: 56, regMrDmaBuf: 64, deregMr: 72, isend: 80, irecv: 88, iflush: 96, test: 104,
        closeSend: 112, closeRecv: 120, closeListen: 128,
    }
);
offsets!(
    ncclNet_v7_t, ncclNet_v8_t, ncclNet_v9_t, ncclNet_v10_t, ncclNet_v11_t, ncclNet_v12_t => {
        getDeviceMr: 136, irecvConsumed: 144,
    }
);
offsets!(ncclNet_v9_t, ncclNet_v10_t, ncclNet_v11_t, ncclNet_v12_t => { makeVDevice: 152 });
offsets!(ncclNet_v11_t, ncclNet_v12_t => { finalize: 160, setNetAttr: 168 });

// Properties grew in the middle too.
size!(48: ncclNetProperties_v6_t);
size!(56: ncclNetProperties_v7_t);
size!(64: ncclNetProperties_v8_t);
size!(104: ncclNetProperties_v9_t, ncclNetProperties_v10_t);
size!(112: ncclNetProperties_v11_t);
size!(128: ncclNetProperties_v12_t);
offsets!(ncclNetProperties_v6_t, ncclNetProperties_v7_t => {
    name: 0, pciPath: 8, guid: 16, ptrSupport: 24, speed: 28, port: 32, latency: 36, maxComms: 40,
    maxRecvs: 44,
});
offsets!(ncclNetProperties_v7_t => { netDeviceType: 48, netDeviceVersion: 52 });
offsets!(ncclNetProperties_v8_t => {
    name: 0, pciPath: 8, guid: 16, ptrSupport: 24, regIsGlobal: 28, speed: 32, port: 36,
    latency: 40, maxComms: 44, maxRecvs: 48, netDeviceType: 52, netDeviceVersion: 56,
});
offsets!(
    ncclNetProperties_v9_t, ncclNetProperties_v10_t, ncclNetProperties_v11_t,
    ncclNetProperties_v12_t => {
        name: 0, pciPath: 8, guid: 16, ptrSupport: 24, regIsGlobal: 28, forceFlush: 32, speed: 36,
        port: 40, latency: 44, maxComms: 48, maxRecvs: 52, netDeviceType: 56, netDeviceVersion: 60,
        vProps: 64,
    }
);
offsets!(ncclNetProperties_v9_t, ncclNetProperties_v10_t, ncclNetProperties_v11_t => {
    maxP2pBytes: 88, maxCollBytes: 96,
});
offsets!(ncclNetProperties_v11_t => { maxMultiRequestSize: 104 });
offsets!(ncclNetProperties_v12_t => {
    maxP2pBytes: 104, maxCollBytes: 112, maxMultiRequestSize: 120, railId: 124, planeId: 126,
});

// The net tables' other arguments.
size!(20: ncclNetVDeviceProps_v9_t, ncclNetVDeviceProps_v10_t, ncclNetVDeviceProps_v11_t);
size!(36: ncclNetVDeviceProps_v12_t);
offsets!(ncclNetVDeviceProps_v9_t, ncclNetVDeviceProps_v12_t => { ndevs: 0, devs: 4 });
size!(4: ncclNetCommConfig_v10_t, ncclNetCommConfig_v11_t, ncclNetCommConfig_v12_t);
size!(44: ncclNetAttr_v11_t, ncclNetAttr_v12_t);
offsets!(ncclNetAttr_v11_t => { sendCommAttr: 0, recvCommAttr: 16, op: 32, algo: 36, proto: 40 });
offsets!(ncclNetCommAttr_v11_t => {
    maxConcurrentPeers: 0, minConcurrentPeers: 4, maxFlowsPerPeer: 8, minFlowsPerPeer: 12,
});
size!(32: ncclNetDeviceHandle_v7_t);
offsets!(ncclNetDeviceHandle_v7_t => {
    netDeviceType: 0, netDeviceVersion: 4, handle: 8, size: 16, needsProxyProgress: 24,
});

// GIN and RMA tables. Gin v13 put `iget` and `iflush` in the middle.
size!(152: ncclGin_v11_t, ncclGin_v12_t);
size!(168: ncclGin_v13_t, ncclRma_v14_t, ncclRma_v15_t);
offsets!(ncclGin_v11_t, ncclGin_v12_t, ncclGin_v13_t, ncclRma_v14_t, ncclRma_v15_t => {
    name: 0, init: 8, devices: 16, getProperties: 24, listen: 32, connect: 40, createContext: 48,
    regMrSym: 56, regMrSymDmaBuf: 64, deregMrSym: 72, destroyContext: 80, closeColl: 88,
    closeListen: 96, iput: 104, iputSignal: 112,
});
offsets!(ncclGin_v11_t, ncclGin_v12_t => { test: 120, ginProgress: 128, queryLastError: 136, finalize: 144 });
offsets!(ncclGin_v13_t, ncclRma_v14_t, ncclRma_v15_t => {
    iget: 120, iflush: 128, test: 136, queryLastError: 152, finalize: 160,
});
offsets!(ncclGin_v13_t => { ginProgress: 144 });
offsets!(ncclRma_v14_t, ncclRma_v15_t => { rmaProgress: 144 });
size!(20: ncclGinConfig_v13_t);
offsets!(ncclGinConfig_v13_t => {
    nSignals: 0, nCounters: 4, nContexts: 8, queueDepth: 12, trafficClass: 16,
});
size!(136: ncclGin_v14_t, ncclGin_v15_t);
offsets!(ncclGin_v14_t, ncclGin_v15_t => {
    name: 0, init: 8, devices: 16, getGinProperties: 24, getProperties: 32, listen: 40, connect: 48,
    createContext: 56, regMrSym: 64, regMrSymDmaBuf: 72, deregMrSym: 80, destroyContext: 88,
    closeColl: 96, closeListen: 104, ginProgress: 112, queryLastError: 120, finalize: 128,
});
size!(28: ncclGinConfig_v14_t);
size!(40: ncclGinConfig_v15_t);
offsets!(ncclGinConfig_v14_t, ncclGinConfig_v15_t => {
    nSignals: 0, nCounters: 4, nContexts: 8, queueDepth: 12, trafficClass: 16, backendVersion: 20,
});
offsets!(ncclGinConfig_v15_t => { peerArray: 24, peerArrayCount: 32 });
size!(2: ncclGinProperties_v14_t);
size!(8: ncclGinProperties_v15_t);
offsets!(ncclGinProperties_v15_t => { supportsStrongSignals: 0, supportsVASignals: 1, barrierOptions: 4 });
size!(12: ncclRmaConfig_v14_t, ncclRmaConfig_v15_t);
offsets!(ncclRmaConfig_v14_t => { nContexts: 0, trafficClass: 4, rankStride: 8 });

// Tuners.
size!(32: ncclTuner_v2_t, ncclTuner_v3_t, ncclTuner_v4_t, ncclTuner_v5_t);
size!(40: ncclTuner_v6_t, ncclTuner_v7_t);
offsets!(ncclTuner_v2_t, ncclTuner_v3_t, ncclTuner_v4_t => {
    name: 0, init: 8, getCollInfo: 16, destroy: 24,
});
offsets!(ncclTuner_v5_t, ncclTuner_v6_t, ncclTuner_v7_t => {
    name: 0, init: 8, getCollInfo: 16, finalize: 24,
});
offsets!(ncclTuner_v6_t, ncclTuner_v7_t => { getChunkSize: 32 });
size!(12: ncclNvlDomainInfo_v5_t);
offsets!(ncclNvlDomainInfo_v5_t => {
    nNvlDomains: 0, minRanksPerNvlDomain: 4, maxRanksPerNvlDomain: 8,
});
size!(1152: ncclTunerConstants_v5_t);
size!(1272: ncclTunerConstants_v7_t);
offsets!(ncclTunerConstants_v5_t => {
    baseLatencies: 0, hwLatencies: 168, llMaxBws: 672, perChMaxRingLL128Bws: 768,
    perChMaxTreeLL128Bws: 864, perChMaxTreeBws: 960, perChMaxNVLSTreeBws: 1056,
});

size!(40: ncclProfilerNetIbDescr_v1_t);
offsets!(ncclProfilerNetIbDescr_v1_t => { type_: 0, qp: 8 });
offsets!(ncclProfilerNetIbQp_v1_t => { device: 0, wr_id: 8, opcode: 16, qpNum: 20, length: 24 });
