//! Turning the rails' completions into the protocol's events.

use weft_fabric::{Completion, Trouble};
use weft_protocol::{Cookie, Event, Fault, NicError, Op, Route};

use super::Rails;
use crate::port::checksum::{Checksums, TRAILER_BYTES};

impl Rails {
    /// Most polls find nothing, so only the search is inlined into the caller.
    #[inline(always)]
    pub(super) fn read_news(
        &mut self,
        all: bool,
        mut handle: impl FnMut(&mut Self, u8, Event<'_>),
    ) -> bool {
        match self.find_news(0, all) {
            Some(rail) => self.read_from(rail, all, &mut handle),
            None => self.bank.has_workers() && all && self.read_workers(&mut handle),
        }
    }

    /// Polls the rails from `first` on, or unless `all` just rail 0, until one has news.
    #[inline(always)]
    fn find_news(&mut self, first: usize, all: bool) -> Option<usize> {
        let end = if all { self.bank.own.len() } else { 1 };
        let rails = self.bank.own.get_mut(first..end)?;
        rails
            .iter_mut()
            .position(
                #[inline(always)]
                |rail| rail.poll(),
            )
            .map(|place| first + place)
    }

    #[inline(never)]
    fn read_from(
        &mut self,
        first: usize,
        all: bool,
        handle: &mut impl FnMut(&mut Self, u8, Event<'_>),
    ) -> bool {
        let mut next = Some(first);
        while let Some(rail) = next {
            match self.bank.own[rail].next_completion() {
                Some(completion) => self.pass_on(rail, completion, handle),
                None => next = self.find_news(rail + 1, all),
            }
        }
        if self.bank.has_workers() && all {
            self.read_workers(handle);
        }
        true
    }

    #[inline(never)]
    fn read_workers(&mut self, mut handle: &mut dyn FnMut(&mut Self, u8, Event<'_>)) -> bool {
        let mut news = false;
        for worker in 0..self.bank.workers.len() {
            while self.bank.workers[worker].has_news()
                && let Some(completion) = self.bank.workers[worker].next_completion()
            {
                self.pass_on(self.bank.own.len() + worker, completion, &mut handle);
                news = true;
            }
        }
        news
    }

    /// Each kind of event has a call of its own, so that the handler's `match` folds away.
    #[inline(always)]
    fn pass_on(
        &mut self,
        rail: usize,
        completion: Completion<Op>,
        handle: &mut impl FnMut(&mut Self, u8, Event<'_>),
    ) {
        match completion {
            Completion::Finished(op) => handle(self, rail as u8, Event::Finished(op, Ok(()))),
            Completion::Landed { from, data, len } => {
                let event = Event::Landed { from: from.map(Route), cookie: Cookie(data), len };
                handle(self, rail as u8, event);
            }
            Completion::Packet(packet) => {
                // SAFETY: no handler closes a rail.
                let bytes = unsafe { packet.bytes() };
                let len = if self.checksums.is_some() {
                    Checksums::unseal(bytes)
                } else {
                    Some(bytes.len())
                };
                match len {
                    Some(len) => handle(self, rail as u8, Event::Packet(bytes[..len].into())),
                    None => self.pass_on_damage(rail, handle),
                }
                // SAFETY: it came from that rail.
                unsafe { self.bank.own[rail].recycle(packet) };
            }
            Completion::Trouble(trouble) => self.pass_on_trouble(rail, *trouble, handle),
        }
    }

    #[cold]
    #[inline(never)]
    fn pass_on_damage(&mut self, rail: usize, handle: &mut dyn FnMut(&mut Self, u8, Event<'_>)) {
        let error = self.on_rail(rail, Fault::Peer, "a packet has a bad checksum");
        handle(self, rail as u8, Event::Broken(error));
    }

    #[cold]
    #[inline(never)]
    fn pass_on_trouble(
        &mut self,
        rail: usize,
        trouble: Trouble<Op>,
        handle: &mut dyn FnMut(&mut Self, u8, Event<'_>),
    ) {
        let event = match trouble {
            Trouble::Failed(op, error) => Event::Finished(op, Err(self.blame(rail, error))),
            Trouble::Undelivered(op, error, mut bytes) => {
                bytes.truncate(bytes.len() - self.checksums.as_ref().map_or(0, |_| TRAILER_BYTES));
                Event::Undelivered(op, self.blame(rail, error), bytes)
            }
            Trouble::Unattributed(error) => {
                let NicError { text, .. } = self.blame(rail, error);
                let text = format!(
                    "{text}; libfabric does not say which peer, so it need not be one that is named here"
                );
                Event::Unattributed(NicError { text: text.into(), fault: Fault::Peer })
            }
            Trouble::Broken(error) => Event::Broken(self.blame(rail, error)),
        };
        handle(self, rail as u8, event);
    }
}
