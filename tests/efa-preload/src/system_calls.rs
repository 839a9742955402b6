//! The C library's functions through which rdma-core finds, opens and commands a device.
//!
//! Whatever is not about a device goes straight to the kernel. `open` and `ioctl` are variadic in C,
//! but on Linux their third argument is passed as any other.

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong};
use std::io;
use std::os::fd::IntoRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use efa_model::nic::MAX_NICS;
use libc::{AT_FDCWD, stat as Stat, syscall};

use crate::connection;

/// The one request that rdma-core makes of a device file.
const VERBS_IOCTL: u32 = 0xc018_1b01;

/// The file system of the device files, and for each NIC the inode of the one last opened.
static FILE_SYSTEM: AtomicU64 = AtomicU64::new(0);
static INODES: [AtomicU64; MAX_NICS] = [const { AtomicU64::new(0) }; MAX_NICS];

/// The NIC whose device file is at `path`, or `ENOENT` if this process does not see that NIC.
/// `None` for any other path. A real device is never let through.
///
/// # Safety
/// `path` is a C string or null.
unsafe fn nic_at(path: *const c_char) -> Option<io::Result<u8>> {
    // SAFETY: the pointer is not null, so the caller promises a C string.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    let number = path.to_str().ok()?.strip_prefix("/dev/infiniband/uverbs")?.parse::<u8>().ok();
    let nics = connection::config().into_iter().flat_map(|config| &config.nics);
    let found = nics.map(|(nic, _)| nic.index).find(|&index| Some(index) == number);
    Some(found.ok_or(io::Error::from_raw_os_error(libc::ENOENT)))
}

/// Returns an outcome as C does: the value, or -1 with `errno` set.
fn status(outcome: io::Result<c_int>) -> c_int {
    outcome.unwrap_or_else(|error| {
        // SAFETY: every thread has an `errno`.
        unsafe { *libc::__errno_location() = error.raw_os_error().unwrap_or(libc::EIO) };
        -1
    })
}

fn real_status_of(fd: c_int) -> io::Result<Stat> {
    // SAFETY: zeros are a valid `stat`, and the kernel fills it.
    unsafe {
        let mut found = std::mem::zeroed::<Stat>();
        let is_open = syscall(libc::SYS_fstat, fd, &raw mut found) == 0;
        is_open.then_some(found).ok_or_else(io::Error::last_os_error)
    }
}

fn describe_device(out: &mut Stat, nic: usize) {
    let (major, minor) = weft_profiles::verbs_device(nic);
    (out.st_mode, out.st_rdev) = (libc::S_IFCHR | 0o666, libc::makedev(major, minor));
}

/// # Safety
/// As for the C library's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the caller passes a C string.
    let Some(nic) = (unsafe { nic_at(path) }) else {
        // SAFETY: the system call gets the arguments that the caller gave `open`.
        return unsafe { syscall(libc::SYS_openat, AT_FDCWD, path, flags, mode) } as c_int;
    };
    status(nic.and_then(|nic| {
        let fd = connection::open(nic)?.into_raw_fd();
        let file = real_status_of(fd)?;
        FILE_SYSTEM.store(file.st_dev, Relaxed);
        INODES[usize::from(nic)].store(file.st_ino, Relaxed);
        Ok(fd)
    }))
}

/// # Safety
/// As for the C library's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, out: *mut Stat) -> c_int {
    // SAFETY: the caller vouches for the path, and has room for a `stat`.
    unsafe {
        let Some(nic) = nic_at(path) else {
            return syscall(libc::SYS_newfstatat, AT_FDCWD, path, out, 0) as c_int;
        };
        status(nic.map(|nic| {
            out.write_bytes(0, 1);
            describe_device(&mut *out, nic.into());
            0
        }))
    }
}

/// # Safety
/// As for the C library's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn fstat(fd: c_int, out: *mut Stat) -> c_int {
    status(real_status_of(fd).map(|mut found| {
        let nic = INODES.iter().position(|inode| inode.load(Relaxed) == found.st_ino);
        if let Some(nic) = nic.filter(|_| found.st_dev == FILE_SYSTEM.load(Relaxed)) {
            describe_device(&mut found, nic);
        }
        // SAFETY: the caller has room for a `stat`.
        unsafe { out.write(found) };
        0
    }))
}

/// Defines the other names of `open`, `stat` and `fstat`. Before glibc 2.33 the last two took a
/// version as their first argument.
macro_rules! aliases {
    ($($alias:ident($($version:ident)?) = $function:ident($($arg:ident: $type:ty),*);)*) => {$(
        /// # Safety
        /// As for the C library's function.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $alias($($version: c_int,)? $($arg: $type),*) -> c_int {
            // SAFETY: the alias has the same contract as the function.
            unsafe { $function($($arg),*) }
        }
    )*};
}

aliases! {
    open64() = open(path: *const c_char, flags: c_int, mode: c_uint);
    stat64() = stat(path: *const c_char, out: *mut Stat);
    __xstat(_version) = stat(path: *const c_char, out: *mut Stat);
    __xstat64(_version) = stat(path: *const c_char, out: *mut Stat);
    fstat64() = fstat(fd: c_int, out: *mut Stat);
    __fxstat(_version) = fstat(fd: c_int, out: *mut Stat);
    __fxstat64(_version) = fstat(fd: c_int, out: *mut Stat);
}

/// # Safety
/// As for the C library's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: u64) -> c_int {
    if request as u32 != VERBS_IOCTL {
        // SAFETY: the caller vouches for the argument.
        return unsafe { syscall(libc::SYS_ioctl, fd, request, argument) } as c_int;
    }
    status(real_status_of(fd).and_then(|file| connection::ioctl(file.st_ino, argument)).map(|()| 0))
}

/// Refuses RDMA netlink sockets. libibverbs asks netlink for the devices, and reads sysfs only if
/// that fails.
#[unsafe(no_mangle)]
extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    if (family, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA) {
        return status(Err(io::Error::from_raw_os_error(libc::EPROTONOSUPPORT)));
    }
    // SAFETY: the call takes no pointer.
    unsafe { syscall(libc::SYS_socket, family, kind, protocol) as c_int }
}
