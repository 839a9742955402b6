//! Holding writes back, so that those of one rail share a doorbell.

use weft_fabric::Refusal;
use weft_protocol::NicError;

use super::state::Rails;

impl Rails {
    /// Runs `body`, and then posts the writes that it has made. The rails must be on `efa-direct`.
    /// Writes that a rail cannot take yet stay for the next call. After an error the held writes
    /// are lost, and will have no completions.
    pub fn with_one_doorbell(&mut self, body: impl FnOnce(&mut Self)) -> Result<(), NicError> {
        self.held.is_holding = true;
        body(self);
        self.held.is_holding = false;
        (0..self.set.own.len() as u8).try_for_each(|rail| self.post_held(rail))
    }

    #[inline]
    pub fn holds_writes(&self) -> bool {
        !self.held.writes.is_empty()
    }

    /// Posts all held writes of one rail together, since the provider may lock its queue until the
    /// last.
    fn post_held(&mut self, rail: u8) -> Result<(), NicError> {
        let (writes, own) = (&mut self.held.writes, &mut self.set.own[usize::from(rail)]);
        while let Some(place) = writes.iter().position(|it| it.0 == rail) {
            let ((_, write, op), later) = (writes[place], &writes[place + 1..]);
            // SAFETY: the protocol keeps the route and the source of a write until it has completed.
            let posted = unsafe {
                match later.iter().any(|it| it.0 == rail) {
                    true => own.write_with_more(write, op),
                    false => own.write(write, op),
                }
            };
            match posted {
                Ok(()) => _ = writes.remove(place),
                Err(Refusal::Busy | Refusal::Full) => break,
                Err(Refusal::Failed(error)) => {
                    writes.clear();
                    return Err(self.blame(rail.into(), *error));
                }
            }
        }
        Ok(())
    }
}
