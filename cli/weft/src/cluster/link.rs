//! Messages between two ranks: lines of JSON over a pair of byte streams.
//!
//! Each direction has a thread. So a send never blocks, and heartbeats, which are empty lines, keep
//! flowing while the rank is busy.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::loss::Loss;

pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// The first message has a lower limit, since it may come from any program that finds the port.
const MAX_FIRST_MESSAGE_BYTES: usize = 4 << 10;
const MAX_UNREAD_MESSAGES: usize = 2;
/// How often a rank with nothing to say sends a heartbeat.
pub const HEARTBEAT: Duration = Duration::from_millis(500);

/// A connection. Dropping `writer` ends the other side's `reader`.
pub struct Streams {
    /// A read fails with `TimedOut` or `WouldBlock` if nothing has come for `silence`.
    pub reader: Box<dyn Read + Send>,
    pub writer: Box<dyn Write + Send>,
    pub heartbeat: Duration,
    pub silence: Duration,
}

/// A value, ready to be sent to any number of ranks.
#[derive(Clone)]
pub struct Message(Arc<[u8]>);

impl Message {
    pub fn of(value: &impl Serialize) -> Result<Self> {
        let mut line = serde_json::to_vec(value)?;
        line.push(b'\n');
        let (bytes, limit) = (line.len(), MAX_MESSAGE_BYTES >> 20);
        ensure!(bytes <= MAX_MESSAGE_BYTES, "{bytes} bytes are above the {limit} MiB of a message");
        Ok(Self(line.into()))
    }
}

pub struct Link {
    /// The messages to send. `None` ends the stream.
    outbox: Sender<Option<Message>>,
    /// The messages that have come. The channel is disconnected once both threads have ended.
    inbox: Receiver<Result<Vec<u8>, Loss>>,
    silence: Duration,
}

impl Link {
    pub fn open(Streams { reader, writer, heartbeat, silence }: Streams) -> io::Result<Self> {
        let (outbox, unsent) = mpsc::channel();
        let (received, inbox) = mpsc::sync_channel(MAX_UNREAD_MESSAGES);
        let (stop_writer, writer_is_running) = (outbox.clone(), received.clone());
        let link = Self { outbox, inbox, silence };
        thread::Builder::new().spawn(move || {
            // A failed write needs no report, since the reading thread also finds that the
            // connection broke.
            let _ = write_messages(writer, &unsent, heartbeat);
            drop(writer_is_running);
        })?;
        thread::Builder::new().spawn(move || {
            let loss = read_messages(reader, &received, silence);
            let _ = stop_writer.send(None);
            let _ = received.send(Err(loss));
        })?;
        Ok(link)
    }

    pub fn send(&self, message: &Message) {
        let _ = self.outbox.send(Some(message.clone()));
    }

    /// Waits for the next message, until `patience` has passed from the instant `since`.
    pub fn receive<T: DeserializeOwned>(
        &self,
        since: Instant,
        patience: Duration,
    ) -> Result<T, Loss> {
        match self.inbox.recv_timeout(patience.saturating_sub(since.elapsed())) {
            Ok(line) => serde_json::from_slice(&line?).map_err(|_| Loss::Garbled),
            Err(RecvTimeoutError::Timeout) => Err(Loss::Late(patience.as_secs())),
            Err(RecvTimeoutError::Disconnected) => Err(Loss::Died),
        }
    }

    /// Ends each link, and waits for its other side to do so too, which shows that all has arrived.
    pub fn close_all(links: Vec<Self>) {
        let since = Instant::now();
        for link in &links {
            let _ = link.outbox.send(None);
        }
        for link in &links {
            let left = || link.silence.checked_sub(since.elapsed());
            while left().is_some_and(|left| link.inbox.recv_timeout(left).is_ok()) {}
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let _ = self.outbox.send(None);
    }
}

fn write_messages(
    mut writer: Box<dyn Write + Send>,
    unsent: &Receiver<Option<Message>>,
    heartbeat: Duration,
) -> io::Result<()> {
    loop {
        match unsent.recv_timeout(heartbeat) {
            Ok(Some(message)) => writer.write_all(&message.0)?,
            Err(RecvTimeoutError::Timeout) => writer.write_all(b"\n")?,
            Ok(None) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

/// Passes messages on until no more can come, and returns the reason.
fn read_messages(
    reader: Box<dyn Read + Send>,
    received: &SyncSender<Result<Vec<u8>, Loss>>,
    silence: Duration,
) -> Loss {
    let (mut reader, mut limit) = (BufReader::new(reader), MAX_FIRST_MESSAGE_BYTES);
    loop {
        let mut line = Vec::new();
        match reader.by_ref().take(limit as u64).read_until(b'\n', &mut line) {
            Ok(_) if line == b"\n" => {}
            Ok(_) if line.ends_with(b"\n") => {
                limit = MAX_MESSAGE_BYTES;
                if received.send(Ok(line)).is_err() {
                    return Loss::Died;
                }
            }
            Ok(bytes) if bytes == limit => return Loss::Garbled,
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock) => {
                return Loss::Silent(silence.as_secs());
            }
            Ok(_) | Err(_) => return Loss::Died,
        }
    }
}
