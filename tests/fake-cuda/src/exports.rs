//! The exported symbols. Addresses, sizes and handles cross as integers of the same width.

#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ops::RangeBounds;
use std::ptr::NonNull;

use cuda_sys::{CUdevice, CUmemAccessDesc, CUmemAllocationProp, CUresult};

use crate::device::Text;
use crate::pointer::{Array, Slot};
use crate::state::*;
use crate::vmm::Properties;

/// Each row is: the versions for which `cuGetProcAddress` returns it, the exported symbol, and the
/// method that serves it. The name to look it up by is the symbol without its `_v2`.
macro_rules! exports {
    ($($versions:expr, $symbol:ident => $method:ident($($arg:ident: $type:ty),*);)*) => {
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $symbol($($arg: $type),*) -> CUresult {
                State::enter(base_name(stringify!($symbol)), |state| state.$method($($arg),*))
            }
        )*

        fn look_up(name: &str, version: c_int) -> Option<usize> {
            $(if name == base_name(stringify!($symbol)) && within($versions, version) {
                return Some($symbol as *const () as usize);
            })*
            None
        }
    };
}

exports! {
    11030..12000, cuGetProcAddress => proc_address(name: Name, out: Out<usize>, version: c_int, flags: u64);
    12000.., cuGetProcAddress_v2 => proc_address_v2(name: Name, out: Out<usize>, version: c_int, flags: u64, status: Out<c_uint>);
    2000.., cuInit => init(flags: c_uint);
    2020.., cuDriverGetVersion => version(out: Out<c_int>);
    6000.., cuGetErrorName => error_name(code: Code, out: Out<*const c_char>);
    6000.., cuGetErrorString => error_string(code: Code, out: Out<*const c_char>);

    2000.., cuDeviceGetCount => device_count(out: Out<c_int>);
    2000.., cuDeviceGet => device(out: Out<CUdevice>, ordinal: c_int);
    2000.., cuDeviceGetAttribute => device_attribute(out: Out<c_int>, name: c_uint, device: CUdevice);
    4010.., cuDeviceGetPCIBusId => pci_bus_id(out: Text, len: c_int, device: CUdevice);
    4000.., cuDeviceCanAccessPeer => can_access_peer(out: Out<c_int>, device: CUdevice, peer: CUdevice);
    11030.., cuFlushGPUDirectRDMAWrites => flush_rdma_writes(target: c_uint, scope: c_uint);

    7000.., cuDevicePrimaryCtxRetain => retain_primary(out: Out<usize>, device: CUdevice);
    11000.., cuDevicePrimaryCtxRelease_v2 => release_primary(device: CUdevice);
    7000.., cuDevicePrimaryCtxGetState => primary_state(device: CUdevice, flags: Out<c_uint>, active: Out<c_int>);
    3020..11040, cuCtxCreate_v2 => create_context(out: Out<usize>, flags: c_uint, device: CUdevice);
    4000.., cuCtxDestroy_v2 => destroy_context(context: usize);
    4000.., cuCtxPushCurrent_v2 => push(context: usize);
    4000.., cuCtxPopCurrent_v2 => pop(out: Out<usize>);
    4000.., cuCtxGetCurrent => get_current(out: Out<usize>);
    4000.., cuCtxSetCurrent => set_current(context: usize);
    2000..13000, cuCtxGetDevice => current_device(out: Out<CUdevice>);
    2000..13000, cuCtxSynchronize => synchronize_context();
    10010.., cuThreadExchangeStreamCaptureMode => exchange_capture_mode(mode: Option<&mut c_uint>);

    3020.., cuMemAlloc_v2 => alloc_device(out: Out<u64>, len: u64);
    6000.., cuMemAllocManaged => alloc_managed(out: Out<u64>, len: u64, flags: c_uint);
    3020.., cuMemFree_v2 => free_device(address: u64);
    3020.., cuMemAllocHost_v2 => alloc_pinned(out: Out<u64>, len: u64);
    2020.., cuMemHostAlloc => alloc_pinned_with_flags(out: Out<u64>, len: u64, flags: c_uint);
    2000.., cuMemFreeHost => free_pinned(address: u64);
    6050.., cuMemHostRegister_v2 => register_host(address: u64, len: u64, flags: c_uint);
    4000.., cuMemHostUnregister => unregister_host(address: u64);
    3020.., cuMemHostGetDevicePointer_v2 => device_pointer(out: Out<u64>, address: u64, flags: c_uint);
    3020.., cuMemGetAddressRange_v2 => address_range(start: Out<u64>, len: Out<u64>, address: u64);

    10020.., cuMemGetAllocationGranularity => granularity(out: Out<u64>, properties: Properties, option: c_uint);
    10020.., cuMemAddressReserve => reserve(out: Out<u64>, len: u64, align: u64, hint: u64, flags: u64);
    10020.., cuMemAddressFree => unreserve(address: u64, len: u64);
    10020.., cuMemCreate => create(out: Out<u64>, len: u64, properties: Properties, flags: u64);
    10020.., cuMemRelease => release(handle: u64);
    10020.., cuMemMap => map(address: u64, len: u64, offset: u64, handle: u64, flags: u64);
    10020.., cuMemUnmap => unmap(address: u64, len: u64);
    10020.., cuMemSetAccess => set_access(address: u64, len: u64, access: Option<&CUmemAccessDesc>, count: usize);
    11000.., cuMemRetainAllocationHandle => retain_handle(out: Out<u64>, address: u64);
    10020.., cuMemGetAllocationPropertiesFromHandle => handle_properties(out: Out<CUmemAllocationProp>, handle: u64);

    4000.., cuPointerGetAttribute => get_attribute(slot: Slot, name: c_uint, address: u64);
    7000.., cuPointerGetAttributes => get_attributes(count: c_uint, names: Array<c_uint>, slots: Array<Slot>, address: u64);
    6000.., cuPointerSetAttribute => set_attribute(value: Slot, name: c_uint, address: u64);
    11070.., cuMemGetHandleForAddressRange => export(out: Out<c_int>, address: u64, len: u64, kind: c_uint, flags: u64);

    4000.., cuMemcpy => copy(to: u64, from: u64, len: u64);
    3020.., cuMemcpyDtoD_v2 => copy(to: u64, from: u64, len: u64);
    3020.., cuMemcpyHtoD_v2 => copy_in(to: u64, from: u64, len: u64);
    3020.., cuMemcpyDtoH_v2 => copy_out(to: u64, from: u64, len: u64);
    4000.., cuMemcpyAsync => copy_async(to: u64, from: u64, len: u64, stream: usize);
    3020.., cuMemcpyDtoDAsync_v2 => copy_async(to: u64, from: u64, len: u64, stream: usize);
    3020.., cuMemcpyHtoDAsync_v2 => copy_in_async(to: u64, from: u64, len: u64, stream: usize);
    3020.., cuMemcpyDtoHAsync_v2 => copy_out_async(to: u64, from: u64, len: u64, stream: usize);
    2000.., cuStreamCreate => create_stream(out: Out<usize>, flags: c_uint);
    5050.., cuStreamCreateWithPriority => create_priority_stream(out: Out<usize>, flags: c_uint, priority: c_int);
    5050.., cuCtxGetStreamPriorityRange => priority_range(least: Out<c_int>, greatest: Out<c_int>);
    11070.., cuStreamWriteValue64_v2 => write_value(stream: usize, address: u64, value: u64, flags: c_uint);
    4000.., cuStreamDestroy_v2 => destroy_stream(stream: usize);
    2000.., cuStreamQuery => query_stream(stream: usize);
    2000.., cuStreamSynchronize => synchronize_stream(stream: usize);

    // A libfabric that was built with CUDA looks these up, and calls them only to copy within a host.
    2000.., cuEventCreate => not_supported();
    4000.., cuEventDestroy_v2 => not_supported();
    2000.., cuEventRecord => not_supported();
    2000.., cuEventQuery => not_supported();
    2000.., cuEventSynchronize => not_supported();
}

