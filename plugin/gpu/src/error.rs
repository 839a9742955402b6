//! What can go wrong, in words that a user can act on.

use std::any::Any;

use crate::version::Version;

/// The result of anything that calls the driver.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of the driver, or memory that cannot be used.
#[allow(missing_docs)]
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("cannot load a CUDA driver (11.3 or newer) from {path}: {reason}")]
    Load { path: String, reason: String },
    #[error("this CUDA driver has no {0}")]
    MissingEntryPoint(&'static str),
    #[error("{call} failed: {name} ({description})")]
    Call { call: &'static str, code: u32, name: String, description: String },
    #[error("{len} bytes at {address:#x} run past the end of the address space")]
    Overflow { address: u64, len: usize },
    #[error("{len} bytes at {address:#x} run past their allocation, which ends at {end:#x}")]
    PastAllocation { address: u64, len: usize, end: u64 },
    #[error("{address:#x} is reserved for GPU memory, but none is mapped there")]
    Unmapped { address: u64 },
    #[error("{len} bytes at {address:#x} mix {first} and {second}; register each part by itself")]
    Mixed { address: u64, len: usize, first: String, second: String },
    #[error(
        "{address:#x} is managed memory (cudaMallocManaged), which can move while a NIC uses it; \
         allocate the buffer with ncclMemAlloc or cudaMalloc"
    )]
    Managed { address: u64 },
    #[error("{address:#x} is not GPU memory: it is host memory, or has been freed")]
    NotGpuMemory { address: u64 },
    #[error(
        "the GPU memory at {address:#x} is not capable of GPUDirect RDMA and has no DMA-BUF \
         ({reason}); allocate it with ncclMemAlloc or cudaMalloc, or with gpuDirectRDMACapable set"
    )]
    NotRdmaCapable { address: u64, reason: NoDmaBuf },
    #[error("the signal at {address:#x} is not aligned to 8 bytes")]
    Unaligned { address: u64 },
    #[error("cannot allocate {len} bytes of host memory to pin: {reason}")]
    HostMemory { len: usize, reason: String },
    #[error("a NIC could not copy within its own host: {0}")]
    Loopback(String),
    #[error("it is not known whether a signal was stored, since a NIC timed out: {0}")]
    StoreTimedOut(String),
    #[error("the GIN progress thread {0}")]
    Thread(String),
}

impl Error {
    /// Whether the driver refused the call because the process lacks a permission.
    pub fn is_not_permitted(&self) -> bool {
        matches!(self, Self::Call { code: cuda_sys::CUDA_ERROR_NOT_PERMITTED, .. })
    }
    /// Whether the driver or the system failed, rather than the caller passing unusable memory.
    pub fn is_system(&self) -> bool {
        matches!(
            self,
            Self::Load { .. }
                | Self::MissingEntryPoint(_)
                | Self::Call { .. }
                | Self::HostMemory { .. }
                | Self::Loopback(_)
                | Self::StoreTimedOut(_)
                | Self::Thread(_)
        )
    }
}

/// Why GPU memory cannot be handed to the NIC as a DMA-BUF.
#[allow(missing_docs)]
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoDmaBuf {
    #[error("DMA-BUF is switched off")]
    Disabled,
    #[error("the CUDA {0} driver cannot export a DMA-BUF, which takes 11.7 or newer")]
    OldDriver(Version),
    #[error("the GPU reports no DMA-BUF support, which takes NVIDIA's open kernel module")]
    Unsupported,
    #[error("Linux {0} cannot register a DMA-BUF with a NIC, which takes 5.12 or newer")]
    OldKernel(String),
    #[error("{0}")]
    Refused(Box<Error>),
}

/// The message of a panic that was caught with this `payload`.
pub fn panic_text(payload: &(dyn Any + Send)) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic")
}
