//! A process that uses the device: its memory, its faults, and the device files that it has opened.

use std::cell::{Cell, RefCell, RefMut};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use efa_model::config::Config;
use efa_model::counts::Resource;
use efa_model::cuda::stand_in::Run;
use efa_model::error::{ENOMEM, Errno, Result, say};
use efa_model::ledger::Ledger;
use efa_model::mapping::Mapping;
use efa_model::nic::NicId;
use efa_model::paths::Paths;
use efa_model::scramble::Scrambler;
use efa_model::script::CallFaults;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, fstat, ftruncate, memfd_create};

pub struct Process {
    pub pid: u32,
    pub config: Config,
    pub ledger: Rc<Ledger>,
    calls: CallFaults,
    paths: RefCell<Paths>,
    scrambler: RefCell<Scrambler>,
    locked_bytes: Cell<u64>,
    /// The memory that the next reply tells the process to unpin.
    unpinned: RefCell<Vec<Run>>,
}

impl Process {
    /// `number` distinguishes the process from the others of its network.
    pub fn new(pid: u32, config: Config, ledger: Rc<Ledger>, number: u32) -> Self {
        let (calls, scrambler) = (CallFaults::new(pid), Scrambler::new(&config, number).into());
        let (paths, locked_bytes, unpinned) = Default::default();
        Self { pid, config, ledger, calls, paths, scrambler, locked_bytes, unpinned }
    }

    pub fn read(&self, address: u64, out: &mut [u8]) -> Result<()> {
        self.copy(libc::process_vm_readv, address, out.as_mut_ptr(), out.len())
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.copy(libc::process_vm_writev, address, bytes.as_ptr().cast_mut(), bytes.len())
    }

    fn copy(&self, call: CopyCall, address: u64, ours: *mut u8, len: usize) -> Result<()> {
        let local = libc::iovec { iov_base: ours.cast(), iov_len: len };
        let remote = libc::iovec { iov_base: address as *mut _, iov_len: len };
        // SAFETY: the callers pass a slice that suits the call, and the kernel checks the other side.
        match unsafe { call(self.pid as i32, &local, 1, &remote, 1, 0) } {
            copied if copied == len as isize => Ok(()),
            0.. => Err(Errno(libc::EFAULT)),
            _ => {
                let error = io::Error::last_os_error();
                if error.kind() == io::ErrorKind::PermissionDenied {
                    say("the device needs ptrace rights over the processes that it serves");
                }
                Err(errno_of(error))
            }
        }
    }

    /// The network as this process finds it now.
    pub fn paths(&self) -> RefMut<'_, Paths> {
        let mut paths = self.paths.borrow_mut();
        paths.refresh(&self.ledger, &self.config);
        paths
    }

    pub fn scrambler(&self) -> RefMut<'_, Scrambler> {
        self.scrambler.borrow_mut()
    }

    /// Counts a kind of registration, and fails it if a fault says so.
    pub fn check_call(&self, name: &str) -> Result<()> {
        let outcome = self.calls.check(name, &self.ledger, &self.config);
        if let Some(call) = self.calls.pending().iter().find(|call| call.starts_with("fi_")) {
            say(format_args!(
                "the device cannot fail {call}, which is libfabric's; the simulator can"
            ));
        }
        outcome
    }

    /// Takes one of a NIC's limited objects.
    pub fn lease(&self, nic: NicId, resource: Resource) -> Result<Lease> {
        let is_left = self.ledger.counters(nic).acquire(resource, self.config.limit(resource));
        is_left.then(|| Lease { ledger: self.ledger.clone(), nic, resource }).ok_or(ENOMEM)
    }

    /// Charges pinned host memory to the process. As in the kernel, each region pays for all its pages.
    pub fn lock(&self, bytes: u64) -> Result<()> {
        let total = self.locked_bytes.get() + bytes;
        (total <= self.config.max_locked_bytes).then(|| self.locked_bytes.set(total)).ok_or(ENOMEM)
    }

    pub fn unlock(&self, bytes: u64) {
        self.locked_bytes.set(self.locked_bytes.get() - bytes);
    }

    /// Has the next reply tell the process that the stand-in driver can let go of `runs`.
    pub fn unpin(&self, runs: &[Run]) {
        self.unpinned.borrow_mut().extend(runs);
    }

    pub fn take_unpinned(&self) -> Vec<Run> {
        self.unpinned.take()
    }
}

type CopyCall =
    unsafe extern "C" fn(i32, *const libc::iovec, u64, *const libc::iovec, u64, u64) -> isize;

fn errno_of(error: impl Into<io::Error>) -> Errno {
    Errno(error.into().raw_os_error().unwrap_or(libc::EIO))
}

/// One of a NIC's limited objects, which is given back when this is dropped.
pub struct Lease {
    ledger: Rc<Ledger>,
    nic: NicId,
    resource: Resource,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.ledger.counters(self.nic).release(self.resource, 1);
    }
}

/// An open `/dev/infiniband/uverbsN`. It is a sparse file, so that the keys by which rdma-core maps
/// rings and doorbells can be plain offsets.
pub struct DeviceFile {
    pub nic: NicId,
    pub inode: u64,
    file: OwnedFd,
    /// The first offset that has never been handed out.
    unused: Cell<u64>,
}

impl DeviceFile {
    pub fn open(nic: NicId) -> Result<Self> {
        let file = memfd_create("efa-device", MemfdFlags::CLOEXEC).map_err(errno_of)?;
        let inode = fstat(&file).map_err(errno_of)?.st_ino;
        Ok(Self { nic, inode, file, unused: Cell::new(0) })
    }

    /// Zeroed pages for a ring or a doorbell.
    pub fn pages(self: &Rc<Self>, len: usize) -> Result<Pages> {
        let (key, len) = (self.unused.get(), len.next_multiple_of(rustix::param::page_size()));
        self.unused.set(key + len as u64);
        ftruncate(&self.file, self.unused.get()).map_err(errno_of)?;
        let mapping = Mapping::part_of(&self.file, key, len).map_err(errno_of)?;
        Ok(Pages { key, len, mapping, file: self.clone() })
    }
}

impl AsFd for DeviceFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Memory that a process and the device both map.
pub struct Pages {
    pub key: u64,
    pub len: usize,
    mapping: Mapping,
    file: Rc<DeviceFile>,
}

impl Pages {
    /// The place of entry `index`, if the pages are an array of `T`.
    pub fn entry<T>(&self, index: usize) -> *mut T {
        assert!((index + 1) * size_of::<T>() <= self.len);
        self.mapping.start().cast::<T>().wrapping_add(index)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // Free the pages now. rdma-core unmaps them only after the command that destroys their
        // queue.
        let free = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(&self.file.file, free, self.key, self.len as u64);
    }
}
