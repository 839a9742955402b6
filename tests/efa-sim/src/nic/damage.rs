//! What the faults in force do to an operation.

use std::borrow::Cow;
use std::time::Duration;

use efa_model::paths::Paths;

use super::{Header, Id, Nics};
use crate::network::{ProcessId, network};

impl Header {
    /// Whether packets pass between the two ends of the operation, which these processes own.
    pub(super) fn has_path(&self, paths: &Paths, processes: [ProcessId; 2]) -> bool {
        let pids = || processes.map(|id| network().pid(id));
        let is_open = |nics| paths.is_open(&network().ledger, nics, pids());
        paths.is_intact() || self.nics().is_some_and(is_open)
    }

    /// How long slow NICs hold the operation up, if it starts now.
    pub(super) fn slowness(&self, paths: &mut Paths) -> Duration {
        self.nics().map(|nics| paths.slowness(nics, self.len)).unwrap_or_default()
    }
}

impl Nics {
    /// A packet's payload, with the middle byte of its operation changed if a fault says so.
    pub(super) fn as_received<'a>(&self, header: &Header, payload: &'a [u8]) -> Cow<'a, [u8]> {
        let damaged = |nic| self.paths.damaged_byte(nic, header.len, header.offset, payload);
        let mut received = Cow::Borrowed(payload);
        if let Some(middle) = header.target.nic().and_then(damaged) {
            received.to_mut()[middle] ^= 1;
        }
        received
    }

    /// Gives endpoint `id` a stray message beside this send, if a fault says so.
    pub(super) fn add_stray(&mut self, id: Id, from: ProcessId, header: Header, payload: &[u8]) {
        let stray =
            |nic| self.strays.beside((header, payload), nic, &self.paths, &mut self.scrambler);
        let Some((like, bytes)) = header.target.nic().and_then(stray) else { return };
        // The stray is not marked as the last packet of an operation, so no acknowledgement is
        // sent.
        let stray = Header { target: header.target, len: bytes.len(), last: false, ..like };
        let _ = self.match_receive(id, from, stray, &bytes);
    }
}
