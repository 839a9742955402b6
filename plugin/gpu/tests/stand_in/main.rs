//! The wrappers against the stand-in driver, a private copy of it for each test.

mod buffer;
mod classify;
mod driver;
mod export;
mod mover;

use std::ops::Range;

use parking_lot::{Mutex, MutexGuard};
use weft_gpu::{Driver, Identity, Memory};
use weft_test_gpu::{Buffer, Context, Cuda, StandIn};

/// Waits until no other test runs, and keeps the others waiting until this thread ends. Some tests listen
/// to the log, which is that of the whole process.
fn take_turn() {
    static RUNNING: Mutex<()> = Mutex::new(());
    thread_local!(static TURN: MutexGuard<'static, ()> = RUNNING.lock());
    TURN.with(|_| ());
}

/// An application that uses GPU 0, with no context current on this thread, and the plugin's driver.
struct Rig {
    stand_in: StandIn,
    cuda: Cuda,
    gpu: Context,
    driver: Driver,
}

impl Rig {
    fn new(knobs: &[(&str, &str)]) -> Self {
        take_turn();
        let stand_in = StandIn::new(knobs);
        let driver = Driver::load(Some(stand_in.path()), false).unwrap();
        let cuda = stand_in.cuda();
        Self { gpu: cuda.primary(0).unwrap(), stand_in, cuda, driver }
    }

    /// One of the application's contexts, as the plugin would have captured it.
    fn capture(&self, context: &Context) -> weft_gpu::Context {
        context.make_current().unwrap();
        let captured = self.driver.current_context().unwrap().unwrap();
        self.cuda.clear_current().unwrap();
        captured
    }

    fn classify(&self, buffer: &Buffer, part: Range<usize>) -> weft_gpu::Result<Memory> {
        self.driver.classify(buffer.address() + part.start as u64, part.len())
    }

    fn identity(&self, buffer: &Buffer, part: Range<usize>) -> Identity {
        match self.classify(buffer, part) {
            Ok(Memory::Device(memory)) => memory.identity,
            other => panic!("not GPU memory: {other:?}"),
        }
    }

    /// All of the application's state that the plugin could disturb.
    fn state(&self) -> (Option<usize>, [u64; 4]) {
        let counters = ["contexts", "context_references", "allocations", "device_waits"];
        (self.cuda.current().unwrap(), counters.map(|what| self.stand_in.count(what)))
    }
}
