//! What any fabric shows.

mod exporter;
mod hangs;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, geteuid, getpid, getrlimit, kill_process,
    setrlimit, waitpid,
};
use serde_json::json;
use weft_host::log;
use weft_tests::{
    KIB, Message, Slot, assert_carries, connect_locally, post, receive_all, send_all,
};

use super::*;
use crate::assert_contains;

const NOBODY: u32 = 65534;

#[track_caller]
fn complaint(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

fn await_stop(pid: u32) {
    let status = || fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    until(|| status().contains("State:\tT").then_some(()));
}

/// The descriptors by which `pid` holds any process's status.
fn boards(pid: u32) -> Vec<fs::Metadata> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().map(|entry| entry.unwrap().path());
    let is_board = |name: std::path::PathBuf| name.to_string_lossy().contains("weft-status");
    let links = links.filter(|link| fs::read_link(link).is_ok_and(is_board));
    links.map(|link| fs::metadata(link).unwrap()).collect()
}

#[test]
fn counted_bytes_equal_bytes_sent() {
    look_for_promtool();
    let messages = Message::series([0, 8, 8 * KIB, 20 * KIB, MIB + 1].repeat(5));
    let bytes: u64 = messages.iter().map(|message| message.size as u64).sum();
    let check = |rank: &Rank, way: &str, other_way: &str| {
        let (peer, count) = (pid_of_the_peer(rank), &format!("{way}_bytes"));
        let port = own_port(|port| port["traffic"][count] == bytes);
        assert_eq!(port["traffic"][&format!("{way}_messages")], messages.len());
        assert_eq!(port["traffic"][&format!("{other_way}_bytes")], 0);
        assert_eq!((items(&port["rails"]).len(), &port["peers"][0]["pid"]), (4, &json!(peer)));
        for parts in [&port["rails"], &port["peers"], &port["peers"][0]["lanes"]] {
            assert_eq!(total(parts, count), bytes, "{parts:#}");
        }
        let metrics = metrics(process::id());
        for by in ["rail", "peer"] {
            let values = values(&metrics, &format!("weft_{by}_{count}_total"), "");
            assert_eq!(values.iter().sum::<f64>(), bytes as f64, "{metrics}");
        }
        let all = stdout(weft_status().output().unwrap());
        for pid in [process::id(), peer] {
            assert_eq!(all.matches(&format!(" process {pid} (")).count(), 1, "{all}");
        }
        rank.barrier();
    };
    prepare(Test::pair()).only_on_tcp().env("WEFT_RAILS", "4").connected(
        |rank, comm| {
            send_all(&comm, &messages);
            check(rank, "sent", "received");
        },
        |rank, comm| {
            receive_all(&comm, &messages);
            check(rank, "received", "sent");
        },
    );
}

/// Gives the calling thread, and those that it starts, a host name if it has the right to.
fn name_host(name: &[u8]) -> bool {
    // SAFETY: it takes no pointer.
    let is_allowed = unsafe { libc::unshare(libc::CLONE_NEWUTS) } == 0;
    is_allowed && rustix::system::sethostname(name).is_ok()
}

fn can_name_hosts() -> bool {
    thread::spawn(|| name_host(b"test")).join().unwrap()
}

