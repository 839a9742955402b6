//! A thin layer over libfabric that lets a test break any rule. Objects close only when told to.

use std::ffi::{CStr, CString, c_void};
use std::ptr::{null, null_mut};

pub use libfabric_sys::*;

use crate::child::Line;
use crate::library::{self, LIBRARY};
use crate::scenario::{A_WHILE, eventually, profile};

/// Calls a function in one of an object's tables.
macro_rules! fi {
    ($object:expr, $($table:ident).+ => $function:ident($($argument:expr),*)) => {{
        let object = $object;
        // SAFETY: the object is open, and the test answers for the arguments.
        unsafe { (*(*object).$($table).+).$function.unwrap()(object.cast(), $($argument),*) as i32 }
    }};
}
pub(crate) use fi;

pub const BASIC_MR: i32 = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
pub const ALL_ACCESS: u64 =
    FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
pub const WRITES_IN_ORDER: i32 = FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES;

#[derive(Clone, Copy)]
pub struct Hints {
    pub fabric: Option<&'static str>,
    pub caps: u64,
    pub mode: u64,
    pub mr_mode: i32,
    pub order: u64,
    pub threading: fi_threading,
    pub tx_size: usize,
    /// The most that is asked for. The library may know less.
    pub api: u32,
}

pub const DIRECT: Hints = Hints {
    fabric: Some("efa-direct"),
    caps: FI_MSG | FI_RMA | FI_SOURCE,
    mode: FI_CONTEXT2,
    mr_mode: BASIC_MR | FI_MR_HMEM,
    order: 0,
    threading: FI_THREAD_SAFE,
    tx_size: 0,
    api: fi_version(1, 22),
};
pub const SOFTWARE: Hints = Hints { fabric: Some("efa"), ..DIRECT };
pub const ANY: Hints = Hints { fabric: None, ..DIRECT };

impl Hints {
    pub fn and(self, caps: u64) -> Self {
        Self { caps: self.caps | caps, ..self }
    }

    /// Copies of the entries, since the list itself is freed.
    pub fn find(self) -> Vec<Info> {
        // SAFETY: the library allocates the hints and the list, and both are freed once.
        unsafe {
            let hints = &mut *(LIBRARY.fi_dupinfo)(null());
            (hints.caps, hints.mode) = (self.caps, self.mode);
            (*hints.ep_attr).type_ = FI_EP_RDM;
            ((*hints.tx_attr).msg_order, (*hints.tx_attr).size) = (self.order, self.tx_size);
            (*hints.domain_attr).mr_mode = self.mr_mode;
            (*hints.domain_attr).threading = self.threading;
            let name = self.fabric.map(|name| CString::new(name).unwrap());
            (*hints.fabric_attr).name = name.map_or(null_mut(), |name| libc::strdup(name.as_ptr()));
            let mut list = null_mut();
            (LIBRARY.fi_getinfo)(
                self.api.min(library::version()),
                null(),
                null(),
                0,
                hints,
                &mut list,
            );
            let entries = std::iter::successors(list.as_ref(), |entry| entry.next.as_ref());
            let copies = entries.map(|entry| Info((LIBRARY.fi_dupinfo)(entry))).collect();
            [list, hints].into_iter().for_each(|info| (LIBRARY.fi_freeinfo)(info));
            copies
        }
    }

    pub fn fabrics(self) -> Vec<String> {
        let mut names: Vec<_> = self.find().iter().map(Info::fabric).collect();
        names.dedup();
        names
    }

    pub fn domain(self, nic: usize) -> Domain {
        self.try_domain(nic).unwrap()
    }

    pub fn try_domain(self, nic: usize) -> Result<Domain, i32> {
        // The real provider lists NICs in the order of a directory.
        let name = format!("{}-rdm", profile().nics()[nic].ibdev);
        let info = self.find().into_iter().find(|entry| entry.domain().0 == name).unwrap();
        let (mut fabric, mut domain) = (null_mut(), null_mut());
        // SAFETY: the entry is valid.
        let opened =
            unsafe { (LIBRARY.fi_fabric)(info.get().fabric_attr, &mut fabric, null_mut()) };
        assert_eq!(opened, 0);
        match fi!(fabric, ops => domain(info.0, &mut domain, null_mut())) {
            0 => Ok(Domain { info, fabric, domain }),
            error => Err(-error),
        }
    }

