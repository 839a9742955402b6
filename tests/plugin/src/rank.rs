//! A test's view of its process, and of the other one.

use std::cell::Cell;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{env, fs, thread};

use efa_sim_fi::{Counts, Network};
use weft_host::{Context, Handle, Plugin, RecvComm, SendComm, Version};

use crate::launch::{PASSED, output_path};
use crate::{artifacts, post, until};

const CHILD_VARIABLE: &str = "PLUGIN_TEST_CHILD";

/// One process of a test, on one table. It is also the main [`Channel`] to the other process.
pub struct Rank {
    /// The rank's number among the test's processes, from 0.
    pub index: usize,
    /// How many processes the test has.
    pub ranks: usize,
    /// The table under test.
    pub table: Version,
    scratch: PathBuf,
    main: Channel,
}

impl Rank {
    pub(crate) fn new(index: usize, ranks: usize, table: Version, scratch: &Path) -> Self {
        Self {
            index,
            ranks,
            table,
            scratch: scratch.to_owned(),
            main: Channel::new(scratch, &format!("{table}"), index),
        }
    }

    /// Opens the plugin.
    pub fn load(&self) -> Plugin {
        // SAFETY: the library is the plugin under test.
        unsafe { Plugin::load(artifacts::library(), self.table) }.unwrap()
    }

    /// Opens the plugin and starts a communicator.
    #[track_caller]
    pub fn init(&self) -> Context {
        self.load().init(1).unwrap()
    }

    /// Another channel, for another thread. Its other end is the other rank's channel of the same
    /// name.
    pub fn channel(&self, name: &str) -> Channel {
        Channel::new(&self.scratch, &format!("{}-{name}", self.table), self.index)
    }

    /// The channel to `peer`, which must ask for the channel to this rank. Each rank may ask only
    /// once.
    pub fn channel_to(&self, peer: usize) -> Channel {
        let name = format!("between-{}-{}", self.index.min(peer), self.index.max(peer));
        Channel { peer, ..self.channel(&name) }
    }

    /// Publishes a note on `topic` for every rank to read. A rank may publish only one on each
    /// topic.
    pub fn announce(&self, topic: &str, note: &[u8]) {
        self.channel(topic).tell(note);
    }

    /// The note of `rank` on `topic`, if it has left one.
    pub fn announcement(&self, rank: usize, topic: &str) -> Option<Vec<u8>> {
        fs::read(self.channel(topic).path(rank, 0)).ok()
    }

    /// Announces `note`, and waits for every rank's note on `topic`, without calling the plugin.
    #[track_caller]
    pub fn gather(&self, topic: &str, note: &[u8]) -> Vec<Vec<u8>> {
        self.announce(topic, note);
        (0..self.ranks).map(|peer| Channel { peer, ..self.channel(topic) }.hear()).collect()
    }

    /// The test's simulated network.
    pub fn network(&self) -> Network {
        Network::open(&self.scratch.join("network")).unwrap()
    }

    /// One count of a simulated `host`, for each of its first `N` NICs.
    pub fn counts<const N: usize>(&self, host: usize, count: fn(Counts) -> u64) -> [u64; N] {
        let network = self.network();
        std::array::from_fn(|nic| count(network.counts(host, nic)))
    }

    /// Runs this rank again in a child process, which inherits the current environment with
    /// `changes`. Returns the child's status as an error unless the child passed.
    pub fn spawn_child(&self, changes: &[(&str, &str)]) -> Result<(), ExitStatus> {
        let mut command = Command::new("/proc/self/exe");
        command.args(env::args_os().skip(1)).env(CHILD_VARIABLE, "1");
        let status = command.envs(changes.iter().copied()).status().unwrap();
        if status.code() == Some(PASSED) { Ok(()) } else { Err(status) }
    }

    /// Whether this process came from [`spawn_child`](Self::spawn_child).
    pub fn is_child(&self) -> bool {
        env::var_os(CHILD_VARIABLE).is_some()
    }

