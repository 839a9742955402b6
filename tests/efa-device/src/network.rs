//! The thread of one network: it answers its processes' requests, and does their NICs' work.
//!
//! A doorbell is a plain store, which wakes nobody. So the thread looks at the doorbells often while
//! there is traffic, and less and less often while there is none.

use std::io;
use std::num::NonZero;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use efa_model::config::Config;
use efa_model::error::Errno;
use efa_model::ledger::Ledger;
use efa_model::nic::NicId;
use efa_model::time::Time;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::driver::{self, Call, Refusal};
use crate::objects::Objects;
use crate::process::{DeviceFile, Process};
use crate::protocol::{self, Reply, Request, Rung};
use crate::traffic::Traffic;

/// The shortest and the longest time between two looks at the doorbells.
const BUSY_INTERVAL: Duration = Duration::from_micros(40);
const IDLE_INTERVAL: Duration = Duration::from_millis(2);
/// How long the NICs pause after [`Request::Settle`], if no further such request comes.
const STANDSTILL: Duration = Duration::from_secs(1);

/// A process that has connected.
pub struct Arrival {
    pub socket: OwnedFd,
    pub pid: u32,
    pub config: Config,
}

struct Client {
    socket: OwnedFd,
    process: Rc<Process>,
    files: Vec<Rc<DeviceFile>>,
}

pub struct Network {
    ledger: Rc<Ledger>,
    clients: Vec<Client>,
    /// How many processes have joined, which gives each a seed of its own.
    joined: u32,
    objects: Objects,
    traffic: Traffic,
    last_active: Time,
    still_until: Time,
}

impl Network {
    /// The network in `dir`, for the calling thread to run.
    pub fn open(dir: &Path) -> io::Result<Self> {
        // The thread shares the cores with ranks that spin. Only root may raise its priority.
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -15);
        rustix::thread::set_current_timer_slack(NonZero::new(1000))?;
        Ok(Self {
            ledger: Rc::new(Ledger::open(dir)?),
            clients: Vec::new(),
            joined: 0,
            objects: Objects::default(),
            traffic: Traffic::default(),
            last_active: Time::now(),
            still_until: Time::default(),
        })
    }

    pub fn join(&mut self, Arrival { socket, pid, config }: Arrival) {
        self.joined += 1;
        let process = Rc::new(Process::new(pid, config, self.ledger.clone(), self.joined));
        self.clients.push(Client { socket, process, files: Vec::new() });
    }

    pub fn is_empty(&self) -> bool {
        self.clients.is_empty()
    }

    /// Runs until `bell` is readable, or the last process has gone.
    pub fn run_until(&mut self, bell: &OwnedFd) {
        while !self.is_empty() {
            if Time::now() >= self.still_until && self.traffic.turn(&self.objects) {
                self.last_active = Time::now();
            }
            let events = self.wait(bell);
            // Dead clients are handled first, since a real kernel frees what a process held before
            // anyone can learn that it has died.
            if let Some(dead) = events.iter().position(|it| it.contains(PollFlags::HUP)) {
                self.bury(dead);
                continue;
            }
            // Go from the last client to the first, since a client that has gone is removed.
            for index in (0..self.clients.len()).rev().filter(|&index| !events[index].is_empty()) {
                if self.serve(index).is_err() {
                    self.bury(index);
                }
            }
            if events.last().is_some_and(|bell| !bell.is_empty()) {
                return;
            }
        }
    }

    /// Sleeps until the next turn is due. Gives the events of each client, and last those of `bell`.
    fn wait(&self, bell: &OwnedFd) -> Vec<PollFlags> {
        let now = Time::now();
        let look = (now.since(self.last_active) / 3).clamp(BUSY_INTERVAL, IDLE_INTERVAL);
        let pause = look.min(self.traffic.due().since(now)).max(self.still_until.since(now));
        let sockets = self.clients.iter().map(|client| &client.socket).chain([bell]);
        let mut polled: Vec<_> = sockets.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let _ = poll(&mut polled, Timespec::try_from(pause).ok().as_ref());
        polled.iter().map(PollFd::revents).collect()
    }

    /// Answers one request. It fails if the client has gone.
    fn serve(&mut self, index: usize) -> io::Result<()> {
        let (request, files) = protocol::receive(&self.clients[index].socket)?;
        let process = self.clients[index].process.clone();
        // A NIC has seen every doorbell that was rung before a command comes.
        self.traffic.fetch(&self.objects);
        let mut opened = None;
        let outcome = match request {
            Request::Open(nic) => {
                let file = DeviceFile::open(NicId::new(process.config.host, nic.into()));
                file.map(|file| opened = Some(Rc::new(file))).map_err(Refusal::from)
            }
            Request::Ioctl { file, argument, answer } => self.file(file).and_then(|file| {
                let call = Call { process: process.clone(), file, answer, files };
                driver::ioctl(call, argument, &mut self.objects, &mut self.traffic)
            }),
            Request::Settle => {
                self.run_freely();
                while self.traffic.turn(&self.objects) {}
                if process.config.fast {
                    self.still_until = Time::now() + STANDSTILL;
                }
                Ok(())
            }
            Request::Step(trip_steps) => {
                self.traffic.step(trip_steps);
                while self.traffic.turn(&self.objects) {}
                self.still_until = Time::NEVER;
                Ok(())
            }
            Request::Rung => {
                while self.traffic.turn(&self.objects) {}
                return protocol::send(&self.clients[index].socket, &Reply::Rung(self.rung()), &[]);
            }
        };
        let done = |errno| Reply::Done { errno, unpinned: process.take_unpinned() };
        let reply = match outcome {
            Ok(()) => done(0),
            Err(Refusal::Failed(Errno(errno))) => done(errno),
            Err(Refusal::Ask(question)) => Reply::Ask(question),
        };
        let client = &mut self.clients[index];
        client.files.extend(opened.clone());
        protocol::send(&client.socket, &reply, opened.as_ref().map(|file| file.as_fd()).as_slice())
    }

    /// Lets the NICs go by the clock again.
    fn run_freely(&mut self) {
        self.traffic.stop_stepping();
        self.still_until = Time::default();
    }

    fn rung(&self) -> Rung {
        let mut rung = Rung::default();
        for qp in self.objects.queue_pairs() {
            let (sends, receives) = (qp.sends.newly_rung(), qp.receives.newly_rung());
            rung.send_queues += u64::from(sends > 0);
            rung.sends += u64::from(sends);
            rung.receive_queues += u64::from(receives > 0);
            rung.receives += u64::from(receives);
        }
        rung
    }

    /// The device file with this `inode`. A forked child may use its parent's files, so the files
    /// of every client are searched.
    fn file(&self, inode: u64) -> Result<Rc<DeviceFile>, Refusal> {
        let mut files = self.clients.iter().flat_map(|client| &client.files);
        files.find(|file| file.inode == inode).cloned().ok_or(Errno(libc::ENOTTY).into())
    }

    /// Frees what a process has left, as the kernel does when its files are closed.
    fn bury(&mut self, index: usize) {
        let client = self.clients.remove(index);
        // The dead process may be the one that was stepping the NICs.
        self.run_freely();
        for object in self.objects.remove_all_of(&client.process) {
            self.traffic.forget(&object);
        }
    }
}
