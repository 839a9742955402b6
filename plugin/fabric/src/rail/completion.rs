//! Reading completions.

use std::ffi::c_char;

use libfabric_sys as sys;

use super::contexts::Role;
use super::{Packet, Rail};
use crate::Error;
use crate::fid::{call, call_known};
use crate::library::text;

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
        /// The data that came with it.
        data: u32,
        /// How many bytes it wrote.
        len: u32,
    },
    /// Something has failed.
    Trouble(Box<Trouble<T>>),
}

/// A failure on a [`Rail`].
pub enum Trouble<T> {
    /// A write or a read of ours has failed.
    Failed(T, Error),
    /// A packet of ours has failed. These were its bytes.
    Undelivered(T, Error, Vec<u8>),
    /// The rail is of no more use.
    Broken(Error),
}

/// What one read of the completion queue gave.
pub(super) struct Batch {
    entries: Box<[sys::fi_cq_data_entry]>,
    sources: Box<[sys::fi_addr_t]>,
    unread: std::ops::Range<usize>,
    /// An operation that failed, by its context, or with none a failure of the rail.
    error: Option<(Option<usize>, Box<Error>)>,
    /// Whether there may be an error to tell or a receive to post, so that an idle poll looks once.
    pub chores: bool,
}

// SAFETY: the pointers in the entries are compared, and never followed.
unsafe impl Send for Batch {}

impl Batch {
    pub fn new(len: usize) -> Self {
        Self {
            entries: vec![Default::default(); len].into(),
            sources: vec![0; len].into(),
            unread: 0..0,
            error: None,
            chores: true,
        }
    }
}

/// An error entry, and room for the fields that newer libraries may add.
#[derive(Default)]
#[repr(C)]
struct Padded<T>(T, [u64; 8]);

impl<T: Copy + Default> Rail<T> {
    /// Drives the provider and takes a batch of completions, once all of the last have been read.
    /// Returns whether there is anything to read.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        if self.batch.chores && !self.do_chores() {
            return true;
        }
        let Batch { entries, sources, .. } = &mut self.batch;
        // SAFETY: both arrays have room for that many, and the queue has the format of the entries.
        // `open` has seen that the function is there.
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

    /// Returns false if there is an error to tell.
    #[inline(never)]
    fn do_chores(&mut self) -> bool {
        if self.batch.error.is_some() {
            return false;
        }
        if let Err(error) = self.post_receives() {
            self.batch.error = Some((None, error));
            return false;
        }
        self.batch.chores = self.contexts.has_idle(Role::Receive);
        true
    }

    /// Has the next poll post a receive again, which keeps that off the way of the message.
    #[inline]
    pub(super) fn repost(&mut self, context: usize) {
        self.contexts.release(context);
        self.batch.chores = true;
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
            let len = if self.capabilities.length_from_data {
                (entry.data >> 32) as u32
            } else {
                entry.len.try_into().unwrap_or(u32::MAX)
            };
            let (data, source) = (entry.data as u32, self.batch.sources[place]);
            let named = self.capabilities.names_writers && source != sys::FI_ADDR_NOTAVAIL;
            if self.capabilities.writes_name_receives
                && let Some((index, context)) = self.contexts.find(entry.op_context)
                && context.role.is_receive()
            {
                self.repost(index);
            }
            return Some(Completion::Landed { from: named.then_some(source), data, len });
        }
        let (index, context) = self.contexts.find(entry.op_context)?;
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

    #[cold]
    #[inline(never)]
    fn take_error(&mut self) -> Option<Box<Trouble<T>>> {
        match self.batch.error.take()? {
            (Some(context), error) => self.contexts.fail(context, Some(error)),
            (None, error) => Some(Trouble::Broken(*error).into()),
        }
    }

    #[cold]
    #[inline(never)]
    fn on_poll_error(&mut self, status: isize) {
        // No later poll may take another error before this one is told.
        self.batch.chores = true;
        if status == -(sys::FI_EAVAIL as isize) {
            return self.read_error();
        }
        self.batch.error = Some((None, self.library.error("fi_cq_readfrom", status).into()));
    }

    fn read_error(&mut self) {
        let mut padded = Padded::<sys::fi_cq_err_entry>::default();
        // SAFETY: the entry is zeroed, and at least as large as the library's.
        let status = unsafe { call!(self.cq, ops.readerr((&raw mut padded).cast(), 0)) };
        if status <= 0 {
            let broken = status < 0 && status != -sys::FI_EAGAIN as isize;
            self.batch.error =
                broken.then(|| (None, self.library.error("fi_cq_readerr", status).into()));
            return;
        }
        let entry = padded.0;
        let found = self.contexts.find(entry.op_context);
        let (context, role) = found.map(|(index, context)| (index, context.role)).unzip();
        let operation = match role {
            Some(Role::Send) => "a send",
            Some(Role::Transfer) => "an RDMA transfer",
            _ => "a receive",
        };
        let mut error = self.library.error(operation, entry.err as isize);
        if self.capabilities.efa {
            error.text += &format!(" (status {}: {})", entry.prov_errno, self.explain(&entry));
            // Before libfabric 2.4, `connect` cannot see that the ends differ in this.
            const FEATURE_MISMATCH: i32 = 18;
            if entry.prov_errno == FEATURE_MISMATCH {
                error.text += "; set WEFT_DISABLE_UNSOLICITED_WRITE=1 on all hosts";
            }
        }
        self.batch.error = match context {
            Some(context) if !role.is_some_and(Role::is_receive) => {
                Some((Some(context), error.into()))
            }
            // With no connection to lose, a receive is cancelled only if its queue has failed.
            Some(_) if self.capabilities.direct && error.code == sys::FI_ECANCELED => {
                Some((None, Error { code: sys::FI_EIO, ..error }.into()))
            }
            // A peer's write has failed here. Nothing says whose, and the writer may never know.
            None if self.capabilities.efa => Some((None, error.into())),
            // It was too long, or its sender went away. That is no reason to stop hearing others.
            _ => {
                tracing::debug!("{}: {error}", self.name);
                context.into_iter().for_each(|context| self.repost(context));
                None
            }
        };
    }

    fn explain(&self, entry: &sys::fi_cq_err_entry) -> String {
        let mut buffer = [0 as c_char; 512];
        let cq = self.cq.as_ptr();
        // SAFETY: the entry is the last one read, so its data is still valid. The last byte of the
        // buffer stays 0, and the result is null, that buffer or another C string.
        unsafe {
            let Some(strerror) = (*cq).ops.as_ref().and_then(|ops| ops.strerror) else {
                return String::new();
            };
            text(strerror(
                cq,
                entry.prov_errno,
                entry.err_data,
                buffer.as_mut_ptr(),
                buffer.len() - 1,
            ))
        }
    }

    /// Looks for an error that belongs to no operation. It then comes as [`Completion::Broken`].
    pub fn check_events(&mut self) {
        let Some(eq) = self.eq.as_ref().filter(|_| self.batch.error.is_none()) else { return };
        let mut padded = Padded::<sys::fi_eq_err_entry>::default();
        // SAFETY: the entry is zeroed, and at least as large as the library's.
        if unsafe { call!(eq, ops.readerr((&raw mut padded).cast(), 0)) } > 0 {
            let mut error = self.library.error("the provider", padded.0.err as isize);
            let hint = if error.is_exhaustion() { "; check `ulimit -l`" } else { "" };
            error.text += &format!(" (status {}){hint}", padded.0.prov_errno);
            (self.batch.error, self.batch.chores) = (Some((None, error.into())), true);
        }
    }
}
