//! The driver's state, its error codes, and what every entry point does first.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use cuda_sys::{CUDA_SUCCESS, CUdevice, CUresult};

use crate::address_space::{AddressSpace, Pages};
use crate::context::Context;
use crate::knobs::Knobs;
use crate::memory::Region;
use crate::stream::Stream;
use crate::vmm::Handle;

pub type Code = CUresult;
pub type Result<T = ()> = std::result::Result<T, Code>;

macro_rules! errors {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        $(pub const $name: Code = $code;)*

        /// The name and the description of a code.
        pub fn describe(code: Code) -> Option<[&'static CStr; 2]> {
            let name = |name: &'static str| CStr::from_bytes_with_nul(name.as_bytes()).ok();
            match code {
                CUDA_SUCCESS => Some([c"CUDA_SUCCESS", c"no error"]),
                $($name => Some([name(concat!("CUDA_ERROR_", stringify!($name), "\0"))?, $text]),)*
                _ => None,
            }
        }
    };
}

errors! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"cuInit has not succeeded";
    DEINITIALIZED = 4, c"the driver is shutting down";
    NO_DEVICE = 100, c"there is no GPU";
    INVALID_DEVICE = 101, c"no such GPU";
    INVALID_CONTEXT = 201, c"no context, or the wrong one";
    INVALID_HANDLE = 400, c"no such handle";
    NOT_FOUND = 500, c"not found";
    NOT_READY = 600, c"not finished yet";
    CONTEXT_IS_DESTROYED = 709, c"the context was destroyed";
    HOST_MEMORY_ALREADY_REGISTERED = 712, c"the memory is registered already";
    HOST_MEMORY_NOT_REGISTERED = 713, c"the memory is not registered";
    NOT_PERMITTED = 800, c"operation not permitted";
    NOT_SUPPORTED = 801, c"operation not supported";
    STREAM_CAPTURE_UNSUPPORTED = 900, c"not permitted during a capture";
    UNKNOWN = 999, c"unknown error";
}

/// A place for a result, which the C caller may have left null.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or(INVALID_VALUE)?.write(value);
    Ok(())
}

pub fn require(condition: bool, otherwise: Code) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

pub struct State {
    pub knobs: Knobs,
    pub initialised: bool,
    pub contexts: HashMap<usize, Context>,
    pub streams: HashMap<usize, Stream>,
    pub addresses: AddressSpace,
    /// All memory that the driver knows, by first address. A VMM mapping counts; a reservation not.
    pub regions: BTreeMap<u64, Region>,
    /// The sizes of the VMM reservations, by first address.
    pub reservations: BTreeMap<u64, u64>,
    pub handles: HashMap<u64, Handle>,
    /// The CPU's addresses for GPU pages, each with the memory that it keeps alive.
    pub aliases: Vec<(u64, Arc<Pages>)>,
    pub device_waits: u64,
    pub stale_streams: u64,
    pub urgent_work: u64,
    calls: HashMap<&'static str, u64>,
    last_id: u64,
}

impl State {
    pub fn lock() -> MutexGuard<'static, Self> {
        static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| {
            Mutex::new(State {
                knobs: Knobs::from_environment(),
                initialised: false,
                contexts: HashMap::new(),
                streams: HashMap::new(),
                addresses: AddressSpace::new(),
                regions: BTreeMap::new(),
                reservations: BTreeMap::new(),
                handles: HashMap::new(),
                aliases: Vec::new(),
                device_waits: 0,
                stale_streams: 0,
                urgent_work: 0,
                calls: HashMap::new(),
                last_id: 0,
            })
        });
        STATE.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs the entry point `name`, unless the driver is not initialised or a knob makes it fail.
    pub fn enter(name: &'static str, body: impl FnOnce(&mut Self) -> Result) -> CUresult {
        const BEFORE_INIT: [&str; 5] = [
            "cuInit",
            "cuDriverGetVersion",
            "cuGetProcAddress",
            "cuGetErrorName",
            "cuGetErrorString",
        ];
        let mut state = Self::lock();
        *state.calls.entry(name).or_default() += 1;
        if name == "cuStreamSynchronize" {
            state = Self::delay(state);
        }
        if let Some(&code) = state.knobs.failing.get(name).or(state.knobs.failing.get("*")) {
            return code;
        }
        if !state.initialised && !BEFORE_INIT.contains(&name) {
            return NOT_INITIALIZED;
        }
        body(&mut state).err().unwrap_or(CUDA_SUCCESS)
    }

    /// Takes as long as the knobs make a stream wait take, while other threads go on.
    fn delay(mut state: MutexGuard<'static, Self>) -> MutexGuard<'static, Self> {
        let end = Instant::now() + state.knobs.wait_cost;
        while state.knobs.stalled {
            drop(state);
            thread::sleep(Duration::from_micros(100));
            state = Self::lock();
        }
        if state.knobs.wait_cost.is_zero() {
            return state;
        }
        drop(state);
        // The real driver spins too, and a sleep this short would overshoot several times.
        while Instant::now() < end {
            std::hint::spin_loop();
        }
        Self::lock()
    }

    /// A number that was never returned before, for a handle or a buffer id.
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn check_device(&self, device: CUdevice) -> Result {
        require((0..self.knobs.pci_bus_ids.len() as i32).contains(&device), INVALID_DEVICE)
    }

    pub fn count(&self, what: &str) -> u64 {
        match what {
            "contexts" => self.contexts.values().filter(|c| c.references > 0).count() as u64,
            "context_references" => {
                self.contexts.values().filter(|c| c.primary).map(|c| c.references).sum()
            }
            "allocations" => {
                (self.regions.len() + self.reservations.len() + self.handles.len()) as u64
            }
            "streams" => self.streams.len() as u64,
            "urgent_streams" => self.streams.values().filter(|s| s.urgent).count() as u64,
            "stale_streams" => self.stale_streams,
            "urgent_work" => self.urgent_work,
            "gpu_bytes" => self.regions.values().filter(|r| r.gpu().is_some()).map(|r| r.len).sum(),
            "device_waits" => self.device_waits,
            call => self.calls.get(call).copied().unwrap_or(0),
        }
    }
}