#[test]
fn a_stalled_rank_is_named_and_its_last_state_is_shown_while_it_is_stopped() {
    look_for_promtool();
    prepare(Test::pair()).env_of(1, "RANK", "17").run(|rank| {
        name_host([&b"waiter"[..], b"laggard"][rank.index]);
        rank.tell(rustix::system::uname().nodename().to_bytes());
        let host = String::from_utf8(rank.hear()).unwrap();
        let (context, peer) = (rank.init(), pid_of_the_peer(rank));
        if rank.index == 1 {
            let (receiver, _sender) = (rank.accept(&context), rank.connect(&context));
            receive_all(&receiver, &[Message::new(0, 1234)]);
            // Nobody asks: what is shown of it later, it has posted of its own accord.
            return rank.barrier();
        }
        let (sender, receiver) = (rank.connect(&context), rank.accept(&context));
        send_all(&sender, &[Message::new(0, 1234)]);
        let from = Slot::outgoing(&sender, Message::new(1, MIB));
        let to = Slot::incoming(&receiver, Message::new(2, 2 * MIB));
        let mut receiving = post(|| receiver.irecv(&[to.region()]));
        let wait = || {
            assert!(sender.isend(from.region()).unwrap().is_none());
            assert!(receiver.test(&mut receiving).unwrap().is_none());
        };
        let (port, table, metrics, findings) = calling(wait, || {
            let (port, pid) = (own_port(|port| items(&port["stalls"]).len() == 2), process::id());
            (port, show(pid, &[]), metrics(pid), json(pid)["findings"].take())
        });
        for (direction, awaits, bytes) in [("send", "grant", MIB), ("receive", "data", 2 * MIB)] {
            let stall =
                items(&port["stalls"]).iter().find(|it| it["direction"] == direction).unwrap();
            assert_eq!((&stall["awaits"], &stall["bytes"]), (&json!(awaits), &json!(bytes)));
            assert!(stall["age_ms"].as_u64().unwrap() >= 1000, "{stall}");
            let labels = format!(r#"peer_host="{host}",peer_pid="{peer}",direction="{direction}""#);
            assert_eq!(values(&metrics, "weft_stalled_bytes", &labels), [bytes as f64]);
        }
        assert_eq!((&findings[0]["host"], &findings[0]["pid"]), (&json!(host), &json!(peer)));
        assert_contains(&table, &format!("! rank 17 ({host} process {peer}) has kept 2 requests"));
        eprintln!("{table}");

        let shown = until(|| {
            signal(peer, Signal::STOP);
            await_stop(peer);
            let output = weft_status().arg(peer.to_string()).output().unwrap();
            signal(peer, Signal::CONT);
            Some(String::from_utf8(output.stdout).unwrap()).filter(|it| it.contains("1.21 KiB"))
        });
        assert_contains(&shown, ", rank 17): 1 port; stopped; as it was ");
        assert_contains(&shown, &format!("! rank 17 ({host} process {peer}): it is stopped"));
        rank.barrier();
    });
}

#[test]
fn names_stay_text_in_every_format() {
    if !can_name_hosts() {
        return say_skipped("status::command::names_stay_text", "a namespace for host names");
    }
    look_for_promtool();
    prepare(Test::pair()).run(|rank| {
        assert!(name_host([&b"1e3"[..], b"a\"b\\c\nd\x1b[2J\xff"][rank.index]));
        let (context, pid) = (rank.init(), process::id());
        let _ends = match rank.index {
            0 => (Some(rank.connect(&context)), None),
            _ => (None, Some(rank.accept(&context))),
        };
        let (process, table, metrics) =
            (json(pid)["processes"][0].take(), show(pid, &[]), metrics(pid));
        let mut names = [&process["host"], &process["ports"][0]["peers"][0]["host"]];
        names.rotate_left(rank.index);
        assert_eq!(names, [&json!("1e3"), &json!("a\"b\\c\nd\x1b[2J\u{fffd}")]);
        assert_contains(&table, "1e3 process ");
        assert_contains(&table, r#"a"b\c\nd\u{1b}[2J� process "#);
        assert_contains(&metrics, r#"host="1e3""#);
        assert_contains(&metrics, r#"host="a\"b\\c\\nd\\u{1b}[2J�""#);
        rank.barrier();
    });
}

#[test]
fn gin_is_counted_and_its_stalled_rank_is_named() {
    look_for_promtool();
    prepare(Test::pair()).run(|rank| {
        let (peer, mut member) = (pid_of_the_peer(rank), Member::join(rank));
        if rank.index == 1 {
            let port = own_port(|port| port["traffic"]["received_bytes"] == MIB + 8);
            assert_eq!(total(&port["rails"], "received_bytes"), MIB as u64 + 8);
            rank.barrier();
            kill_process(getpid(), Signal::STOP).unwrap();
            return rank.barrier();
        }
        for size in [8, MIB] {
            member.post(Proxy::put, size);
        }
        member.drain();
        let port = own_port(|port| port["traffic"]["sent_bytes"] == MIB + 8);
        assert_eq!(
            (&port["kind"], total(&port["rails"], "sent_bytes")),
            (&json!("gin"), MIB as u64 + 8)
        );
        rank.barrier();

        await_stop(peer);
        member.post(Proxy::get, KIB);
        let stalled =
            || (own_port(|port| !items(&port["stalls"]).is_empty()), metrics(process::id()));
        let (port, metrics) = calling(|| member.proxy.turn().unwrap(), stalled);
        let awaited = &port["peers"][port["stalls"][0]["peer"].as_u64().unwrap() as usize];
        assert_eq!((&awaited["pid"], &awaited["gin_rank"]), (&json!(peer), &json!(1)));
        assert_eq!(values(&metrics, "weft_stalled_bytes", r#"direction="receive""#), [KIB as f64]);
        signal(peer, Signal::CONT);
        member.drain();
        rank.barrier();
    });
}

#[test]
fn it_is_kept_from_other_users_and_from_children_and_has_no_name_to_leave_behind() {
    if !geteuid().is_root() {
        say_skipped("reading a job's status as another user", "root");
    }
    prepare(Test::solo()).run(|rank| {
        let (context, pid) = (rank.init(), process::id());
        let ends = connect_locally(&context, 0);
        let held: Vec<_> = boards(pid).iter().map(|it| (it.mode() & 0o777, it.nlink())).collect();
        assert_eq!(held, [(0o600, 0)]);

        if geteuid().is_root() {
            // That user may have no way to the command's folder.
            let weft = File::open(weft_status().get_program()).unwrap();
            let mut command = Command::new(format!("/proc/self/fd/{}", weft.as_raw_fd()));
            command.uid(NOBODY).arg("status");
            let all = stdout(command.output().unwrap());
            assert_contains(&all, "Found no process");
            assert_contains(&all, " cannot be read by this user");
            assert_contains(
                &complaint(command.arg(pid.to_string())),
                "cannot be read by this user",
            );
        }

        // SAFETY: the child only stops, and is then killed.
        let forked = unsafe {
            match libc::fork() {
                0 => libc::_exit(libc::raise(libc::SIGSTOP)),
                child => child as u32,
            }
        };
        await_stop(forked);
        let spawned = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let inherited = [forked, spawned.id()].map(|child| boards(child).len());
        signal(forked, Signal::KILL);
        waitpid(Pid::from_raw(forked as i32), WaitOptions::empty()).unwrap();
        spawned.wait_with_output().unwrap();
        assert_eq!(inherited, [0, 0]);
        assert_contains(&complaint(weft_status().arg(forked.to_string())), "does not exist");

        let several =
            stdout(weft_status().args([forked, pid].map(|it| it.to_string())).output().unwrap());
        assert_contains(&several, &format!(" process {pid} ("));
        assert_contains(&several, &format!("! process {forked} does not exist"));

        drop((ends, context));
        assert_contains(&complaint(weft_status().arg(pid.to_string())), "has no communicator open");
    });
}

#[test]
fn a_job_can_turn_its_status_off() {
    prepare(Test::solo()).env("WEFT_DISABLE_STATUS", "1").run(|rank| {
        let (sender, receiver) = connect_locally(&rank.init(), 0);
        assert_carries(&sender, &receiver);
        assert_eq!(boards(process::id()).len(), 0);
        let complaint = complaint(weft_status().arg(process::id().to_string()));
        assert_contains(&complaint, "runs Weft and posts no status");
    });
}

#[test]
fn a_job_that_cannot_post_its_status_goes_on() {
    prepare(Test::solo()).run(|rank| {
        // The log is echoed to a file, which the limit would also cut off.
        let stderr = rustix::io::dup(io::stderr()).unwrap();
        let redirect = |to: &dyn AsRawFd| {
            // SAFETY: it takes no pointer, and descriptor 2 stays open.
            assert_eq!(unsafe { libc::dup2(to.as_raw_fd(), 2) }, 2);
        };
        let (context, limit) = (rank.init(), getrlimit(Resource::Fsize));
        let (sender, receiver) = connect_locally(&context, 0);
        redirect(&File::create("/dev/null").unwrap());
        setrlimit(Resource::Fsize, Rlimit { current: Some(0), ..limit }).unwrap();
        until(|| log::take().into_iter().find(|line| line.text.contains("`ulimit -f`")));
        setrlimit(Resource::Fsize, limit).unwrap();
        redirect(&stderr);
        assert_carries(&sender, &receiver);
        own_port(|port| port["traffic"]["received_messages"] == Message::assortment().len());
    });
}

#[test]
fn watch_follows_a_job_until_its_reader_leaves() {
    prepare(Test::solo()).run(|rank| {
        let (sender, receiver) = connect_locally(&rank.init(), 0);
        let watch = |flags: &[&str]| {
            let mut command = weft_status();
            command.args(flags).arg(process::id().to_string());
            let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
            (
                BufReader::new(child.stdout.take().unwrap())
                    .lines()
                    .map(io::Result::unwrap)
                    .take(200),
                child,
            )
        };
        let (lines, mut child) = watch(&["--watch=0.1", "--json"]);
        let mut sent = lines.map(|line| {
            let sample: Value = serde_json::from_str(&line).unwrap();
            sample["processes"][0]["ports"][0]["traffic"]["sent_messages"].as_u64().unwrap()
        });
        assert_eq!(sent.next(), Some(0));
        assert_carries(&sender, &receiver);
        assert!(sent.any(|sent| sent == Message::assortment().len() as u64));
        drop(sent);
        assert!(child.wait().unwrap().success());

        let (mut lines, mut child) = watch(&["--watch"]);
        assert!(lines.any(|line| line.contains("SENDING")));
        child.kill().unwrap();
        child.wait().unwrap();

        for (flags, cause) in [
            (&["--watch=0"][..], "an interval is"),
            (&["--watch=nan"], "an interval is"),
            (&["--json", "--prometheus"], "cannot be used with"),
            (&["0"], "invalid value"),
            (&["1", "."], "a process id must stand alone"),
            (&["no such file"], "no such file: No such file"),
            (&["--watch", "."], "cannot follow files"),
            (&["--rendezvous=."], "--all-hosts"),
            (&["--all-hosts"], "must be started by srun"),
        ] {
            assert_contains(&complaint(weft_status().args(flags)), cause);
        }
    });
}
