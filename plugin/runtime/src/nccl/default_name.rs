//! Answering to `libnccl-net.so`, which is what NCCL opens once it has forgotten the plugin's name.
//!
//! Before the loader searches for a name, it looks for a loaded library with that SONAME. And
//! `dlsym` also looks in a library's dependencies. So an empty library with that SONAME, which
//! depends on ours, leads NCCL back here. Ours cannot have the SONAME itself: `ldconfig` would then
//! make it the default plugin of the whole host.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use super::library::{self, Library};

const NAME: &str = "libnccl-net.so";

/// The start of an ELF header: the class, the byte order, the type of file and the machine.
type Identity = [u8; 24];

/// Makes `dlopen` of the default name give this library's tables, for the rest of the process.
pub(crate) fn take_default_name() -> io::Result<()> {
    /// The file stays open. If its descriptor were reused, the loader would take the new file's
    /// path in `/proc` for this library.
    static TAKEN: Mutex<Option<File>> = Mutex::new(None);
    let mut taken = TAKEN.lock();
    if taken.is_some() {
        return Ok(());
    }
    if let Some(holder) = Library::loaded(NAME.as_ref()) {
        let other = || io::Error::other(format!("another {NAME} is loaded"));
        return holder.is_this_one().then_some(()).ok_or_else(other);
    }
    let (path, start) = library::own().ok_or_else(|| io::Error::other("its path is unknown"))?;
    // SAFETY: a library's first page holds its ELF header, and this one is never unloaded.
    let identity = unsafe { start.cast::<Identity>().read() };
    let mut file = File::from(memfd_create(NAME, MemfdFlags::CLOEXEC)?);
    file.write_all(&empty_library(identity, path.as_os_str().as_bytes()))?;

    // The path has our pid and not `self`, since a debugger opens it from another process.
    let path = std::fs::canonicalize("/proc/self")?.join(format!("fd/{}", file.as_raw_fd()));
    let refusal = || io::Error::other(format!("the loader refuses {}", path.display()));
    std::mem::forget(Library::open(path.as_os_str()).ok_or_else(refusal)?);
    *taken = Some(file);
    Ok(())
}

/// A 64-bit ELF file with the SONAME [`NAME`] and no code or symbols, which depends on `needed`.
fn empty_library(identity: Identity, needed: &[u8]) -> Vec<u8> {
    const HEADER: u64 = size_of::<libc::Elf64_Ehdr>() as u64;
    const SEGMENT: u64 = size_of::<libc::Elf64_Phdr>() as u64;
    const SYMBOL: u64 = size_of::<libc::Elf64_Sym>() as u64;
    // Where each part starts: three segments, seven entries and their end, and the null symbol.
    const DYNAMIC: u64 = HEADER + 3 * SEGMENT;
    const SYMBOLS: u64 = DYNAMIC + 8 * 16;
    const HASH: u64 = SYMBOLS + SYMBOL;
    const STRINGS: u64 = HASH + 16;
    const DT_NEEDED: u64 = 1;
    const DT_HASH: u64 = 4;
    const DT_STRTAB: u64 = 5;
    const DT_SYMTAB: u64 = 6;
    const DT_STRSZ: u64 = 10;
    const DT_SYMENT: u64 = 11;
    const DT_SONAME: u64 = 14;

    let strings = [b"\0", NAME.as_bytes(), b"\0", needed, b"\0"].concat();
    let mut file = identity.to_vec();
    // No entry point, the segments' place, no sections and no flags; then the sizes and counts.
    file.extend([0, HEADER, 0].map(u64::to_ne_bytes).as_flattened());
    file.extend(0_u32.to_ne_bytes());
    file.extend([HEADER as u16, SEGMENT as u16, 3, 0, 0, 0].map(u16::to_ne_bytes).as_flattened());
    for (kind, start, size, alignment) in [
        (libc::PT_LOAD, 0, STRINGS + strings.len() as u64, rustix::param::page_size() as u64),
        (libc::PT_DYNAMIC, DYNAMIC, SYMBOLS - DYNAMIC, 8),
        // Without this segment, the loader would make every stack executable.
        (libc::PT_GNU_STACK, 0, 0, 16),
    ] {
        file.extend([kind, libc::PF_R | libc::PF_W].map(u32::to_ne_bytes).as_flattened());
        file.extend(
            [start, start, start, size, size, alignment].map(u64::to_ne_bytes).as_flattened(),
        );
    }
    let entries = [
        [DT_SONAME, 1],
        [DT_NEEDED, NAME.len() as u64 + 2],
        [DT_SYMTAB, SYMBOLS],
        [DT_SYMENT, SYMBOL],
        [DT_HASH, HASH],
        [DT_STRTAB, STRINGS],
        [DT_STRSZ, strings.len() as u64],
    ];
    file.extend(entries.as_flattened().iter().flat_map(|word| word.to_ne_bytes()));
    file.resize(HASH as usize, 0);
    // One bucket and one chain, both empty.
    file.extend([1_u32, 1, 0, 0].map(u32::to_ne_bytes).as_flattened());
    file.extend(strings);
    file
}