    pub fn port(self, nic: usize) -> Port {
        self.domain(nic).draft(0).enabled()
    }

    /// Ports on NICs 0 and 1, each of which has the other as address 0.
    pub fn pair(self) -> (Port, Port) {
        introduce(self.port(0), self.port(1))
    }
}

pub fn introduce(first: Port, second: Port) -> (Port, Port) {
    assert_eq!((first.insert(second.name()), second.insert(first.name())), (0, 0));
    (first, second)
}

#[derive(Clone, Copy)]
pub struct Info(*mut fi_info);

/// What an entry's pointer points to.
pub fn part<T: Copy>(pointer: *const T) -> T {
    // SAFETY: entries and their parts are never freed, and the library is as new as the fields read.
    unsafe { *pointer }
}

pub fn text(pointer: *const std::ffi::c_char) -> String {
    // SAFETY: the library gave this C string.
    unsafe { CStr::from_ptr(pointer) }.to_str().unwrap().into()
}

impl Info {
    pub fn get(&self) -> fi_info {
        part(self.0)
    }

    pub fn fabric(&self) -> String {
        text(part(self.get().fabric_attr).name)
    }

    /// Its domain's name and progress. Old libraries have a shorter struct than ours.
    pub fn domain(&self) -> (String, fi_progress) {
        let attr = self.get().domain_attr;
        // SAFETY: every release has these fields.
        unsafe { (text((*attr).name), (*attr).data_progress) }
    }
}

pub fn close<T>(object: *mut T) -> i32 {
    fi!(object.cast::<fid>(), ops => close())
}

#[derive(Clone, Copy)]
pub struct Domain {
    pub info: Info,
    pub fabric: *mut fid_fabric,
    pub domain: *mut fid_domain,
}

impl Domain {
    /// An endpoint that is bound to a new AV and a new CQ, and not enabled.
    pub fn draft(self, cq_size: usize) -> Port {
        let (mut ep, cq, mut av) = (null_mut(), self.open_cq(cq_size).unwrap(), null_mut());
        assert_eq!(
            fi!(self.domain, ops => av_open(&mut Default::default(), &mut av, null_mut())),
            0
        );
        assert_eq!(fi!(self.domain, ops => endpoint(self.info.0, &mut ep, null_mut())), 0);
        assert_eq!(fi!(ep, fid.ops => bind(cq.cast(), FI_TRANSMIT | FI_RECV)), 0);
        assert_eq!(fi!(ep, fid.ops => bind(av.cast(), 0)), 0);
        Port { domain: self, ep, cq, av }
    }

    pub fn open_cq(self, size: usize) -> Result<*mut fid_cq, i32> {
        let mut attr = fi_cq_attr { size, format: FI_CQ_FORMAT_DATA, ..Default::default() };
        let mut cq = null_mut();
        match fi!(self.domain, ops => cq_open(&mut attr, &mut cq, null_mut())) {
            0 => Ok(cq),
            error => Err(-error),
        }
    }

    pub fn register(
        self,
        address: u64,
        len: usize,
        mut attr: fi_mr_attr,
        flags: u64,
    ) -> Result<Memory, i32> {
        let (iov, mut mr) = (iovec { iov_base: address as *mut _, iov_len: len }, null_mut());
        if flags & FI_MR_DMABUF == 0 {
            attr.__bindgen_anon_1.mr_iov = &iov;
        }
        attr.iov_count = 1;
        match fi!(self.domain, mr => regattr(&attr, flags, &mut mr)) {
            0 => Ok(Memory { address, len, mr, descriptor: part(mr).mem_desc, key: part(mr).key }),
            error => Err(-error),
        }
    }
}

/// Part of a registered buffer.
#[derive(Clone, Copy)]
pub struct Memory {
    pub address: u64,
    pub len: usize,
    pub mr: *mut fid_mr,
    pub descriptor: *mut c_void,
    pub key: u64,
}

