//! The puts and the signals that are timed. Every wait is NCCL's loop, which tests all requests and
//! calls progress once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use weft_host::gin::{CollComm, Proxy, Signal, Transfer, Window};
use weft_host::{HostMemory, Memory, MemoryKind};

use crate::bench::contestant::{Buffers, Contestant};
use crate::bench::plan::Test;
use crate::ranks::spin;

const WORD_BYTES: usize = size_of::<u64>();
/// Reading GPU memory takes a copy, which would slow the signals down if it were made in every
/// turn.
const GPU_LOOK_INTERVAL: Duration = Duration::from_micros(100);

/// Runs the proxy's loop until every request is done.
fn drain(proxy: &mut Proxy) -> Result<()> {
    spin(|| Ok(proxy.turn().map(|()| (proxy.outstanding() == 0).then_some(()))?))
}

/// Moves each message by a put with a signal. The receiver only watches its signal count up.
pub struct GinLink {
    proxy: Proxy,
    outgoing: Window,
    incoming: Window,
    arrivals: Window,
    received: u64,
    peer: usize,
}

impl GinLink {
    pub fn new(comm: &CollComm, buffers: &Buffers) -> Result<Self> {
        let arrivals: Arc<dyn Memory> = Arc::new(HostMemory::new(WORD_BYTES)?);
        Ok(Self {
            proxy: Proxy::new(comm, 1)?,
            outgoing: comm.register(&buffers.outgoing)?,
            incoming: comm.register(&buffers.incoming)?,
            arrivals: comm.register_signals(&arrivals)?,
            received: 0,
            peer: 1 - comm.rank(),
        })
    }

    pub fn close(self) -> Result<()> {
        let (signal, received) = (self.arrivals.memory().word(0), self.received);
        ensure!(signal == received, "the signal is {signal} after {received} puts");
        self.proxy.destroy()?;
        let windows = [self.outgoing, self.incoming, self.arrivals];
        Ok(windows.into_iter().try_for_each(Window::deregister)?)
    }

    fn put(&mut self, test: &Test, index: usize) -> Result<()> {
        let slot = test.slot(index);
        let (from, to) = (self.outgoing.at(slot.start), self.incoming.at(slot.start));
        let put = Transfer::new(from, self.peer, to, slot.len());
        Ok(self.proxy.put_signal(0, put, Signal::inc(self.arrivals.at(0)))?)
    }

    fn wait_for(&mut self, messages: usize) -> Result<()> {
        self.received += messages as u64;
        spin(|| {
            self.proxy.turn()?;
            Ok((self.arrivals.memory().word(0) >= self.received).then_some(()))
        })
    }
}

impl Contestant for GinLink {
    fn name(&self) -> &'static str {
        "plugin's GIN table"
    }

    fn exchange(&mut self, test: &Test, send: Option<usize>, receive: Option<usize>) -> Result<()> {
        if let Some(index) = send {
            self.put(test, index)?;
        }
        if receive.is_some() {
            self.wait_for(1)?;
        }
        // A kernel would wait only for signals. But the next burst rewrites the sources, so the
        // puts must be done.
        if send == Some(test.messages - 1) { drain(&mut self.proxy) } else { Ok(()) }
    }

    fn send_all(&mut self, test: &Test) -> Result<()> {
        for index in 0..test.messages {
            self.put(test, index)?;
            spin(|| {
                Ok(self
                    .proxy
                    .turn()
                    .map(|()| self.proxy.outstanding() < test.window)?
                    .then_some(()))
            })?;
        }
        drain(&mut self.proxy)
    }

    fn receive_all(&mut self, test: &Test) -> Result<()> {
        self.wait_for(test.messages)
    }
}

/// A flood of signals without data, from rank 1 to rank 0.
pub struct Flood {
    proxy: Proxy,
    words: Window,
    /// What rank 0's words hold once all that was announced has arrived.
    expected: Vec<u64>,
    contexts: usize,
    /// The most requests that NCCL leaves outstanding.
    depth: usize,
}

impl Flood {
    /// The first `words` words of `memory` must be zero.
    pub fn new(
        comm: &CollComm,
        memory: &Arc<dyn Memory>,
        words: usize,
        contexts: u8,
        depth_per_context: usize,
    ) -> Result<Self> {
        Ok(Self {
            proxy: Proxy::new(comm, contexts.into())?,
            words: comm.register_signals(memory)?,
            expected: vec![0; words],
            contexts: contexts.into(),
            depth: depth_per_context * usize::from(contexts),
        })
    }

    /// Sends that many signals, to each of the first `words` words in turn.
    pub fn send(&mut self, signals: usize, words: usize) -> Result<()> {
        let mut unsent = 0..signals;
        spin(|| {
            self.proxy.test()?;
            let room = (self.depth - self.proxy.outstanding()).min(self.contexts);
            for (context, index) in (0..).zip(unsent.by_ref().take(room)) {
                let word = self.words.at(index % words * WORD_BYTES);
                self.proxy.signal(context, 0, Signal::inc(word))?;
            }
            self.proxy.progress()?;
            Ok((unsent.is_empty() && self.proxy.outstanding() == 0).then_some(()))
        })
    }

    /// Says what the next [`receive`](Self::receive) is to wait for.
    pub fn expect(&mut self, signals: usize, words: usize) {
        (0..signals).for_each(|index| self.expected[index % words] += 1);
    }

    /// Waits until every signal shows in the memory.
    pub fn receive(&mut self) -> Result<()> {
        let interval = match self.words.memory().kind() {
            MemoryKind::Host => GPU_LOOK_INTERVAL / 10,
            MemoryKind::Cuda => GPU_LOOK_INTERVAL,
        };
        let mut next_look = Instant::now();
        spin(|| {
            self.proxy.turn()?;
            if Instant::now() < next_look {
                return Ok(None);
            }
            let is_whole = self.found().iter().zip(&self.expected).all(|(found, due)| found >= due);
            next_look = Instant::now() + interval;
            Ok(is_whole.then_some(()))
        })
    }

    pub fn check(&self) -> Result<()> {
        let (found, expected) = (self.found(), &self.expected);
        ensure!(found == *expected, "the signals are {found:?}, not {expected:?}");
        Ok(())
    }

    pub fn close(self) -> Result<()> {
        self.proxy.destroy()?;
        self.words.deregister().map_err(Into::into)
    }

    fn found(&self) -> Vec<u64> {
        let mut words = vec![[0; WORD_BYTES]; self.expected.len()];
        self.words.memory().read(0, words.as_flattened_mut());
        words.into_iter().map(u64::from_ne_bytes).collect()
    }
}
