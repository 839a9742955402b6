//! A write from a NIC to itself, which shows what libfabric does not say.

use std::time::{Duration, Instant};

use weft_fabric::{Access, Arena, Completion, Error, Local, Memory, Rail, Refusal, Source, Write};

pub(super) const WRITE_BYTES: u32 = 8;
/// How long the write may take. A write that takes longer proves nothing either way.
const PATIENCE: Duration = Duration::from_secs(1);

/// Whether the provider reports a length of 0 for a write that had bytes.
pub(super) fn loses_lengths(rail: Rail<()>) -> Result<bool, Error> {
    let arena = Arena::new(2 * WRITE_BYTES as usize)?;
    // The rail is declared last, so that it closes before the memory is freed.
    let mut rail = rail;
    let address = arena.address() + u64::from(WRITE_BYTES);
    let target = Memory { address, len: WRITE_BYTES as usize, source: Source::Host };
    // SAFETY: the target is in the arena, which outlives the rail.
    Ok(unsafe { write_to(&mut rail, &target, &arena) }? == Some(0))
}

/// Registers `target`, and has the NIC write to it from `arena`. Returns the length that the
/// provider reports at the target, or `None` if the NIC does not answer. The regions close with the
/// rail.
///
/// # Safety
/// `target` is of the kind that it claims, and both it and the arena outlive the rail.
pub(super) unsafe fn write_to(
    rail: &mut Rail<()>,
    target: &Memory<'_>,
    arena: &Arena,
) -> Result<Option<u32>, Error> {
    let source = Memory { address: arena.address(), len: arena.size(), source: Source::Host };
    // SAFETY: the caller vouches for the kind of `target`, and both memories outlive the rail.
    let (to, from) = unsafe {
        (rail.register(target, Access::Target)?, rail.register(&source, Access::Source)?)
    };
    let from =
        Local { descriptor: rail.descriptor(from), address: source.address, len: WRITE_BYTES };
    let (at, itself) = (rail.remote(to), rail.insert_itself()?);
    let (mut is_posted, mut has_finished, mut landed) = (false, false, None);
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        if !is_posted {
            // SAFETY: the inserted address and both regions stay until the rail closes.
            match unsafe { rail.write(Write { to: itself, from, at, data: Some(0) }, ()) } {
                Ok(()) => is_posted = true,
                Err(Refusal::Busy | Refusal::Full) => {}
                Err(Refusal::Failed(error)) => return Err(*error),
            }
        }
        rail.check_events();
        if !rail.has_unread() {
            rail.poll();
        }
        match rail.next_completion() {
            Some(Completion::Finished(())) => has_finished = true,
            Some(Completion::Landed { len, .. }) => landed = Some(len),
            // A NIC that is cut off does not fail `init`. The first connection reports it, or fails
            // over from it.
            Some(Completion::Trouble(trouble)) if trouble.error().is_timeout() => break,
            Some(Completion::Trouble(trouble)) => return Err(trouble.error().clone()),
            _ => std::thread::yield_now(),
        }
        if has_finished && landed.is_some() {
            return Ok(landed);
        }
    }
    log::info!("{} did not answer a write to itself, so only registration was tried", rail.name());
    Ok(None)
}
