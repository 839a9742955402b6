//! A stand-in for the CUDA driver, for tests on machines without a GPU.
//!
//! Link `libfake_cuda.so` as `libcuda.so.1` in a folder on `LD_LIBRARY_PATH`, or let
//! `weft-test-gpu` do it. It exports the driver's symbol names and `cuGetProcAddress`; the list
//! is in `exports.rs`. It runs no kernels.
//!
//! # What it holds its callers to
//!
//! - Device addresses fault when the CPU touches them. Only driver copies reach their bytes,
//!   which take no memory until they are written.
//! - Allocation, freeing, copies, streams and export fail without a current context. Export wants
//!   one on the memory's own GPU. Pointer and device attributes and the VMM calls need none.
//! - A stream works only in its own context, and not on the memory of another GPU.
//! - A freed address is the first to be used again, under a new buffer id.
//! - An asynchronous copy or store happens no sooner than it must: when its stream is synchronised, or
//!   queried a second time. One that involves pageable memory happens at once.
//! - VMM mappings are multiples of 2 MiB and need `cuMemSetAccess` before a copy. Pointer
//!   attributes give the reservation as the range, and call host VMM memory the device's.
//! - Export takes whole host pages of one `cuMemAlloc` allocation, or of fully mapped VMM memory
//!   that is RDMA-capable and has the same properties throughout.
//!
//! # DMA-BUFs
//!
//! An exported descriptor is a memfd that holds four native `u64`: the magic
//! `u64::from_ne_bytes(*b"FAKEDBUF")`, the device address of the buffer's byte 0, its length, and
//! the buffer id (pointer attribute 7) at that address.
//!
//! # Knobs
//!
//! Read from the environment at the first call. A bad value aborts the process.
//!
//! | Variable | Default | Meaning |
//! |---|---|---|
//! | `FAKE_CUDA_DEVICES` | 2 | How many GPUs. With 0, `cuInit` fails. |
//! | `FAKE_CUDA_PCI_BUS_IDS` | `0000:1A:00.0`, `1B`, ... | One address per GPU, with commas. Sets the count too. |
//! | `FAKE_CUDA_VERSION` | 13000 | The driver's version. Later entry points, attributes and flags are unknown to it. |
//! | `FAKE_CUDA_MISSING` | | Entry points that `cuGetProcAddress` does not find, with commas. |
//! | `FAKE_CUDA_FAIL` | | Calls that fail, each as `NAME` or `NAME=CODE`, with commas. Names have no `_v2`, and `*` is every call. |
//! | `FAKE_CUDA_GPUDIRECT` | 1 | Whether the GPUs support GPUDirect RDMA. |
//! | `FAKE_CUDA_VMM_RDMA` | 1 | Whether VMM memory can be RDMA-capable. |
//! | `FAKE_CUDA_DMABUF` | 1 | Whether the GPUs support DMA-BUF. |
//! | `FAKE_CUDA_PCIE_MAPPING` | 0 | Whether export accepts the flag for a PCIe mapping. |
//! | `FAKE_CUDA_C2C` | 0 | Whether the GPUs use the host's page tables, as those with a C2C link do. |
//! | `FAKE_CUDA_MAPS_IO` | 1 | Whether the process may map a device's memory into a GPU, as with `PeerMappingOverride`. |
//! | `FAKE_CUDA_CAPTURING` | 0 | Whether a graph is being captured, so that allocating, pinning, freeing and waiting for a stream fail outside relaxed mode. |
//! | `FAKE_CUDA_WAIT_US` | 0 | Microseconds that each `cuStreamSynchronize` takes. |
//! | `FAKE_CUDA_STALLED` | 0 | Whether `cuStreamSynchronize` blocks, until this is turned off. |
//!
//! # Exports that the real driver lacks
//!
//! - `int fakeCudaSet(const char *variable, const char *value)` turns a knob at run time, and
//!   returns 0 if it could.
//! - `uint64_t fakeCudaCount(const char *what)` counts the calls to an entry point, or else
//!   `contexts` (alive), `context_references` (to primary contexts), `allocations` (allocations,
//!   reservations and VMM handles alive), `streams` (alive), `urgent_streams` (those that are
//!   non-blocking and of the highest priority), `urgent_work` (calls that have named one of those),
//!   `gpu_bytes` (allocated on GPUs), `stale_streams` (uses of a destroyed stream, which
//!   can crash the real driver) or `device_waits` (calls so far that wait for the device or use
//!   the default stream).
//! - `void *fakeCudaMapPage(CUdeviceptr page)` lets the CPU at 64 KiB of RDMA-capable GPU memory,
//!   or returns null. It stays the same memory, even if the address is freed and used again, until
//!   `void fakeCudaUnmapPage(void *alias)`. The stand-in for GDRCopy is built on these.
//! - `CUresult fakeCudaMapRest(CUdeviceptr address, void **alias, size_t *len)` does the same from
//!   any address to the end of its allocation or mapping. The emulated EFA device pins memory so.

mod address_space;
mod context;
mod device;
mod exports;
mod knobs;
mod memory;
mod pointer;
mod state;
mod stream;
mod vmm;
