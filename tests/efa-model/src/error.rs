//! The ways in which a rig fails: an error from a call, a status in a completion, and an abort.

use std::fmt::Display;
use std::io::Write;

use libfabric_sys as fi;

/// A positive error number. libfabric's are those of Linux, and some of its own above them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

/// The outcome of a call.
pub type Result<T> = std::result::Result<T, Errno>;

macro_rules! errnos {
    ($($name:ident = $value:ident),* $(,)?) => {
        $(
            #[doc = concat!("`", stringify!($value), "`.")]
            pub const $name: Errno = Errno(fi::$value as _);
        )*

        impl Errno {
            /// Reads a name such as `ENOMEM` or `FI_ENOMEM`, or a number.
            pub fn named(name: &str) -> Option<Self> {
                match name.trim_start_matches("FI_") {
                    $(stringify!($name) => Some($name),)*
                    number => number.parse().ok().filter(|&number| number > 0).map(Self),
                }
            }
        }
    };
}

errnos! {
    EAGAIN = FI_EAGAIN, EAVAIL = FI_EAVAIL, EBADF = FI_EBADF, EBADFLAGS = FI_EBADFLAGS,
    EBUSY = FI_EBUSY, ECANCELED = FI_ECANCELED, ECONNABORTED = FI_ECONNABORTED, EFAULT = FI_EFAULT,
    EHOSTUNREACH = FI_EHOSTUNREACH, EINVAL = FI_EINVAL, EIO = FI_EIO, EMSGSIZE = FI_EMSGSIZE,
    ENOAV = FI_ENOAV, ENOCQ = FI_ENOCQ, ENODATA = FI_ENODATA, ENODEV = FI_ENODEV,
    ENOMEM = FI_ENOMEM, ENOPROTOOPT = FI_ENOPROTOOPT, ENORX = FI_ENORX, ENOSYS = FI_ENOSYS,
    ENOTCONN = FI_ENOTCONN, EOPBADSTATE = FI_EOPBADSTATE, EOPNOTSUPP = FI_EOPNOTSUPP,
    ETOOSMALL = FI_ETOOSMALL, ETRUNC = FI_ETRUNC,
}

/// How the NIC ended an operation. The numbers are EFA's `prov_errno`, and
/// [`Self::explain`] says what each means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Status {
    Ok = 0,
    Flushed = 1,
    BrokenQueue = 2,
    UnsupportedOperation = 3,
    BadAddressHandle = 4,
    BadLocalKey = 5,
    BadLocalLength = 6,
    BadRemoteAddress = 7,
    NoSuchQp = 9,
    ReceiverNotReady = 10,
    BadRemoteLength = 11,
    RemoteFailure = 12,
    Unresponsive = 13,
    UnknownPeer = 14,
    Unreachable = 15,
    FeatureMismatch = 18,
    /// The `efa` fabric's software cut a message to fit its receive.
    Truncated = 4096,
}

impl Status {
    /// The `err` field that goes with this status, and a description.
    pub fn explain(self) -> (Errno, &'static str) {
        match self {
            Self::Ok => (Errno(0), "success"),
            Self::Flushed => (ECANCELED, "cancelled"),
            Self::BrokenQueue => (EIO, "the send queue holds no valid entry"),
            Self::UnsupportedOperation => (EOPNOTSUPP, "this NIC cannot do that"),
            Self::BadAddressHandle => (EINVAL, "the address was removed"),
            Self::BadLocalKey => (EINVAL, "bad local key, range or access"),
            Self::BadLocalLength => (EMSGSIZE, "the message is too long for this receive"),
            Self::BadRemoteAddress => (EINVAL, "bad remote key, range or access"),
            Self::NoSuchQp => (ENOTCONN, "the remote queue pair does not exist"),
            Self::ReceiverNotReady => (ENORX, "the peer has no receive posted"),
            Self::BadRemoteLength => (EMSGSIZE, "the remote receive is too short"),
            Self::RemoteFailure => (EIO, "the peer's NIC could not place it"),
            Self::Unresponsive => (ECONNABORTED, "the peer has stopped answering"),
            Self::UnknownPeer => (ENOTCONN, "the target has not inserted the initiator"),
            Self::Unreachable => (EHOSTUNREACH, "the peer never answered"),
            Self::FeatureMismatch => (EINVAL, "the two ends disagree on a feature"),
            Self::Truncated => (ETRUNC, "the message was cut to fit this receive"),
        }
    }
}

/// Writes one line to standard error, in one piece.
pub fn say(what: impl Display) {
    let line = format!("efa-sim[{}]: {what}\n", std::process::id());
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Ends the process because the rig itself cannot go on.
pub fn fatal(what: impl Display) -> ! {
    say(what);
    std::process::abort()
}
