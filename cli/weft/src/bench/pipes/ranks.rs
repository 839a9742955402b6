//! Several ranks in one process, and connections between them.

use std::sync::mpsc::{self, Sender};
use std::{mem, thread};

use anyhow::{Context as _, Result};
use weft_host::{Context, Handle, Plugin, RecvComm, SendComm};

use super::threads;
use crate::bench::simulator::settle;
use crate::cuda::Gpu;
use crate::ranks::spin;

type Task = Box<dyn FnOnce() + Send>;

/// A communicator on a device. As in NCCL it listens and connects on a thread of its own, since
/// aws-ofi-nccl gives each thread its own endpoint.
pub struct Rank {
    context: Context,
    device: i32,
    service: Sender<Task>,
}

impl Rank {
    /// Starts `count` ranks. The first uses `device`, and the rest take the other devices in turn.
    /// Two ends on one device could share a poll, which ends on two hosts cannot do.
    pub fn start(plugin: &Plugin, count: usize, device: i32, has_gpu: bool) -> Result<Vec<Self>> {
        let start = |index: i32| {
            let context = plugin.init(index as u64 + 1)?;
            // It is never finalized, since the plugin's threads will be held.
            mem::forget(context.clone());
            let devices = context.devices()?.max(1);
            let device = match index {
                0 => device,
                _ => (device + 1 + (index - 1) % (devices - 1).max(1)) % devices,
            };
            context.properties(device)?;
            let (service, tasks) = mpsc::channel::<Task>();
            thread::spawn(move || tasks.into_iter().for_each(|task| task()));
            let rank = Self { context, device, service };
            rank.serve(move |_, _| {
                threads::spare_this();
                has_gpu.then(|| Gpu::open(0)).transpose().map(drop)
            })?;
            Ok(rank)
        };
        (0..count as i32).map(start).collect()
    }

    /// Whether NCCL would flush what this rank receives into GPU memory, whatever the GPU.
    pub fn needs_flush(&self) -> Result<bool> {
        Ok(self.context.properties(self.device)?.force_flush == Some(1))
    }

    /// Makes a connection from this rank to `other`.
    pub fn connect(&self, other: &Self) -> Result<(SendComm, RecvComm)> {
        let (listener, handle) = other.serve(|context, device| Ok(context.listen(device)?))?;
        // The sooner a thread is held, the less it can have done that differs between runs.
        threads::hold_others()?;
        let mut handle = Handle::from(handle.bytes());
        let ends = self.serve(move |context, device| {
            let (mut sender, mut receiver) = (None, None);
            let ends = spin(|| {
                settle();
                if sender.is_none() {
                    sender = context.connect(device, &mut handle)?;
                }
                if receiver.is_none() {
                    receiver = listener.accept()?;
                }
                let has_both = sender.is_some() && receiver.is_some();
                Ok(has_both.then(|| sender.take().zip(receiver.take())).flatten())
            })?;
            listener.close()?;
            Ok(ends)
        })?;
        threads::hold_others()?;
        Ok(ends)
    }

    /// Has this rank's thread do `work`, and waits for it.
    fn serve<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Context, i32) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (context, device) = (self.context.clone(), self.device);
        let (sender, result) = mpsc::channel();
        // If the thread has gone, the task is dropped and no result comes.
        let _ = self.service.send(Box::new(move || drop(sender.send(work(&context, device)))));
        result.recv().context("a rank's thread has panicked")?
    }
}
