//! The frames that open, check and close connections, and those of GIN.

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::cookie::Cookie;
use super::introduction::{Contact, Introduction};
use super::numbers::{Link, Seq};
use crate::limits::MAX_RAILS;

const KIND: u8 = 4;

/// A frame for a connection or a listener. Each is harmless if it comes twice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Control<'a> {
    /// A sender asks a listener of `endpoint` for a connection.
    Hello {
        endpoint: u64,
        from: Link,
        sender: Box<Introduction>,
    },
    /// The listener agrees, and lends the first credits.
    Welcome {
        from: Link,
        credits: u8,
        receiver: Box<Introduction>,
    },
    /// The listener refuses, since its required `settings` differ from the sender's.
    Disagree {
        settings: &'a str,
    },
    /// There is no such listener, or no such connection any more.
    Refuse,
    /// This end starts nothing more.
    Close(Close),

    /// The `len` bytes of buffer or operation `seq` are in place. Their writes carried no cookies.
    Written {
        seq: Seq,
        len: u32,
    },
    /// The checksums of the stripes that are written to buffer `seq`.
    Sums {
        seq: Seq,
        sums: Sums,
    },
    /// A write has timed out. Has it landed?
    Ask(Question),
    Answer(Answer),

    /// Connection `from` has waited in silence. It gives its own `count`, and asks `endpoint` for a
    /// [`Self::Count`]. `asker` is the return address, since the peer may have forgotten it.
    CountRequest {
        endpoint: u64,
        from: Link,
        asker: Box<Contact>,
        count: Option<Seq>,
    },
    /// How many messages, grants or operations have left this end. `None` while some are being sent.
    Count(Option<Seq>),

    /// GIN operation number `seq`, with an [`Self::Ack`]. Any `data` follows it, and ends the packet.
    Operation {
        seq: Seq,
        ack: Seq,
        action: Action,
        data: Option<(Place, u16)>,
    },
    /// All GIN operations before this number have taken effect.
    Ack(Seq),
    /// Part `number` of one `round` of all-gather number `gather`.
    Chunk {
        gather: u32,
        round: u8,
        number: u32,
        bytes: &'a [u8],
    },
    /// GIN operations from number `seq` on, whose data the target is to read from the sender.
    Pull {
        seq: Seq,
        action: Action,
        pull: Box<Pull>,
    },
    /// The data of the [`Self::Pull`] with this number has been read.
    Pulled(Seq),
}

/// An offer of `len` bytes at `address` in the sender's memory, for the target to read into `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Pull {
    pub to: Place,
    pub len: u32,
    /// How many operation numbers the pull takes. Data for GPU memory fills a staging slot for each.
    pub operations: u8,
    pub address: u64,
    pub keys: [u64; MAX_RAILS],
}

/// The length and the checksum of each stripe.
pub type Sums = ArrayVec<(u32, u32), MAX_RAILS>;

/// What an end says as it closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Close {
    /// How many messages or operations it has sent, if it says. They may arrive after this frame.
    pub count: Option<Seq>,
    /// Why it closes.
    pub reason: Reason,
}

/// Why an end closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Reason {
    Done,
    Aborted,
    /// Something that the other end sent never arrived.
    Lost,
    /// The length of a message, and the smaller size of its receive.
    Oversized(u32, u32),
    /// This rank of the GIN group has died or aborted.
    RankFailed(u32),
}

/// Names one attempt to write one stripe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    /// The asker's number for the transfer.
    pub transfer: u32,
    /// The number of the buffer or operation. Unlike the cookie, it is not soon used again.
    pub seq: Seq,
    /// The write's cookie.
    pub cookie: Cookie,
}

/// The reply to a [`Question`]. If the stripe is `missing`, only its next attempt counts from now on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Answer {
    pub question: Question,
    pub missing: bool,
}

/// A byte of a GIN window. Windows are numbered alike on all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Place {
    pub window: u32,
    pub offset: u64,
}

/// What the target of a GIN operation does once its data, and all earlier operations, are in effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Action {
    #[default]
    None,
    /// Adds `value` to the 64-bit word `at`.
    Signal { at: Place, value: u64 },
    /// Asks the target to put `len` bytes `from` its window `to` the sender's, with an [`Action::Got`].
    Get { request: u32, from: Place, to: Place, len: u64 },
    /// Ends the get `request`.
    Got { request: u32 },
}

impl<'a> Control<'a> {
    /// Appends this frame, for the connection or listener `to`, to `out`.
    pub fn encode(&self, to: Link, out: &mut Vec<u8>) {
        out.extend_from_slice(to.lead(KIND).as_bytes());
        postcard::to_io(self, out).expect("a frame can be written to memory");
    }

    /// Like [`Flow::decode`](super::Flow::decode), for these frames.
    pub fn decode(bytes: &'a [u8]) -> Option<(Link, Self, &'a [u8])> {
        let (lead, rest) = U64::read_from_prefix(bytes).ok().filter(|_| bytes[0] == KIND)?;
        let (control, rest) = postcard::take_from_bytes(rest).ok()?;
        let is_sound = match &control {
            Self::Hello { sender: them, .. } | Self::Welcome { receiver: them, .. } => {
                them.is_sound()
            }
            &Self::Operation { data: Some((_, len)), .. } => usize::from(len) == rest.len(),
            _ => true,
        };
        is_sound.then_some((Link::from_lead(lead), control, rest))
    }
}
