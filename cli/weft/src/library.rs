//! Opens C libraries at run time.

use std::path::Path;

use anyhow::Result;
use libloading::Library;

/// Opens a library and never closes it, since neither CUDA nor NCCL survives being unloaded.
pub fn open(path: &Path) -> Result<&'static Library> {
    // SAFETY: callers name only the CUDA driver, GDRCopy, NCCL or Weft, which are sound to load.
    Ok(Box::leak(Box::new(unsafe { Library::new(path) }?)))
}

/// Declares a struct of C functions, and a `load` that finds them by name.
macro_rules! functions {
    ($name:ident { $($function:ident($($argument:ty),*) -> $result:ty;)+ }) => {
        #[expect(non_snake_case, reason = "the fields are named as the symbols are")]
        struct $name {
            $($function: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl $name {
            fn load(path: &std::path::Path) -> anyhow::Result<Self> {
                let library = $crate::library::open(path)?;
                // SAFETY: the types are those of the C declarations, and the library stays open.
                Ok(unsafe { Self { $($function: *library.get(stringify!($function).as_bytes())?,)+ } })
            }
        }
    };
}
pub(crate) use functions;