impl Memory {
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self { address: self.address + offset as u64, len, ..self }
    }

    pub fn fill(self, byte: u8) -> Self {
        // SAFETY: the test owns this host memory.
        unsafe { (self.address as *mut u8).write_bytes(byte, self.len) };
        self
    }

    /// Fills it with bytes that differ from place to place.
    pub fn patterned(self) -> Self {
        let pattern: Vec<u8> = (1..=251).cycle().take(251 * 4096).collect();
        for offset in (0..self.len).step_by(pattern.len()) {
            let len = pattern.len().min(self.len - offset);
            // SAFETY: the test owns this host memory.
            unsafe { (self.address as *mut u8).add(offset).copy_from(pattern.as_ptr(), len) };
        }
        self
    }

    pub fn byte(self, offset: usize) -> u8 {
        // SAFETY: the test owns this host memory.
        unsafe { (self.address as *const u8).add(offset).read_volatile() }
    }

    pub fn bytes(self) -> Vec<u8> {
        // SAFETY: the test owns this host memory.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }.to_vec()
    }
}

/// An operation, for address 0 unless `peer` is changed.
#[derive(Clone)]
pub struct Work {
    pub local: Vec<Memory>,
    pub peer: fi_addr_t,
    pub remote: fi_rma_iov,
    pub context: *mut c_void,
    pub flags: u64,
    pub data: u64,
}

pub fn context() -> *mut c_void {
    Box::into_raw(Box::new([0u64; 8])).cast()
}

pub fn work(local: Memory) -> Work {
    Work {
        local: vec![local],
        peer: 0,
        remote: Default::default(),
        context: context(),
        flags: 0,
        data: 0,
    }
}

impl Work {
    pub fn at(self, remote: Memory) -> Self {
        Self {
            remote: fi_rma_iov { addr: remote.address, len: remote.len, key: remote.key },
            ..self
        }
    }

    pub fn flags(self, flags: u64) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    pub fn data(self, data: u64) -> Self {
        Self { data, ..self.flags(FI_REMOTE_CQ_DATA) }
    }

    fn post(&self, call: impl FnOnce(&fi_msg, &fi_msg_rma) -> i32) -> i32 {
        let iov = |it: &Memory| iovec { iov_base: it.address as *mut _, iov_len: it.len };
        let iovs: Vec<_> = self.local.iter().map(iov).collect();
        let mut descriptors: Vec<_> = self.local.iter().map(|it| it.descriptor).collect();
        let (msg_iov, desc, iov_count) = (iovs.as_ptr(), descriptors.as_mut_ptr(), iovs.len());
        let &Self { peer: addr, context, data, remote: ref rma_iov, .. } = self;
        -call(
            &fi_msg { msg_iov, desc, iov_count, addr, context, data },
            &fi_msg_rma {
                msg_iov,
                desc,
                iov_count,
                addr,
                rma_iov,
                rma_iov_count: 1,
                context,
                data,
            },
        )
    }
}

#[derive(Clone, Copy)]
pub struct Port {
    pub domain: Domain,
    pub ep: *mut fid_ep,
    pub cq: *mut fid_cq,
    pub av: *mut fid_av,
}

// SAFETY: whether threads may share these objects is the test's own business.
unsafe impl Send for Port {}
// SAFETY: as above.
unsafe impl Sync for Port {}

#[derive(Clone, Copy)]
pub struct Completion {
    pub entry: fi_cq_data_entry,
    pub source: fi_addr_t,
}

/// Calls that can fail give a positive error number, or zero.
impl Port {
    pub fn enable(self) -> i32 {
        -fi!(self.ep, fid.ops => control(FI_ENABLE as i32, null_mut()))
    }

    pub fn enabled(self) -> Self {
        assert_eq!(self.enable(), 0);
        self
    }

    pub fn set<T>(self, option: i32, value: T) -> i32 {
        -fi!(self.ep, ops => setopt(0, option, (&raw const value).cast(), size_of::<T>()))
    }

    pub fn get<T: Default>(self, option: i32) -> T {
        let mut value = T::default();
        assert_eq!(
            fi!(self.ep, ops => getopt(0, option, (&raw mut value).cast(), &mut size_of::<T>())),
            0
        );
        value
    }

    pub fn name(self) -> [u8; 32] {
        let (mut name, mut len) = ([0; 32], 32);
        assert_eq!((fi!(self.ep, cm => getname(name.as_mut_ptr().cast(), &mut len)), len), (0, 32));
        name
    }

