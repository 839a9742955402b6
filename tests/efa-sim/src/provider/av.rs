//! Address vectors.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};

use libfabric_sys::*;

use super::domain::Domain;
use super::object::{Kind, close, header, pointer, publish, state};
use super::threading::{Lane, Lookups};
use super::{call, counted, items, put_text};
use crate::error::{EINVAL, ENOSYS, Result, Rule};
use crate::nic::{Address, Id, Nics};

type Name = [u8; Address::LEN];

pub struct Av {
    pub id: Id,
    pub domain: Arc<Domain>,
    /// The CQs that look up sources here without a lock.
    pub readers: Mutex<Vec<Weak<Lookups>>>,
    /// Whether an endpoint has ever been bound to this AV.
    pub bound: AtomicBool,
}

impl Kind for Av {
    type Fid = fid_av;
    const CLASS: u32 = FI_CLASS_AV;
    const NAME: &str = "AV";

    fn control_lane(&self) -> Option<Arc<Lane>> {
        self.domain.control.clone()
    }
}

impl Drop for Av {
    fn drop(&mut self) {
        self.domain.engine.close(|nics| nics.close_av(self.id));
    }
}

impl Av {
    fn change<T>(&self, work: impl FnOnce(&mut Nics) -> Result<T>) -> Result<T> {
        let _alone = Lane::enter(&self.domain.control);
        let readers: Vec<_> =
            self.readers.lock().unwrap().iter().filter_map(Weak::upgrade).collect();
        let _writing: Vec<_> = readers.iter().map(|lookups| lookups.write()).collect();
        self.domain.engine.with(work)
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    static FID: fi_ops =
        table!(fi_ops { close: close::<Av> } refuse bind control ops_open tostr ops_set);
    static OPS: fi_ops_av = table!(fi_ops_av { insert: insert, remove: remove, lookup: lookup, straddr: straddr }
        refuse insertsvc insertsym av_set insert_auth_key lookup_auth_key set_user_id);
    // SAFETY: the caller passes a domain, attributes, and a place for the object.
    call("fi_av_open", || unsafe {
        let (domain, attr) = (state::<Domain>(domain)?.clone(), attr.as_mut().ok_or(EINVAL)?);
        if !attr.name.is_null() || attr.flags != 0 {
            return Err(ENOSYS);
        }
        attr.type_ = FI_AV_TABLE;
        let id = domain.control(|nics| Ok(nics.open_av(domain.id)))?;
        let fid = fid_av { fid: header::<Av>(&FID, context), ops: pointer(&OPS) };
        publish(fid, Av { id, domain, readers: Mutex::default(), bound: false.into() }, out)
    })
}

unsafe extern "C" fn insert(
    av: *mut fid_av,
    names: *const c_void,
    count: usize,
    out: *mut fi_addr_t,
    flags: u64,
    _context: *mut c_void,
) -> c_int {
    counted("fi_av_insert", || {
        // SAFETY: the caller passes an AV, and `count` names.
        let (av, names) = unsafe { (state::<Av>(av)?, items(names.cast::<Name>(), count)) };
        if flags & !FI_MORE != 0 {
            return Err(ENOSYS);
        }
        av.change(|nics| {
            let valid = names.iter().take_while(|name| name[..16] != [0; 16]).count();
            for (index, &name) in names.iter().enumerate() {
                let inserted =
                    (index < valid).then(|| nics.av(av.id).insert(Address::from_bytes(name)));
                if !out.is_null() {
                    // SAFETY: the caller has room for `count` addresses.
                    unsafe { out.add(index).write(inserted.unwrap_or(FI_ADDR_NOTAVAIL)) };
                }
            }
            Ok(valid)
        })
    }) as c_int
}

unsafe extern "C" fn remove(
    av: *mut fid_av,
    indices: *mut fi_addr_t,
    count: usize,
    _flags: u64,
) -> c_int {
    call("fi_av_remove", || {
        // SAFETY: the caller passes an AV, and `count` addresses.
        let (av, indices) = unsafe { (state::<Av>(av)?, items(indices, count)) };
        av.change(|nics| indices.iter().try_for_each(|&index| nics.remove_address(av.id, index)))
    })
}

unsafe extern "C" fn lookup(
    av: *mut fid_av,
    index: fi_addr_t,
    out: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the caller passes an AV, and room for `*len` bytes.
    call("fi_av_lookup", || unsafe {
        let av = state::<Av>(av)?;
        let address = av.domain.engine.with(|nics| Ok(nics.av(av.id).get(index)))?;
        let absent = || Rule(23).refuse(EINVAL, format_args!("address {index} is not in the AV"));
        let name = address.ok_or_else(absent)?.to_bytes();
        out.cast::<u8>().copy_from(name.as_ptr(), len.replace(name.len()).min(name.len()));
        Ok(())
    })
}

unsafe extern "C" fn straddr(
    _: *mut fid_av,
    name: *const c_void,
    out: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the caller passes a name, and room for `*len` bytes.
    unsafe {
        *len = put_text(&Address::from_bytes(name.cast::<Name>().read()).to_string(), out, *len)
    };
    out
}
