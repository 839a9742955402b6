//! One thread of a GPU kernel, played by the CPU. It knows only an address on the GPU, and finds
//! everything else by the offsets in NCCL's headers. The offsets are spelled out again here, so
//! that the test does not depend on the plugin's copy of them.

use std::ffi::c_int;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use libloading::Library;
use weft_tests::until;

use super::Window;

// SAFETY: the library is the stand-in driver, which is loaded already.
static DRIVER: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

const CONTEXT_BYTES: u64 = 240;
/// Where a context has its two endpoints.
const DATA: u64 = 0;
const PUT_VALUE: u64 = 80;
/// A NIC's counts wrap at this.
const WRAP: u64 = 1 << 31;
const READ: u8 = 1;
const WRITE: u8 = 2;

/// A window, and an offset into it.
type At<'a> = (&'a Window<'a>, usize);

/// What goes with a put.
#[derive(Clone, Copy, Default)]
pub struct Action {
    /// The target's signal that the put raises.
    pub signal: Option<u64>,
    /// The local counter that the put raises when it has finished.
    pub counter: Option<u64>,
}

impl Action {
    pub const NONE: Self = Self { signal: None, counter: None };

    pub fn signal(index: u64) -> Self {
        Self { signal: Some(index), counter: None }
    }
}

#[derive(Clone, Copy)]
struct Buffer {
    address: u64,
    key: u32,
}

enum Local {
    Buffer(Buffer),
    Inline(u64),
}

pub struct Kernel {
    context: u64,
    backend: c_int,
}

impl Kernel {
    pub fn new(contexts: u64, index: usize, backend: c_int) -> Self {
        Self { context: contexts + index as u64 * CONTEXT_BYTES, backend }
    }

    pub fn rail(&self) -> u64 {
        load(self.context + 192, 4)
    }

    pub fn put(&self, peer: usize, to: At, from: At, len: usize, action: Action) {
        let endpoint = action.counter.map_or(self.context + DATA, |index| self.counter(index));
        self.post(
            endpoint,
            WRITE,
            (peer, action.signal),
            self.remote(to, peer),
            Local::Buffer(self.local(from)),
            len,
        );
    }

    /// An empty write, from our scratch space to the peer's.
    pub fn signal(&self, peer: usize, index: u64) {
        let from = Buffer {
            address: load(self.context + 208, 8),
            key: load(self.context + 196, 4) as u32,
        };
        let to = Buffer {
            address: load(load(self.context + 216, 8) + 8 * peer as u64, 8),
            key: load(load(self.context + 224, 8) + 4 * peer as u64, 4) as u32,
        };
        self.post(self.context + DATA, WRITE, (peer, Some(index)), to, Local::Buffer(from), 0);
    }

    pub fn put_value(&self, peer: usize, to: At, value: u64, signal: Option<u64>) {
        let endpoint = self.context + PUT_VALUE;
        let from = if self.backend == 1 {
            let slot = self.await_room(endpoint) % load(endpoint + 64, 4);
            let address = load(endpoint + 72, 8) + slot * load(self.context + 236, 4);
            store(address, value, 8);
            Local::Buffer(Buffer { address, key: load(self.context + 232, 4) as u32 })
        } else {
            Local::Inline(value)
        };
        self.post(endpoint, WRITE, (peer, signal), self.remote(to, peer), from, 8);
    }

    pub fn get(&self, peer: usize, from: At, to: At, len: usize) {
        self.post(
            self.context + DATA,
            READ,
            (peer, None),
            self.remote(from, peer),
            Local::Buffer(self.local(to)),
            len,
        );
    }

    /// Waits until all that this context has posted has ended.
    #[track_caller]
    pub fn flush(&self) {
        let counters = (0..load(self.context + 176, 4)).map(|index| self.counter(index));
        for endpoint in [self.context + DATA, self.context + PUT_VALUE].into_iter().chain(counters)
        {
            until(|| (unfinished(endpoint) == 0).then_some(()));
        }
    }

    pub fn read_signal(&self, index: u64) -> u64 {
        read(self.signal_handle(index))
    }

    pub fn read_counter(&self, index: u64) -> u64 {
        read(self.counter(index))
    }

    /// Waits for the signal to reach `value`, which it must not pass.
    #[track_caller]
    pub fn await_signal(&self, index: u64, value: u64) {
        assert_eq!(until(|| Some(self.read_signal(index)).filter(|&now| now >= value)), value);
    }

    pub fn reset_signal(&self, index: u64) {
        let handle = self.signal_handle(index);
        store(handle + 88, load(load(handle + 80, 8), 8), 8);
    }

    /// Round `round` of a barrier on signals `first` and `first` + 1, which take turns.
    #[track_caller]
    pub fn barrier(&self, first: u64, round: u64) {
        let (ranks, index) = (load(self.context + 184, 4), first + round % 2);
        (0..ranks as usize).for_each(|peer| self.signal(peer, index));
        until(|| (self.read_signal(index) >= (round / 2 + 1) * ranks).then_some(()));
    }

    fn counter(&self, index: u64) -> u64 {
        assert!(index < load(self.context + 176, 4));
        load(load(self.context + 160, 8) + 8 * index, 8)
    }

    fn signal_handle(&self, index: u64) -> u64 {
        assert!(index < load(self.context + 180, 4));
        load(load(self.context + 168, 8) + 8 * index, 8)
    }

