//! Following a network's faults as they are injected, and the calls that they make fail.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::config::Config;
use crate::error::Result;
use crate::fault::{CallFault, Fault, parse};
use crate::ledger::Ledger;

/// One reader's place in the faults: those of `EFA_SIM_FAULTS`, then those injected since.
#[derive(Default)]
pub(crate) struct Script {
    /// One more than the number of injected bytes that have been read; zero at the start.
    place: AtomicUsize,
}

impl Script {
    pub fn has_unread(&self, ledger: &Ledger) -> bool {
        self.place.load(Relaxed) != ledger.script_len() + 1
    }

    /// The faults that this reader has not had yet.
    pub fn read(&self, ledger: &Ledger, config: &Config) -> Vec<Fault> {
        let end = ledger.script_len();
        let place = self.place.swap(end + 1, Relaxed);
        let mut faults = if place == 0 { config.faults.clone() } else { Vec::new() };
        let text = ledger.script(place.saturating_sub(1)..end);
        faults.extend(parse(&text).expect("a script is checked before it is injected"));
        faults
    }
}

/// The calls of one process that are due to fail.
pub struct CallFaults {
    pid: u32,
    script: Script,
    armed: AtomicBool,
    faults: Mutex<Vec<CallFault>>,
}

impl CallFaults {
    /// The call faults of the process `pid`.
    pub fn new(pid: u32) -> Self {
        Self { pid, script: Script::default(), armed: false.into(), faults: Mutex::default() }
    }

    /// Counts a call, and fails if its turn has come.
    pub fn check(&self, name: &str, ledger: &Ledger, config: &Config) -> Result<()> {
        if !self.script.has_unread(ledger) && !self.armed.load(Relaxed) {
            return Ok(());
        }
        let mut faults = self.faults.lock().unwrap();
        self.armed.store(true, Relaxed);
        for fault in self.script.read(ledger, config) {
            match fault {
                Fault::Call(call) if call.pid.is_none_or(|pid| pid == self.pid) => {
                    faults.push(call);
                }
                Fault::Clear => faults.clear(),
                _ => {}
            }
        }
        let mut result = Ok(());
        faults.retain_mut(|fault| {
            if fault.name != name {
                return true;
            }
            if fault.spared > 0 {
                fault.spared -= 1;
                return true;
            }
            result = Err(fault.errno);
            ledger.count_failed_call();
            fault.lasting
        });
        self.armed.store(!faults.is_empty(), Relaxed);
        result
    }

    /// The calls that were still due to fail at the last [`Self::check`].
    pub fn pending(&self) -> Vec<&'static str> {
        self.faults.lock().unwrap().iter().map(|fault| fault.name).collect()
    }
}
