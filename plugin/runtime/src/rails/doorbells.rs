//! Holding writes back, so that those of one rail share a doorbell.

use weft_fabric::{Refusal, Write};
use weft_protocol::{NicError, Op};

use super::state::Rails;

/// Writes that the protocol takes for posted, each with its rail.
#[derive(Default)]
pub(super) struct Held {
    pub is_holding: bool,
    pub writes: Vec<(u8, Write, Op)>,
}

impl Rails {
    /// Runs `body`, and then posts the writes that it has made. The rails must be on `efa-direct`.
    /// After an error a write is lost, and will have no completion.
    pub fn with_one_doorbell(&mut self, body: impl FnOnce(&mut Self)) -> Result<(), NicError> {
        self.held.is_holding = true;
        body(self);
        self.held.is_holding = false;
        self.post_held()
    }

    /// Posts the writes that are held. Those that a rail cannot take yet stay for the next call.
    #[inline]
    pub fn post_held(&mut self) -> Result<(), NicError> {
        let (mut place, mut busy_rails) = (0, 0_u8);
        while let Some(&(rail, write, op)) = self.held.writes.get(place) {
            let has_more = self.held.writes[place + 1..].iter().any(|later| later.0 == rail);
            let own = &mut self.set.own[usize::from(rail)];
            // SAFETY: the protocol keeps the route and the source of a write until it has completed.
            let posted = unsafe {
                match (busy_rails >> rail & 1 == 1, has_more) {
                    (true, _) => Err(Refusal::Busy),
                    (false, true) => own.write_with_more(write, op),
                    (false, false) => own.write(write, op),
                }
            };
            match posted {
                Ok(()) => _ = self.held.writes.remove(place),
                Err(Refusal::Busy | Refusal::Full) => {
                    (place, busy_rails) = (place + 1, busy_rails | 1 << rail)
                }
                Err(Refusal::Failed(error)) => {
                    self.held.writes.clear();
                    return Err(self.blame(rail.into(), *error));
                }
            }
        }
        Ok(())
    }
}