    fn on_rail(&self, window: &Window) -> u64 {
        load(window.address + 8 * self.rail(), 8)
    }

    fn local(&self, (window, offset): At) -> Buffer {
        let window = self.on_rail(window);
        Buffer { address: load(window + 8, 8) + offset as u64, key: load(window, 4) as u32 }
    }

    fn remote(&self, (window, offset): At, peer: usize) -> Buffer {
        let part = self.on_rail(window) + 16 + 16 * peer as u64;
        Buffer { address: load(part, 8) + offset as u64, key: load(part + 8, 4) as u32 }
    }

    /// Waits until the send queue has room, and returns the number of the next work request.
    fn await_room(&self, endpoint: u64) -> u64 {
        until(|| (unfinished(endpoint) < load(endpoint + 64, 4)).then_some(()));
        load(load(endpoint, 8) + 40, 4)
    }

    fn post(
        &self,
        endpoint: u64,
        operation: u8,
        (peer, signal): (usize, Option<u64>),
        remote: Buffer,
        local: Local,
        len: usize,
    ) {
        let (queue, number) = (load(endpoint, 8), self.await_room(endpoint));
        let target =
            signal.map_or(0, |index| 1 + index) * load(self.context + 184, 4) + peer as u64;
        let of_target = |table: u64, bytes: usize| {
            load(load(endpoint + table, 8) + target * bytes as u64, bytes)
        };
        let offset = |at: u64, in_version_1| {
            if self.backend == 1 { in_version_1 } else { load(queue + at, 1) as usize }
        };
        let mut entry = [0u8; 128];
        let mut set = |at: usize, value: u64, bytes: usize| {
            entry[at..at + bytes].copy_from_slice(&value.to_le_bytes()[..bytes])
        };
        let mut set_buffer = |at, Buffer { address, key }, key_bytes| {
            set(at, len as u64, 4);
            set(at + 4, key.into(), key_bytes);
            set(at + 8, address, 8);
        };
        set_buffer(offset(64, 32), remote, 4);
        let (inline_bit, count, entry_bytes) = match local {
            Local::Buffer(buffer) => {
                set_buffer(offset(65, 48), buffer, 3);
                (0, 1, 64)
            }
            Local::Inline(value) => {
                assert!(
                    load(queue + 72, 4) >= 8 && offset(68, 0) > 0,
                    "the queue takes no inline write"
                );
                set(offset(68, 0), value, 8);
                (1 << 5, 8, load(queue + 80, 2))
            }
        };
        set(0, number, 2);
        set(2, u64::from(operation) | inline_bit | 1 << 7, 1);
        set(3, (number >> load(queue + 20, 4) & 1) | 0b11100, 1);
        set(4, of_target(24, 2), 2);
        set(6, count, 2);
        set(12, of_target(16, 2), 2);
        set(16, of_target(32, 4), 4);
        assert!(load(queue + 24, 4) > 0, "no batch may be rung");
        let slot = load(queue + 48, 8) + (number & load(queue + 16, 4)) * entry_bytes;
        store(queue + 40, number + 1, 4);
        store(endpoint + 56, load(endpoint + 56, 8) + 1, 8);
        // SAFETY: the slot and the doorbell lie in the NIC's pages, and the doorbell is an aligned
        // word.
        unsafe {
            mapped(slot).copy_from(entry.as_ptr(), entry_bytes as usize);
            AtomicU32::from_ptr(mapped(load(queue + 56, 8)).cast())
                .store(number as u32 + 1, Ordering::Release);
        }
    }
}

fn unfinished(endpoint: u64) -> u64 {
    load(endpoint + 56, 8).wrapping_sub(load(load(endpoint + 48, 8), 8)) % WRAP
}

/// The count behind a signal's or a counter's handle, since its last reset.
fn read(handle: u64) -> u64 {
    load(load(handle + 80, 8), 8) - load(handle + 88, 8)
}

fn load(address: u64, bytes: usize) -> u64 {
    assert_ne!(address, 0);
    let mut value = 0u64;
    copy(&raw mut value as u64, address, bytes);
    value
}

fn store(address: u64, value: u64, bytes: usize) {
    copy(address, &raw const value as u64, bytes);
}

fn copy(to: u64, from: u64, bytes: usize) {
    type Copy = unsafe extern "C" fn(u64, u64, usize) -> c_int;
    // SAFETY: `Copy` is the function's signature. One side is a local of 8 bytes, and the stand-in
    // checks the other.
    assert_eq!(unsafe { DRIVER.get::<Copy>(b"cuMemcpy").unwrap()(to, from, bytes) }, 0);
}

/// The CPU's pointer for an `address` that must have been mapped for the GPU.
fn mapped(address: u64) -> *mut u8 {
    type Find = unsafe extern "C" fn(*mut u64, u64, u32) -> c_int;
    let mut on_gpu = 0;
    // SAFETY: `Find` is the function's signature, and the pointer is to a local.
    let code = unsafe {
        DRIVER.get::<Find>(b"cuMemHostGetDevicePointer_v2").unwrap()(&mut on_gpu, address, 0)
    };
    assert_eq!((code, on_gpu), (0, address), "a GPU could not reach it");
    address as *mut u8
}
