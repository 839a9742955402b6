//! Makes the two ranks look like two hosts, and does away with rank 1.

use std::os::unix::process::{ExitStatusExt, parent_id};
use std::process::{self, Command};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, getpid, kill_process};
use rustix::system::{sethostname, uname};
use weft_tests::{Rank, Test, artifacts, pass_on_skips, say_skipped};

use super::wait;

const SANDBOX_VARIABLE: &str = "PLUGIN_TEST_SANDBOX";
const INTERFACES: [&str; 2] = ["weft0", "weft1"];
/// These are set aside for examples, and here they exist only in the test's own namespaces.
const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];
const HARDWARE_ADDRESS: &str = "02:00:00:00:00:01";

/// Gives this thread, and those that it starts, a namespace of their own.
pub fn unshare(kind: libc::c_int) -> bool {
    // SAFETY: it takes no pointer, and no caller names the table of descriptors.
    unsafe { libc::unshare(kind) == 0 }
}

/// Gives each rank a host name of its own if it has the right to, and returns both.
pub fn name_hosts(rank: &Rank) -> [String; 2] {
    if unshare(libc::CLONE_NEWUTS) {
        sethostname(["survivor", "victim"][rank.index].as_bytes()).unwrap();
    }
    let ours = uname().nodename().to_str().unwrap().to_owned();
    rank.tell(ours.as_bytes());
    [ours, String::from_utf8(rank.hear()).unwrap()]
}

/// Runs `test` with its ranks in two network namespaces, which a veth pair joins and which reach
/// nothing else. The running test starts itself again inside the first.
pub fn run_in_namespaces(test: Test, body: impl Fn(&Rank) + Sync) {
    if env::var_os(SANDBOX_VARIABLE).is_some() {
        let on_veth = |test: Test, rank| test.env_of(rank, "FI_TCP_IFACE", INTERFACES[rank]);
        return (0..2).fold(test, on_veth).run(|rank| {
            plug_in(rank);
            body(rank);
        });
    }
    restart_in_a_namespace();
}

/// Runs `test` in a network namespace that has only loopback, where every TCP port is its own.
pub fn run_in_a_namespace(test: Test, body: impl Fn(&Rank) + Sync) {
    if env::var_os(SANDBOX_VARIABLE).is_none() {
        return restart_in_a_namespace();
    }
    ip("link set lo up");
    test.run(body);
}

fn restart_in_a_namespace() {
    let name = thread::current().name().unwrap().to_owned();
    let unshare = |flags: &str| {
        let mut command = Command::new("unshare");
        command.args(flags.split(' ')).env(SANDBOX_VARIABLE, "1");
        command
    };
    let works = |flags: &&str| {
        let output = unshare(flags).args("ip link add type veth".split(' ')).output();
        output.is_ok_and(|output| output.status.success())
    };
    let Some(flags) = ["--net", "--net --map-root-user"].into_iter().find(works) else {
        return say_skipped(&name, "`ip` and network namespaces");
    };
    let mut command = unshare(flags);
    command.env("PLUGIN_TEST_LIBRARY", artifacts::library());
    let output =
        command.arg(env::current_exe().unwrap()).args([&name, "--exact"]).output().unwrap();
    pass_on_skips(&output.stderr);
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
}

fn ip(arguments: &str) {
    let status = Command::new("ip").args(arguments.split(' ')).status().unwrap();
    assert!(status.success(), "ip {arguments}");
}

fn plug_in(rank: &Rank) {
    let [near, far] = INTERFACES;
    if rank.index == 1 {
        assert!(unshare(libc::CLONE_NEWNET));
        let peer = format!("peer name {near} netns {}", parent_id());
        ip(&format!("link add name {far} address {HARDWARE_ADDRESS} type veth {peer}"));
    }
    rank.barrier();
    let interface = INTERFACES[rank.index];
    ip(&format!("address add {}/24 dev {interface}", ADDRESSES[rank.index]));
    ip(&format!("link set {interface} up"));
    ip("link set lo up");
    if rank.index == 0 {
        // Otherwise ARP would notice the loss, as it cannot beyond a router.
        ip(&format!("neighbour add {} lladdr {HARDWARE_ADDRESS} dev {near}", ADDRESSES[1]));
    }
    // libfabric passes over an interface until the kernel has seen its carrier.
    let state = || Command::new("ip").args(["link", "show", interface]).output().unwrap().stdout;
    wait(|| Ok(String::from_utf8_lossy(&state()).contains("state UP"))).unwrap();
    rank.barrier();
}

/// From now on rank 1's kernel drops what comes, and says nothing.
pub fn unplug() {
    ip(&format!("address flush dev {}", INTERFACES[1]));
}

/// Undoes [`unplug`].
pub fn replug() {
    ip(&format!("address add {}/24 dev {}", ADDRESSES[1], INTERFACES[1]));
}

/// Runs `body` in both ranks. Rank 1 is a process of its own, which has to [`die`].
pub fn run_with_a_victim(test: Test, body: impl Fn(&Rank) + Sync) {
    test.run(|rank| match rank.index == 1 && !rank.is_child() {
        true => assert_eq!(rank.spawn_child(&[]).unwrap_err().signal(), Some(libc::SIGKILL)),
        false => body(rank),
    });
}

pub fn die() {
    kill_process(getpid(), Signal::KILL).unwrap();
}

/// The other rank's process.
pub struct Process(i32);

impl Process {
    /// Both ranks call this.
    pub fn of_the_peer(rank: &Rank) -> Self {
        rank.tell(&process::id().to_ne_bytes());
        Self(i32::from_ne_bytes(rank.hear().try_into().unwrap()))
    }

    /// Every rank calls this.
    pub fn of_every_rank(rank: &Rank) -> Vec<Self> {
        let notes = rank.gather("process", &process::id().to_ne_bytes());
        notes.into_iter().map(|note| Self(i32::from_ne_bytes(note.try_into().unwrap()))).collect()
    }

    pub fn is_stopped(&self) -> bool {
        fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap().contains("State:\tT")
    }

    pub fn await_stop(&self) {
        wait(|| Ok(self.is_stopped())).unwrap();
    }

    pub fn await_death(&self) {
        wait(|| Ok(!fs::exists(format!("/proc/{}", self.0)).unwrap())).unwrap();
    }

    pub fn resume(&self) {
        kill_process(Pid::from_raw(self.0).unwrap(), Signal::CONT).unwrap();
    }
}

/// Stops this process until the peer resumes it.
pub fn stop() {
    kill_process(getpid(), Signal::STOP).unwrap();
}