    pub fn insert(self, name: [u8; 32]) -> fi_addr_t {
        self.try_insert(name).unwrap()
    }

    pub fn try_insert(self, name: [u8; 32]) -> Option<fi_addr_t> {
        let mut address = 0;
        let count =
            fi!(self.av, ops => insert(name.as_ptr().cast(), 1, &mut address, 0, null_mut()));
        (count == 1).then_some(address)
    }

    pub fn remove(self, mut address: fi_addr_t) -> i32 {
        -fi!(self.av, ops => remove(&mut address, 1, 0))
    }

    /// Makes the port at the other end of a line address 0, and swaps one buffer's name with it.
    pub fn connect(self, line: &mut Line, mine: Memory) -> Memory {
        assert_eq!(self.insert(line.swap(self.name())), 0);
        Memory { address: line.swap_number(mine.address), key: line.swap_number(mine.key), ..mine }
    }

    /// Zeroed host memory that starts on a page.
    pub fn memory(self, len: usize) -> Memory {
        self.memory_for(len, ALL_ACCESS)
    }

    pub fn memory_for(self, len: usize, access: u64) -> Memory {
        let page = rustix::param::page_size();
        let address = vec![0u8; len + page].leak().as_ptr().addr().next_multiple_of(page);
        self.domain
            .register(address as u64, len, fi_mr_attr { access, ..Default::default() }, 0)
            .unwrap()
    }

    pub fn try_send(self, work: &Work) -> i32 {
        work.post(|msg, _| fi!(self.ep, msg => sendmsg(msg, work.flags)))
    }

    pub fn try_recv(self, work: &Work) -> i32 {
        work.post(|msg, _| fi!(self.ep, msg => recvmsg(msg, work.flags)))
    }

    pub fn try_write(self, work: &Work) -> i32 {
        work.post(|_, msg| fi!(self.ep, rma => writemsg(msg, work.flags)))
    }

    pub fn send(self, work: Work) -> Self {
        assert_eq!(self.try_send(&work), 0);
        self
    }

    pub fn recv(self, work: Work) -> Self {
        assert_eq!(self.try_recv(&work), 0);
        self
    }

    pub fn write(self, work: Work) -> Self {
        assert_eq!(self.try_write(&work), 0);
        self
    }

    pub fn read(self, work: Work) -> Self {
        assert_eq!(work.post(|_, msg| fi!(self.ep, rma => readmsg(msg, work.flags))), 0);
        self
    }

    pub fn poll(self) -> Result<Completion, i32> {
        let (mut entry, mut source) = (fi_cq_data_entry::default(), 0);
        match fi!(self.cq, ops => readfrom((&raw mut entry).cast(), 1, &mut source)) {
            1 => Ok(Completion { entry, source }),
            error => Err(-error),
        }
    }

    #[track_caller]
    pub fn outcome(self) -> Result<Completion, fi_cq_err_entry> {
        eventually(|| Some(self.poll()).filter(|it| it.err() != Some(FI_EAGAIN))).map_err(|error| {
            let mut entry = fi_cq_err_entry::default();
            assert_eq!((error, fi!(self.cq, ops => readerr(&mut entry, 0))), (FI_EAVAIL as i32, 1));
            entry
        })
    }

    /// The next completion, which has to be a success.
    #[track_caller]
    pub fn done(self) -> Completion {
        self.outcome().map_err(|entry| entry.prov_errno).expect("a success, not this status")
    }

    /// The status of the next completion.
    #[track_caller]
    pub fn status(self) -> i32 {
        self.outcome().map_or_else(|entry| entry.prov_errno, |_| 0)
    }

    #[track_caller]
    pub fn stays_quiet(self) {
        for _ in 0..10 {
            std::thread::sleep(A_WHILE / 10);
            assert_eq!(self.poll().err(), Some(FI_EAGAIN), "something completed");
        }
    }

    /// Closes the port with its domain and fabric.
    pub fn close_all(self) {
        let Self { ep, cq, av, domain: Domain { domain, fabric, .. } } = self;
        assert_eq!([close(ep), close(cq), close(av), close(domain), close(fabric)], [0; 5]);
    }
}
