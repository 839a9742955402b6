//! `fi_getinfo`: builds the list that libfabric later copies and frees with `free`.

use std::ffi::{c_char, c_int, c_void};
use std::net::Ipv6Addr;
use std::ptr::null_mut;

use libfabric_sys::*;
use weft_profiles::Nic;

use super::hints::{self, Attributes};
use super::object::pointer;
use super::{call, text};
use crate::config::{MTU, config};
use crate::error::{ENODATA, ENOSYS, fatal};
use crate::network::NicId;
use crate::nic::Address;

pub const DIRECT: &str = "efa-direct";
pub const SOFTWARE: &str = "efa";
/// Zeros after each struct, for the fields that later releases of libfabric have added.
const ROOM_TO_GROW: usize = 256;

pub fn domain_name(nic: &Nic) -> String {
    format!("{}-rdm", nic.ibdev)
}

pub unsafe extern "C" fn getinfo(
    api: u32,
    node: *const c_char,
    _service: *const c_char,
    _flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    call("fi_getinfo", || {
        // SAFETY: the hints are null or valid, and so is each pointer in them.
        let (attributes, fabric, source) = unsafe {
            let hints = hints.as_ref();
            let fabric = hints.and_then(|hints| text(hints.fabric_attr.as_ref()?.name));
            let source = hints.map(|it| super::items(it.src_addr.cast::<u8>(), it.src_addrlen));
            (hints.map(|hints| Attributes::read(hints)), fabric, source.unwrap_or_default())
        };
        let domain = attributes.as_ref().and_then(Attributes::domain_name);
        let wanted = |(id, nic): &&(NicId, Nic)| {
            domain.is_none_or(|name| name == domain_name(nic))
                && (source.is_empty() || source == Address::new(*id, 0, 0).to_bytes())
        };
        let mut list = null_mut();
        // The list is built from its end.
        for name in [SOFTWARE, DIRECT] {
            let exists = name == SOFTWARE || config().since(2, 1);
            if !exists || fabric.is_some_and(|asked| asked != name) || !node.is_null() {
                continue;
            }
            let Some(answer) = hints::answer(name == DIRECT, api, attributes.as_ref()) else {
                continue;
            };
            for (id, nic) in config().nics.iter().rev().filter(wanted) {
                list = allocate(fi_info { next: list, ..entry(&answer, name, *id, nic) });
            }
        }
        // SAFETY: libfabric passes a place for the list.
        unsafe { out.write(list) };
        if list.is_null() { Err(ENODATA) } else { Ok(()) }
    })
}

fn entry(answer: &Attributes, fabric: &str, id: NicId, nic: &Nic) -> fi_info {
    let address = Address::new(id, 0, 0);
    fi_info {
        caps: answer.caps,
        mode: answer.mode,
        addr_format: answer.addr_format,
        src_addr: allocate(address.to_bytes()).cast(),
        src_addrlen: Address::LEN,
        tx_attr: allocate(answer.tx),
        rx_attr: allocate(answer.rx),
        ep_attr: allocate(answer.ep),
        domain_attr: allocate(fi_domain_attr { name: string(&domain_name(nic)), ..answer.domain }),
        fabric_attr: allocate(fi_fabric_attr { name: string(fabric), ..Default::default() }),
        nic: describe(address, nic),
        ..Default::default()
    }
}

fn describe(address: Address, nic: &Nic) -> *mut fid_nic {
    let device = fi_device_attr {
        name: string(&nic.ibdev),
        device_id: string(&format!("0xefa{}", config().profile.generation - 1)),
        device_version: string("0"),
        vendor_id: string("0x1d0f"),
        driver: string("efa"),
        firmware: string("0.0.0.0"),
    };
    let mut bus = fi_bus_attr { bus_type: FI_BUS_PCI, ..Default::default() };
    bus.attr.pci = fi_pci_attr {
        domain_id: nic.pci.domain,
        bus_id: nic.pci.bus,
        device_id: nic.pci.device,
        function_id: nic.pci.function,
    };
    let link = fi_link_attr {
        address: string(&format!("EFA-{}", Ipv6Addr::from(address.gid))),
        mtu: MTU,
        speed: nic.gbps as usize * 1_000_000_000,
        state: FI_LINK_UP,
        network_type: string("Ethernet"),
    };
    new_nic(device, bus, link)
}

fn new_nic(device: fi_device_attr, bus: fi_bus_attr, link: fi_link_attr) -> *mut fid_nic {
    static OPS: fi_ops = fi_ops {
        // With a null `tostr`, libfabric describes the NIC itself.
        tostr: None,
        ..table!(fi_ops { close: close_nic, control: control_nic } refuse bind ops_open ops_set tostr)
    };
    allocate(fid_nic {
        fid: fid { fclass: FI_CLASS_NIC as usize, context: null_mut(), ops: pointer(&OPS) },
        device_attr: allocate(device),
        bus_attr: allocate(bus),
        link_attr: allocate(link),
        prov_attr: null_mut(),
    })
}

fn strings<'a>(
    device: &'a mut fi_device_attr,
    link: &'a mut fi_link_attr,
) -> [&'a mut *mut c_char; 8] {
    let fi_device_attr { name, device_id, device_version, vendor_id, driver, firmware } = device;
    let fi_link_attr { address, network_type, .. } = link;
    [name, device_id, device_version, vendor_id, driver, firmware, address, network_type]
}

unsafe extern "C" fn control_nic(nic: *mut fid, command: c_int, out: *mut c_void) -> c_int {
    if command != FI_DUP as c_int {
        return -ENOSYS.0;
    }
    // SAFETY: `new_nic` made this object, and `FI_DUP` passes a place for the copy.
    unsafe {
        let nic = &*nic.cast::<fid_nic>();
        let (mut device, mut link) = (*nic.device_attr, *nic.link_attr);
        strings(&mut device, &mut link).into_iter().for_each(|it| *it = libc::strdup(*it));
        out.cast::<*mut fid_nic>().write(new_nic(device, *nic.bus_attr, link));
    }
    0
}

unsafe extern "C" fn close_nic(object: *mut fid) -> c_int {
    // SAFETY: `new_nic` made this object, every part of it with `calloc`.
    unsafe {
        let fid_nic { device_attr, bus_attr, link_attr, .. } = *object.cast::<fid_nic>();
        for string in strings(&mut *device_attr, &mut *link_attr) {
            libc::free(string.cast());
        }
        for part in [device_attr.cast(), bus_attr.cast(), link_attr.cast(), object.cast()] {
            libc::free(part);
        }
    }
    0
}

fn zeros(len: usize) -> *mut u8 {
    // SAFETY: `calloc` has no preconditions.
    let start = unsafe { libc::calloc(1, len) };
    if start.is_null() { fatal("out of memory") } else { start.cast() }
}

fn allocate<T>(value: T) -> *mut T {
    let place = zeros(size_of::<T>() + ROOM_TO_GROW).cast::<T>();
    // SAFETY: the block is new, large enough, and aligned for any C type.
    unsafe { place.write(value) };
    place
}

fn string(text: &str) -> *mut c_char {
    let place = zeros(text.len() + 1);
    // SAFETY: the block is new, and one byte longer than the text.
    unsafe { place.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
    place.cast()
}