fn base_name(symbol: &'static str) -> &'static str {
    symbol.strip_suffix("_v2").unwrap_or(symbol)
}

fn within(versions: impl RangeBounds<c_int>, version: c_int) -> bool {
    versions.contains(&version)
}

/// A C caller's string.
#[repr(transparent)]
struct Name(Option<NonNull<c_char>>);

impl Name {
    fn get(&self) -> Result<&str> {
        // SAFETY: the caller passed a C string that outlives the call.
        let name = unsafe { CStr::from_ptr(self.0.ok_or(INVALID_VALUE)?.as_ptr()) };
        name.to_str().or(Err(INVALID_VALUE))
    }
}

impl State {
    fn not_supported(&self) -> Result {
        Err(NOT_SUPPORTED)
    }

    fn find(&self, name: &str, version: c_int) -> Result<Option<usize>> {
        require(version <= self.knobs.version, INVALID_VALUE)?;
        Ok(look_up(name, version).filter(|_| !self.knobs.missing.iter().any(|m| m == name)))
    }

    fn proc_address(&self, name: Name, out: Out<usize>, version: c_int, _flags: u64) -> Result {
        let found = self.find(name.get()?, version)?;
        put(out, found.unwrap_or(0))?;
        require(found.is_some(), NOT_FOUND)
    }

    /// Unlike the first form, this one succeeds with a null pointer for what it does not find.
    fn proc_address_v2(
        &self,
        name: Name,
        out: Out<usize>,
        version: c_int,
        _flags: u64,
        status: Out<c_uint>,
    ) -> Result {
        let found = self.find(name.get()?, version)?;
        status.map(|status| status.write(found.is_none().into()));
        put(out, found.unwrap_or(0))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fakeCudaSet(variable: Name, value: Name) -> c_int {
    let set = || State::lock().knobs.set(variable.get().ok()?, value.get().ok()?);
    set().is_none().into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fakeCudaCount(what: Name) -> u64 {
    what.get().map_or(0, |what| State::lock().count(what))
}

#[unsafe(no_mangle)]
extern "C" fn fakeCudaMapPage(address: u64) -> u64 {
    State::lock().map_page(address).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn fakeCudaMapRest(address: u64, alias: Out<u64>, len: Out<u64>) -> CUresult {
    let mapped = State::lock().map_rest(address).ok_or(INVALID_VALUE);
    mapped.and_then(|run| put(alias, run.0).and(put(len, run.1))).err().unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn fakeCudaUnmapPage(alias: u64) {
    State::lock().unmap_page(alias);
}
