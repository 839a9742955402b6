//! Reading completions.

use libfabric_sys as sys;

use super::contexts::Role;
use super::errors::Subject;
use super::{Packet, Rail, Trouble};
use crate::Error;
use crate::fid::call_known;

/// Something that happened on a [`Rail`].
#[repr(u8)]
pub enum Completion<T> {
    /// An operation of ours has succeeded.
    Finished(T),
    /// A packet came.
    Packet(Packet),
    /// A peer's write is in our memory.
    Landed {
        /// The writer, if the provider can tell.
        from: Option<u64>,
        /// The write's immediate data.
        data: u32,
        /// How many bytes it wrote.
        len: u32,
    },
    /// Something has failed.
    Trouble(Box<Trouble<T>>),
}

/// What one read of the completion queue gave.
pub(super) struct Batch {
    entries: Box<[sys::fi_cq_data_entry]>,
    sources: Box<[sys::fi_addr_t]>,
    unread: std::ops::Range<usize>,
    /// An error that has yet to be reported.
    pub error: Option<(Subject, Box<Error>)>,
    /// Whether there may be an error to report or a receive to post. An idle poll checks only this.
    pub pending: bool,
    /// How many receives wait to be posted again, and how many make a batch worth posting.
    idle_receives: usize,
    receive_batch: usize,
}

// SAFETY: the pointers in the entries are compared, and never followed.
unsafe impl Send for Batch {}

impl Batch {
    pub fn new(len: usize, receive_batch: usize) -> Self {
        Self {
            idle_receives: 0,
            receive_batch,
            entries: vec![Default::default(); len].into(),
            sources: vec![0; len].into(),
            unread: 0..0,
            error: None,
            pending: true,
        }
    }
}

impl<T: Copy + Default> Rail<T> {
    /// Drives the provider and takes a batch of completions. The last batch must have been read to
    /// its end. Returns whether there is anything to read.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        if self.batch.pending && !self.do_pending() {
            return true;
        }
        let Batch { entries, sources, .. } = &mut self.batch;
        // SAFETY: both arrays have room for `entries.len()`, and the queue has the format of the
        // entries. `open` has checked that the provider has this function.
        let status = unsafe {
            call_known!(
                self.cq,
                ops.readfrom(entries.as_mut_ptr().cast(), entries.len(), sources.as_mut_ptr())
            )
        };
        match status {
            _ if status == -sys::FI_EAGAIN as isize => return false,
            0 => return false,
            1.. => self.batch.unread = 0..status as usize,
            _ => self.on_poll_error(status),
        }
        true
    }

    /// Whether the last batch has completions left.
    pub fn has_unread(&self) -> bool {
        !self.batch.unread.is_empty()
    }

    /// Posts the idle receives. Returns false if there is an error to report.
    #[inline(never)]
    fn do_pending(&mut self) -> bool {
        // The first poll always comes here.
        self.sweeper.was_polled = true;
        if self.batch.error.is_some() {
            return false;
        }
        if let Err(error) = self.post_receives() {
            self.batch.error = Some((Subject::Rail, error));
            return false;
        }
        (self.batch.pending, self.batch.idle_receives) = (self.contexts.has_idle(Role::Receive), 0);
        true
    }

    /// Leaves a receive for a later poll to post again, so that posting does not delay the message.
    #[inline]
    pub(super) fn repost(&mut self, context: usize) {
        self.contexts.release(context);
        self.batch.idle_receives += 1;
        if self.batch.idle_receives >= self.batch.receive_batch {
            self.batch.pending = true;
        }
    }

    /// The next completion of the last batch.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion<T>> {
        while let Some(place) = self.batch.unread.next() {
            if let Some(completion) = self.interpret(place) {
                return Some(completion);
            }
        }
        self.batch.error.as_ref()?;
        self.take_error().map(Completion::Trouble)
    }

    #[inline(always)]
    fn interpret(&mut self, place: usize) -> Option<Completion<T>> {
        let entry = self.batch.entries.get(place)?;
        if entry.flags & sys::FI_REMOTE_WRITE != 0 {
            let len = if self.profile.length_in_data {
                (entry.data >> 32) as u32
            } else {
                entry.len.try_into().unwrap_or(u32::MAX)
            };
            let (data, source) = (entry.data as u32, self.batch.sources[place]);
            let named = self.profile.names_writers && source != sys::FI_ADDR_NOTAVAIL;
            if self.profile.writes_name_receives
                && let Some((index, context)) = self.contexts.find(entry.op_context)
                && context.role.is_receive()
            {
                self.repost(index);
            }
            return Some(Completion::Landed { from: named.then_some(source), data, len });
        }
        let Some((index, context)) = self.contexts.find(entry.op_context) else {
            return self.on_unposted(entry.op_context).map(Completion::Trouble);
        };
        match context.role {
            Role::Receive => {
                context.parts = 0;
                let bytes = &context.chunk[..entry.len.min(context.chunk.len())];
                Some(Completion::Packet(Packet { bytes, context: index }))
            }
            Role::WriteReceive => {
                self.repost(index);
                None
            }
            _ if context.error.is_some() => {
                self.contexts.fail(index, None).map(Completion::Trouble)
            }
            _ if context.parts > 1 => {
                context.parts -= 1;
                None
            }
            Role::Send | Role::Transfer => {
                self.contexts.release(index);
                Some(Completion::Finished(self.contexts.all[index].note))
            }
        }
    }
}
