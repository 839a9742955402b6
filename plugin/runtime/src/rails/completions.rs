//! Turning the rails' completions into the protocol's events.

use weft_fabric::{Completion, Trouble};
use weft_protocol::wire::Cookie;
use weft_protocol::{Event, Fault, Landing, NicError, Op, Route};

use super::checksum::{Checksums, TRAILER_BYTES};
use super::state::Rails;
use super::worker::Outcome;

type Handler<'a> = dyn FnMut(&mut Rails, u8, Event<'_>) + 'a;

/// Polls the rails in the mask `wanted`. Most polls find nothing, so only the polling is inlined,
/// and not the handling of completions.
#[inline(always)]
pub(super) fn poll(
    rails: &mut Rails,
    wanted: u8,
    mut handle: impl FnMut(&mut Rails, u8, Event<'_>),
) -> bool {
    let (mut unread, mut has_events) = (wanted & rails.set.own_bits, false);
    while unread != 0 {
        let rail = unread.trailing_zeros() as usize;
        unread &= unread - 1;
        if rails.set.own[rail].poll() {
            read_from(rails, rail, &mut handle);
            has_events = true;
        }
    }
    has_events | (rails.set.has_workers() && read_workers(rails, &mut handle))
}

#[inline(never)]
fn read_from(rails: &mut Rails, rail: usize, handle: &mut impl FnMut(&mut Rails, u8, Event<'_>)) {
    while let Some(completion) = rails.set.own[rail].next_completion() {
        pass_on(rails, rail, completion, handle);
    }
}

#[inline(never)]
fn read_workers(rails: &mut Rails, mut handle: &mut Handler<'_>) -> bool {
    let mut has_events = false;
    for worker in 0..rails.set.workers.len() {
        let rail = rails.set.own.len() + worker;
        while let Some(outcome) = rails.set.workers[worker].next_outcome() {
            match outcome {
                Outcome::Completed(completion) => pass_on(rails, rail, completion, &mut handle),
                Outcome::Returned(op) => handle(rails, rail as u8, Event::Returned(op)),
            }
            has_events = true;
        }
    }
    has_events
}

/// Each kind of event has a call of its own, so that the handler's `match` folds away.
#[inline]
fn pass_on(
    rails: &mut Rails,
    rail: usize,
    completion: Completion<Op>,
    handle: &mut impl FnMut(&mut Rails, u8, Event<'_>),
) {
    match completion {
        Completion::Finished(op) => handle(rails, rail as u8, Event::Finished(op)),
        Completion::Landed { from, data, len } => {
            let landing =
                Landing { rail: rail as u8, from: from.map(Route), cookie: Cookie(data), len };
            handle(rails, rail as u8, Event::Landed(landing));
        }
        Completion::Packet(packet) => {
            // SAFETY: the rail stays open while the bytes are used, since no handler closes a rail.
            let bytes = unsafe { packet.bytes() };
            match if rails.checksums.is_some() {
                Checksums::unseal(bytes)
            } else {
                Some(bytes.len())
            } {
                Some(len) => handle(rails, rail as u8, Event::Packet(bytes[..len].into())),
                None => pass_on_damage(rails, rail, handle),
            }
            // SAFETY: the packet came from this rail.
            unsafe { rails.set.own[rail].recycle(packet) };
        }
        Completion::Trouble(trouble) => pass_on_trouble(rails, rail, *trouble, handle),
    }
}

#[cold]
#[inline(never)]
fn pass_on_damage(rails: &mut Rails, rail: usize, handle: &mut Handler<'_>) {
    let error = rails.on_rail(rail, Fault::Peer, "a packet has a bad checksum");
    handle(rails, rail as u8, Event::Broken(error));
}

#[cold]
#[inline(never)]
fn pass_on_trouble(rails: &mut Rails, rail: usize, trouble: Trouble<Op>, handle: &mut Handler<'_>) {
    let event = match trouble {
        Trouble::Failed(op, error) => Event::Failed(op, rails.blame(rail, error)),
        Trouble::Undelivered(op, error, mut bytes) => {
            bytes.truncate(bytes.len() - rails.checksums.as_ref().map_or(0, |_| TRAILER_BYTES));
            Event::Undelivered(op, rails.blame(rail, error), bytes)
        }
        Trouble::Unattributed(error) => {
            let NicError { text, .. } = rails.blame(rail, error);
            let text = format!(
                "{text}; libfabric does not say which peer, so it need not be one that is named here"
            );
            Event::Unattributed(NicError { text: text.into(), fault: Fault::Peer })
        }
        Trouble::Broken(error) => Event::Broken(rails.blame(rail, error)),
    };
    handle(rails, rail as u8, event);
}