    /// What this process has printed to stderr, apart from the log.
    pub fn stderr(&self) -> String {
        let all = fs::read_to_string(output_path(&self.scratch, self.index)).unwrap();
        let is_logged = |line: &str| line.starts_with("WARN ") || line.starts_with("INFO ");
        let lines = all.split_inclusive('\n');
        lines.filter(|line| !is_logged(line)).collect()
    }
}

impl Deref for Rank {
    type Target = Channel;

    fn deref(&self) -> &Channel {
        &self.main
    }
}

/// A way for two ranks to talk outside the plugin. Each note is a file, so the channel holds no
/// descriptor, and a note can still be read after its writer has exited.
pub struct Channel {
    prefix: String,
    rank: usize,
    peer: usize,
    sent: Cell<usize>,
    received: Cell<usize>,
}

impl Channel {
    fn new(scratch: &Path, name: &str, rank: usize) -> Self {
        Self {
            prefix: format!("{}/{name}", scratch.display()),
            rank,
            peer: rank ^ 1,
            sent: Cell::new(0),
            received: Cell::new(0),
        }
    }

    /// The file of the note that `rank` sends with that `number`.
    fn path(&self, rank: usize, number: usize) -> String {
        format!("{}.{rank}.{number}", self.prefix)
    }

    /// Leaves a note for the other rank.
    pub fn tell(&self, note: &[u8]) {
        let number = self.sent.replace(self.sent.get() + 1);
        let path = self.path(self.rank, number);
        let draft = format!("{path}.draft");
        fs::write(&draft, note).unwrap();
        fs::rename(draft, path).unwrap();
    }

    /// Waits for the other rank's next note.
    #[track_caller]
    pub fn hear(&self) -> Vec<u8> {
        self.hear_while(|| {})
    }

    #[track_caller]
    fn hear_while(&self, mut work: impl FnMut()) -> Vec<u8> {
        let number = self.received.replace(self.received.get() + 1);
        let path = self.path(self.peer, number);
        until(|| {
            fs::read(&path).ok().or_else(|| {
                work();
                thread::sleep(Duration::from_micros(300));
                None
            })
        })
    }

    /// Waits for the other rank, without calling the plugin.
    #[track_caller]
    pub fn barrier(&self) {
        self.tell(&[]);
        assert_eq!(self.hear(), [], "the ranks are out of step");
    }

    /// Repeats `work` until the other rank is in [`barrier`](Self::barrier), and only then lets
    /// that rank go on.
    #[track_caller]
    pub fn barrier_while(&self, work: impl FnMut()) {
        assert_eq!(self.hear_while(work), [], "the ranks are out of step");
        self.tell(&[]);
    }

    /// Waits for the other rank's next note, which must be a handle.
    #[track_caller]
    pub fn hear_handle(&self) -> Handle {
        <[u8; Handle::BYTES]>::try_from(self.hear()).unwrap().into()
    }

    /// Connects to the other rank, which calls [`accept`](Self::accept).
    #[track_caller]
    pub fn connect(&self, context: &Context) -> SendComm {
        let mut handle = self.hear_handle();
        post(|| context.connect(0, &mut handle))
    }

    /// Accepts the other rank, and closes the listener at once as NCCL does.
    #[track_caller]
    pub fn accept(&self, context: &Context) -> RecvComm {
        let (listener, handle) = context.listen(0).unwrap();
        self.tell(&handle.bytes());
        let comm = post(|| listener.accept());
        listener.close().unwrap();
        comm
    }
}

/// Makes both ends of a connection on this thread.
#[track_caller]
pub fn connect_locally(context: &Context, device: i32) -> (SendComm, RecvComm) {
    let (listener, handle) = context.listen(device).unwrap();
    let mut handle = Handle::from(handle.bytes());
    let mut sender = None;
    let receiver = post(|| {
        if sender.is_none() {
            sender = context.connect(device, &mut handle)?;
        }
        listener.accept()
    });
    listener.close().unwrap();
    match sender {
        Some(sender) => (sender, receiver),
        None => (post(|| context.connect(device, &mut handle)), receiver),
    }
}
