//! Finds a table, and reaches a member of it whatever its version.
//!
//! A module that uses these macros defines an enum `Version` and the macro `in_every_version!`, and
//! then invokes `table!`.

use std::ffi::c_void;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::{Error, Result};

/// Opens the library at `path` with NCCL's flags, and finds the address of `symbol`.
///
/// # Safety
/// The library is sound to load.
pub(crate) unsafe fn open(path: &Path, symbol: String) -> Result<(Library, *const c_void)> {
    // SAFETY: the caller vouches for the library.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }
        .map_err(|error| Error::Load(error.to_string()))?;
    // SAFETY: only the symbol's address is taken.
    let found = unsafe { library.get::<*const c_void>(symbol.as_bytes()) };
    let address = *found.map_err(|_| Error::NoTable { path: path.to_owned(), symbol })?;
    Ok((library, address))
}

/// Reads a member in the listed versions, or in all of them, and evaluates the expression.
macro_rules! member {
    ($table:ident.$member:ident, |$it:ident| $($($version:ident)+ => $body:expr),+ $(; else $absent:expr)?) => {
        match $table.members {
            $($(Members::$version(members) => {
                // SAFETY: the table holds its library open.
                let $it = unsafe { (*members).$member };
                $body
            })+)+
            $(_ => $absent)?
        }
    };
    ($table:ident.$member:ident, |$it:ident| $body:expr) => {
        in_every_version!(member($table.$member, |$it|) $body)
    };
}

/// Calls a member with the arguments of the table's version.
macro_rules! call {
    ($table:ident.$member:ident $arguments:tt) => {
        in_every_version!(call($table.$member,) $arguments)
    };
    ($table:ident.$member:ident, $($($version:ident)+ => ($($argument:expr),*)),+ $(; else $absent:expr)?) => {
        member!($table.$member, |function| $($($version)+ => {
            let call = stringify!($member);
            let function = function.ok_or($crate::Error::Contract { call, fault: "is NULL" })?;
            // SAFETY: the caller vouches for the arguments.
            $crate::Code::check(call, unsafe { function($($argument),*) })
        }),+ $(; else $absent)?)
    };
}

/// Defines `Table` from the C struct of each version, with what net and GIN tables have in common.
macro_rules! table {
    ($($version:ident: $struct:ty),+ $(,)?) => {
        /// The table in the library's memory. It is read at each call, as NCCL reads it.
        #[derive(Clone, Copy)]
        enum Members {
            $($version(*const $struct)),+
        }

        /// An open library and one of its tables. Dropping it calls `dlclose`.
        pub struct Table {
            members: Members,
            version: Version,
            _library: libloading::os::unix::Library,
        }

        // SAFETY: the table is only read, and NCCL too calls its members from many threads.
        unsafe impl Send for Table {}
        // SAFETY: as for `Send`.
        unsafe impl Sync for Table {}

        impl Table {
            /// Opens the library at `path` with NCCL's flags, and finds the table.
            ///
            /// # Safety
            /// The library is sound to load, and its table is what its name says.
            pub unsafe fn load(path: &std::path::Path, version: Version) -> Result<Self> {
                // SAFETY: the caller vouches for the library.
                let (library, address) = unsafe { $crate::dispatch::open(path, version.symbol()) }?;
                let members = match version {
                    $(Version::$version => Members::$version(address.cast())),+
                };
                Ok(Self { members, version, _library: library })
            }

            /// Which table this is.
            pub fn version(&self) -> Version {
                self.version
            }

            /// The table's name, with which NCCL compares `NCCL_NET`.
            pub fn name(&self) -> Option<String> {
                let name = member!(self.name, |name| name);
                // SAFETY: a table's name is a C string.
                unsafe { $crate::opaque::string(name) }
            }

            /// `devices`.
            pub unsafe fn devices(&self, count: *mut c_int) -> Result<()> {
                call!(self.devices(count))
            }

            /// `getProperties`, into the struct that this version of the table fills.
            pub unsafe fn get_properties(&self, device: c_int, properties: *mut c_void) -> Result<()> {
                call!(self.getProperties(device, properties.cast()))
            }

            /// `closeListen`.
            pub unsafe fn close_listen(&self, listener: Opaque) -> Result<()> {
                call!(self.closeListen(listener))
            }

            /// Calls `getProperties` on poisoned memory, and reads it as the net table `layout` has it.
            pub(crate) fn properties(
                &self,
                device: c_int,
                layout: $crate::Version,
            ) -> Result<$crate::Properties> {
                // SAFETY: the memory can hold the struct of any version.
                let get = |memory| unsafe { self.get_properties(device, memory) };
                $crate::Properties::get(layout, get)
            }

            /// Calls `listen`, and checks that it gave a listener.
            ///
            /// # Safety
            /// `context` is what this version of the table takes in `listen`.
            pub(crate) unsafe fn start_listening(
                &self,
                context: Opaque,
                device: c_int,
                handle: &mut $crate::Handle,
            ) -> Result<$crate::opaque::Owned> {
                // SAFETY: the handle has NCCL's size, and `listener` is a local.
                $crate::opaque::Owned::create("listen", "gave no listener", |listener| unsafe {
                    self.listen(context, device, handle.as_mut_ptr(), listener)
                })
            }

            /// Calls `devices`, and checks that it gave a count.
            pub(crate) fn count_devices(&self) -> Result<c_int> {
                let mut count = -1;
                // SAFETY: the pointer is to a local.
                unsafe { self.devices(&mut count) }?;
                $crate::error::require(count >= 0, "devices", "gave no count").map(|()| count)
            }
        }
    };
}

pub(crate) use {call, member, table};
