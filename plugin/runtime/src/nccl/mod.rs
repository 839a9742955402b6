//! The NCCL that has loaded this library: its release, and the names by which it finds plugins.

mod default_name;
mod library;

use std::ffi::{OsStr, c_int, c_void};
use std::path::PathBuf;

use weft_tuner::{Nccl, Release};

pub(crate) use self::default_name::take_default_name;
use self::library::Library;

/// Asks the library that holds `function` for its version. A process may have several NCCLs, and
/// the loader's global scope may hold none, so this goes by a function that NCCL has passed in.
///
/// `net_table` is the version of the net table that NCCL has chosen, if any.
pub fn identify_nccl(function: *const c_void, net_table: Option<u8>) -> Nccl {
    let fits = |release: &Release| net_table.is_none_or(|table| table == release.net_table());
    match (version(function).and_then(Release::from_code).filter(fits), net_table) {
        (Some(release), _) => Nccl::Known(release),
        (None, Some(net_table)) => Nccl::Hidden { net_table },
        (None, None) => Nccl::Unknown,
    }
}

fn version(function: *const c_void) -> Option<c_int> {
    let (path, _) = library::containing(function)?;
    // The program itself cannot be opened by its path.
    let library = Library::loaded(path.as_os_str()).or_else(Library::program)?;
    type GetVersion = unsafe extern "C" fn(*mut c_int) -> c_int;
    let (address, mut code) = (library.symbol(c"ncclGetVersion")?, 0);
    // SAFETY: that is the signature of NCCL's function, and the pointer is to a local.
    let status = unsafe { std::mem::transmute::<*mut c_void, GetVersion>(address)(&mut code) };
    (status == 0).then_some(code)
}

/// The path by which the loader knows this library.
pub(crate) fn own_path() -> Option<PathBuf> {
    library::own().map(|(path, _)| path)
}

/// Whether NCCL would take a plugin of this `kind` from this library. It does only if the `value`
/// of that kind's variable neither leads to another library nor turns the kind off.
pub(crate) fn comes_here_for(kind: &str, value: Option<&str>, nccl: Nccl) -> bool {
    let release = nccl.release().unwrap_or(Release::NEWEST);
    let entries = release.library_names(kind, value.map(OsStr::new));
    // An empty name stands for the program.
    let open =
        |name: &OsStr| if name.is_empty() { Library::program() } else { Library::open(name) };
    let found = entries.iter().flatten().find_map(|name| open(name));
    found.map_or(!entries.is_empty(), |library| library.is_this_one())
}
