//! Catches calls that overlap where the caller promised that they would not.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::error::Rule;

/// A set of objects that only one thread at a time may call.
#[derive(Default)]
pub struct Lane {
    occupied: AtomicBool,
}

pub struct InLane<'a>(&'a Lane);

impl Lane {
    pub fn enter(lane: &Option<Arc<Self>>) -> Option<InLane<'_>> {
        let lane = lane.as_deref()?;
        if lane.occupied.swap(true, Acquire) {
            Rule(30).flag("two threads made calls at once that the threading mode keeps apart");
        }
        Some(InLane(lane))
    }
}

impl Drop for InLane<'_> {
    fn drop(&mut self) {
        self.0.occupied.store(false, Release);
    }
}

/// The threads that are reading or changing the source lookups of one CQ. `efa-direct` does those
/// lookups without a lock.
#[derive(Default)]
pub struct Lookups {
    readers: AtomicU32,
    writers: AtomicU32,
}

pub struct InLookups<'a>(&'a AtomicU32);

impl Lookups {
    pub fn read(&self) -> InLookups<'_> {
        Self::join(&self.readers, &self.writers)
    }

    pub fn write(&self) -> InLookups<'_> {
        Self::join(&self.writers, &self.readers)
    }

    fn join<'a>(mine: &'a AtomicU32, theirs: &AtomicU32) -> InLookups<'a> {
        mine.fetch_add(1, SeqCst);
        if theirs.load(SeqCst) > 0 {
            Rule(30).flag("an AV was changed during fi_cq_readfrom");
        }
        InLookups(mine)
    }
}

impl Drop for InLookups<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
