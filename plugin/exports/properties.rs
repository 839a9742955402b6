//! The devices, and each version's struct of their properties.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;
use std::sync::Arc;

use nccl_sys::*;
use parking_lot::Mutex;
use weft_runtime::{MAX_CONNECTIONS, MAX_GROUP, MAX_MESSAGE_BYTES, Network, Result};

use crate::boundary::{guard, null, out};
use crate::session;

pub unsafe extern "C" fn devices<const TYPE: ncclNetDeviceType>(count: *mut c_int) -> ncclResult_t {
    guard("devices", || {
        // SAFETY: NCCL passes null or a valid out-parameter.
        let count = unsafe { out("ndev", count, 0) }?;
        let network = network(TYPE)?;
        if TYPE != NCCL_NET_DEVICE_GIN_EFA_GDA || weft_runtime::gda::is_offered(&network) {
            *count = network.device_count() as c_int;
        }
        Ok(())
    })
}

/// The net and GIN tables report the same properties, except for `TYPE`. NCCL keeps one topology
/// node for all devices of one name. So if a GIN table claimed GPU memory and the net table did
/// not, NCCL would hand GPU memory to the net table too.
pub unsafe extern "C" fn get_properties<P: Version, const TYPE: ncclNetDeviceType>(
    dev: c_int,
    properties: *mut P,
) -> ncclResult_t {
    guard("getProperties", || {
        if properties.is_null() {
            return Err(null("props"));
        }
        let network = network(TYPE)?;
        let device = network.properties(dev)?;
        let gpu = network
            .gpudirect()
            .map_or(0, |gpu| NCCL_PTR_CUDA | if gpu.dmabuf { NCCL_PTR_DMABUF } else { 0 });
        let newest = ncclNetProperties_v12_t {
            name: for_ever(device.name.as_bytes()),
            pciPath: device
                .pci_path
                .as_ref()
                .map_or(null_mut(), |path| for_ever(path.as_os_str().as_bytes())),
            guid: device.guid,
            ptrSupport: NCCL_PTR_HOST | gpu,
            // Communicators share no registrations, so that each can be aborted alone.
            regIsGlobal: 0,
            forceFlush: 0,
            speed: device.speed_mbps.try_into().unwrap_or(c_int::MAX),
            port: 0,
            latency: device.latency_us,
            maxComms: MAX_CONNECTIONS as c_int,
            maxRecvs: MAX_GROUP as c_int,
            netDeviceType: TYPE,
            netDeviceVersion: 0,
            vProps: ncclNetVDeviceProps_v12_t { ndevs: 1, devs: [dev, 0, 0, 0, 0, 0, 0, 0] },
            maxP2pBytes: MAX_MESSAGE_BYTES as usize,
            maxCollBytes: MAX_COLLNET_SIZE,
            maxMultiRequestSize: 1,
            railId: NCCL_NET_ID_UNDEF,
            planeId: NCCL_NET_ID_UNDEF,
        };
        // SAFETY: the pointer is not null, and NCCL's out-parameter has this version's type.
        unsafe { properties.write(P::of(&newest)) };
        Ok(())
    })
}

fn network(table: ncclNetDeviceType) -> Result<Arc<Network>> {
    if table == NCCL_NET_DEVICE_HOST { session::network() } else { session::network_for_gin() }
}

/// A C string that is never freed, since NCCL keeps such pointers past `finalize`. Each distinct
/// string is leaked once.
fn for_ever(bytes: &[u8]) -> *mut c_char {
    static STRINGS: Mutex<BTreeSet<&'static CStr>> = Mutex::new(BTreeSet::new());
    let (string, mut strings) = (CString::new(bytes).unwrap_or_default(), STRINGS.lock());
    let kept = strings
        .get(string.as_c_str())
        .copied()
        .unwrap_or_else(|| Box::leak(string.into_boxed_c_str()));
    strings.insert(kept);
    kept.as_ptr().cast_mut()
}

/// One version's struct of properties. Its fields are a subset of the newest version's.
pub trait Version {
    fn of(newest: &ncclNetProperties_v12_t) -> Self;
}

/// Lists the fields that each struct has beyond those of v6.
macro_rules! versions {
    ($($type:ident { $($field:ident),* } $($vprops:ident)?;)*) => {$(
        impl Version for $type {
            fn of(newest: &ncclNetProperties_v12_t) -> Self {
                let &ncclNetProperties_v12_t {
                    name, pciPath, guid, ptrSupport, speed, port, latency, maxComms, maxRecvs, $($field,)* ..
                } = newest;
                Self {
                    name, pciPath, guid, ptrSupport, speed, port, latency, maxComms, maxRecvs, $($field,)*
                    $($vprops: ncclNetVDeviceProps_v9_t { ndevs: 1, devs: [newest.$vprops.devs[0], 0, 0, 0] },)?
                }
            }
        }
    )*};
}

versions! {
    ncclNetProperties_v6_t {};
    ncclNetProperties_v7_t { netDeviceType, netDeviceVersion };
    ncclNetProperties_v8_t { netDeviceType, netDeviceVersion, regIsGlobal };
    ncclNetProperties_v9_t {
        netDeviceType, netDeviceVersion, regIsGlobal, forceFlush, maxP2pBytes, maxCollBytes
    } vProps;
    ncclNetProperties_v11_t {
        netDeviceType, netDeviceVersion, regIsGlobal, forceFlush, maxP2pBytes, maxCollBytes,
        maxMultiRequestSize
    } vProps;
}

impl Version for ncclNetProperties_v12_t {
    fn of(newest: &Self) -> Self {
        *newest
    }
}
