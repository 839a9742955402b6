//! The layouts that Linux and EFA's hardware prescribe. Fields that the device has no use for are
//! gathered into padding.

/// Declares structs that are exchanged as bytes, each with the size that it must have.
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident = $size:literal { $($(#[$note:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub struct $name {
            $($(#[$note])* pub $field: $type,)*
        }

        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

pub mod queues;
pub mod verbs;
