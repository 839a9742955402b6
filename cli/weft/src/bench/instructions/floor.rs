//! The floor: the cost of only those calls of libfabric that a message cannot do without, on one
//! rail.

use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::bare::{self, End};
use super::callgrind::Request;
use crate::bench::simulator::settle;
use crate::child::Parent;

/// Each errand runs this often to warm up, and this often again to be counted.
pub const EVENTS: usize = 64;
/// Offsets in the memory of an end.
const GRANT: usize = 0;
const MAILBOX: usize = 64;
const DATA: usize = 128;
/// EFA sends this much inline. The cost of a write does not depend on its size.
const BYTES: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Errand {
    /// A grant's send and receive, a write with data, and three reads that find four completions.
    Message,
    /// Like `Message`, but the grant is written to memory that the sender watches. So two reads
    /// find three completions.
    MailboxMessage,
    /// A write with data, and a read at each end.
    Write,
    EmptyRead,
}

impl Errand {
    pub const ALL: [Self; 4] = [Self::Message, Self::MailboxMessage, Self::Write, Self::EmptyRead];

    pub fn name(self) -> &'static str {
        match self {
            Self::Message => "message",
            Self::MailboxMessage => "mailbox_message",
            Self::Write => "write",
            Self::EmptyRead => "empty_read",
        }
    }

    /// Runs the errand once. `serial` sets the bytes, so that each run moves different ones.
    fn run(self, [sender, receiver]: &[End; 2], serial: u8) -> Result<()> {
        let bytes = [serial; BYTES];
        receiver.store(MAILBOX, &bytes);
        match self {
            Self::EmptyRead => return sender.complete(0),
            Self::Message => {
                receiver.send(MAILBOX, BYTES)?;
                settle();
                sender.complete(1)?;
                ensure!(sender.load(GRANT) == bytes, "a grant arrived wrong");
                sender.receive(GRANT, BYTES)?;
            }
            Self::MailboxMessage => {
                receiver.write(MAILBOX, BYTES, None)?;
                settle();
                ensure!(sender.load(MAILBOX) == bytes, "a grant arrived wrong");
            }
            Self::Write => {}
        }
        sender.store(DATA, &bytes);
        sender.write(DATA, BYTES, Some(serial.into()))?;
        settle();
        receiver.complete(if self == Self::Write { 1 } else { 2 })?;
        ensure!(receiver.load(DATA) == bytes, "a write arrived wrong");
        sender.complete(1)
    }
}

impl fmt::Display for Errand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Message => "a grant that is sent, and a write",
            Self::MailboxMessage => "a grant that is written, and a write",
            Self::Write => "a write alone",
            Self::EmptyRead => "a read of an empty completion queue",
        })
    }
}

/// Makes a dump for each errand, and then replies.
pub fn run(parent: &Parent) -> Result<()> {
    let ends = bare::open_pair()?;
    ends[0].receive(GRANT, BYTES)?;
    Request::StartInstrumenting.send();
    for errand in Errand::ALL {
        for request in [Request::Zero, Request::Dump] {
            (1..=EVENTS).try_for_each(|serial| errand.run(&ends, serial as u8))?;
            request.send();
        }
    }
    parent.answer(&())
}
