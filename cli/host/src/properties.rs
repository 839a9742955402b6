//! A device's properties, read from poisoned memory.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;

use nccl_sys::*;

use crate::error::require;
use crate::{Result, Version, opaque};

/// Every byte holds this before the call. No sensible value of a field consists of only this byte.
const POISON: u8 = 0xCD;

/// Twice the size of the largest version's struct, so that a write past the end is seen.
#[repr(C, align(8))]
struct Poisoned([u8; 2 * size_of::<ncclNetProperties_v12_t>()]);

/// What `getProperties` reports. A field that the table's version lacks is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
#[expect(missing_docs, reason = "these are NCCL's fields")]
pub struct Properties {
    pub name: Option<String>,
    pub pci_path: Option<String>,
    pub guid: u64,
    pub ptr_support: c_int,
    pub speed_mbps: c_int,
    pub port: c_int,
    pub latency_us: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: Option<ncclNetDeviceType>,
    pub net_device_version: Option<c_int>,
    pub reg_is_global: Option<c_int>,
    pub force_flush: Option<c_int>,
    /// The physical devices behind this one: `vProps`.
    pub members: Option<Vec<c_int>>,
    pub max_p2p_bytes: Option<usize>,
    pub max_coll_bytes: Option<usize>,
    pub max_multi_request_size: Option<c_int>,
    pub rail_id: Option<i16>,
    pub plane_id: Option<i16>,
    /// NCCL's names of the fields that the plugin left as they were. NCCL would read garbage.
    pub unwritten: Vec<&'static str>,
}

/// Reads the struct `$type`: the fields of v6, and the listed newer ones.
macro_rules! read {
    ($memory:ident as $type:ty $(, $ours:ident: $theirs:ident)* $(; $members:ident)?) => {{
        let past_the_end = &$memory.0[size_of::<$type>()..];
        require(is_poison(past_the_end), "getProperties", "wrote past the end of its struct")?;
        // SAFETY: the memory is large and aligned enough, and any bits are a valid value.
        let it = unsafe { (&raw const $memory).cast::<$type>().read() };
        let mut unwritten = Vec::new();
        macro_rules! field {
            ($name:ident) => {{
                if is_poison(&$memory.0[offset_of!($type, $name)..][..size_of_val(&it.$name)]) {
                    unwritten.push(stringify!($name));
                }
                it.$name
            }};
        }
        let mut properties = Properties {
            name: string(field!(name)),
            pci_path: string(field!(pciPath)),
            guid: field!(guid),
            ptr_support: field!(ptrSupport),
            speed_mbps: field!(speed),
            port: field!(port),
            latency_us: field!(latency),
            max_comms: field!(maxComms),
            max_recvs: field!(maxRecvs),
            ..Properties::default()
        };
        $(properties.$ours = Some(field!($theirs));)*
        $(
            let members = field!($members);
            let count = usize::try_from(members.ndevs).unwrap_or(0);
            properties.members = Some(members.devs.into_iter().take(count).collect());
        )?
        properties.unwritten = unwritten;
        properties
    }};
}

impl Properties {
    /// Lets `get` fill the struct of the net table `layout`.
    pub(crate) fn get(
        layout: Version,
        get: impl FnOnce(*mut c_void) -> Result<()>,
    ) -> Result<Self> {
        let mut memory = Poisoned([POISON; size_of::<Poisoned>()]);
        get((&raw mut memory).cast())?;
        Ok(match layout {
            Version::V6 => read!(memory as ncclNetProperties_v6_t),
            Version::V7 => read!(memory as ncclNetProperties_v7_t,
                net_device_type: netDeviceType, net_device_version: netDeviceVersion),
            Version::V8 => read!(memory as ncclNetProperties_v8_t,
                net_device_type: netDeviceType, net_device_version: netDeviceVersion,
                reg_is_global: regIsGlobal),
            Version::V9 | Version::V10 => read!(memory as ncclNetProperties_v9_t,
                net_device_type: netDeviceType, net_device_version: netDeviceVersion,
                reg_is_global: regIsGlobal, force_flush: forceFlush,
                max_p2p_bytes: maxP2pBytes, max_coll_bytes: maxCollBytes; vProps),
            Version::V11 => read!(memory as ncclNetProperties_v11_t,
                net_device_type: netDeviceType, net_device_version: netDeviceVersion,
                reg_is_global: regIsGlobal, force_flush: forceFlush,
                max_p2p_bytes: maxP2pBytes, max_coll_bytes: maxCollBytes,
                max_multi_request_size: maxMultiRequestSize; vProps),
            Version::V12 => read!(memory as ncclNetProperties_v12_t,
                net_device_type: netDeviceType, net_device_version: netDeviceVersion,
                reg_is_global: regIsGlobal, force_flush: forceFlush,
                max_p2p_bytes: maxP2pBytes, max_coll_bytes: maxCollBytes,
                max_multi_request_size: maxMultiRequestSize,
                rail_id: railId, plane_id: planeId; vProps),
        })
    }
}

fn is_poison(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == POISON)
}

/// The string in a field that `getProperties` may have written.
fn string(field: *mut c_char) -> Option<String> {
    if is_poison(&field.addr().to_ne_bytes()) {
        return None;
    }
    // SAFETY: the plugin wrote the field, so it is null or a C string.
    unsafe { opaque::string(field) }
}
