//! Which memory a DMA-BUF stands for. A real DMA-BUF cannot be mapped, so the rigs reach the memory
//! by its address.

use std::os::fd::{AsRawFd, BorrowedFd};

use super::buffer_id;
use super::driver::entry_points;
use crate::error::{EBADF, EINVAL, Errno};

/// The file system type of the kernel's DMA-BUFs.
const DMA_BUF_MAGIC: u32 = 0x444d_4142;

entry_points! {
    /// The entry point that only `tests/shareable-cuda` has.
    Exports, exports {
        shareableCudaExportedFrom(i32, &mut u64);
    }
}

/// Bytes of a DMA-BUF that are to be registered.
#[derive(Clone, Copy)]
pub struct DmaBufRange {
    /// A descriptor of this process.
    pub fd: i32,
    /// The address by which transfers would name byte 0 of the DMA-BUF.
    pub base: u64,
    /// Where the range starts in the DMA-BUF.
    pub offset: u64,
    /// The length in bytes.
    pub len: u64,
}

impl DmaBufRange {
    /// A range that comes with no address, as a counter does. A real DMA-BUF is known only if
    /// `tests/shareable-cuda` has seen its export.
    pub fn nameless(fd: i32, offset: u64, len: u64) -> Self {
        let mut base = 0;
        // SAFETY: the call writes at most one number.
        exports().map(|it| unsafe { (it.shareableCudaExportedFrom)(fd, &mut base) });
        Self { fd, base, offset, len }
    }
    /// The address of the range in this process, or the error that the kernel would give, and why.
    /// With `any_file`, a descriptor is accepted even if it is not recognised as a DMA-BUF.
    pub fn address(self, any_file: bool) -> Result<u64, (Errno, String)> {
        let Self { fd, base, offset, len } = self;
        // SAFETY: this only asks whether the number is an open descriptor.
        if fd < 0 || unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 {
            return Err((EBADF, format!("the DMA-BUF descriptor {fd} is closed")));
        }
        let invalid = |why: String| (EINVAL, why);
        if !base.is_multiple_of(rustix::param::page_size() as u64) {
            return Err(invalid("base_addr, which names byte 0, is not page-aligned".into()));
        }
        // SAFETY: the descriptor is open, and whoever registers it keeps it so during the call.
        let file = unsafe { BorrowedFd::borrow_raw(fd) };
        let (first_byte, size) = match stand_in_extent(file).map_err(invalid)? {
            Some(extent) => extent,
            None => (base, kernel_size(file, any_file).map_err(invalid)?),
        };
        if offset.checked_add(len).is_none_or(|end| end > size) {
            return Err(invalid(format!(
                "{len} bytes at offset {offset} exceed a DMA-BUF of {size}"
            )));
        }
        Ok(first_byte + offset)
    }
}

/// The address and size of a DMA-BUF from the stand-in driver.
fn stand_in_extent(file: BorrowedFd) -> Result<Option<(u64, u64)>, String> {
    let mut record = [[0u8; 8]; 4];
    if rustix::io::pread(file, record.as_flattened_mut(), 0) != Ok(32) || record[0] != *b"FAKEDBUF"
    {
        return Ok(None);
    }
    let [_, address, size, id] = record.map(u64::from_ne_bytes);
    if buffer_id(address) != Some(id) {
        return Err("the memory of this DMA-BUF has been freed".into());
    }
    Ok(Some((address, size)))
}

/// The size of a real DMA-BUF, if the kernel tells.
fn kernel_size(file: BorrowedFd, any_file: bool) -> Result<u64, String> {
    let kind = rustix::fs::fstatfs(file).map_or(0, |stat| stat.f_type as u32);
    let name =
        std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap_or_default();
    if kind != DMA_BUF_MAGIC && !name.to_string_lossy().contains("dmabuf") {
        let why = format!("{name:?}, of file system {kind:#x}, is not a DMA-BUF");
        return if any_file { Ok(u64::MAX) } else { Err(why) };
    }
    let size = rustix::fs::seek(file, rustix::fs::SeekFrom::End(0));
    Ok(size.ok().filter(|&size| size > 0).unwrap_or(u64::MAX))
}
