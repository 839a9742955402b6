//! `weft status`, run beside a live job. The modules' names put each in one pass of `make test`.

mod alerts;
mod command;
mod cost;
mod efa;
mod exporter;

use std::io::{self, Write};
use std::process::{self, Command, Stdio};
use std::sync::Arc;
use std::{env, thread};

use serde_json::Value;
use weft_host::gin::{self, CollComm, Proxy, Transfer, Window};
use weft_host::{HostMemory, Memory, Result, Version};
use weft_tests::{MIB, Rank, Test, artifacts, say_skipped, until};

use crate::stdout;

/// Spares each rank a call of cargo.
const WEFT_VARIABLE: &str = "PLUGIN_TEST_WEFT";

pub fn prepare(test: Test) -> Test {
    let built = || artifacts::weft().to_str().unwrap().to_owned();
    let weft = env::var(WEFT_VARIABLE).unwrap_or_else(|_| built());
    test.tables(&[Version::V12]).env(WEFT_VARIABLE, &weft)
}

fn weft_status() -> Command {
    let mut command = Command::new(env::var_os(WEFT_VARIABLE).unwrap());
    command.arg("status");
    command
}

/// What is shown of the process `pid`.
#[track_caller]
fn show(pid: u32, flags: &[&str]) -> String {
    stdout(weft_status().arg(pid.to_string()).args(flags).output().unwrap())
}

#[track_caller]
pub fn json(pid: u32) -> Value {
    serde_json::from_str(&show(pid, &["--json"])).unwrap()
}

/// This process's port, which has to be its only one, once `is_ready` says so.
#[track_caller]
fn own_port(is_ready: impl Fn(&Value) -> bool) -> Value {
    until(|| {
        let ports = json(process::id())["processes"][0]["ports"].take();
        assert_eq!(items(&ports).len(), 1, "{ports:#}");
        Some(ports[0].clone()).filter(&is_ready)
    })
}

#[track_caller]
fn items(array: &Value) -> &[Value] {
    array.as_array().unwrap()
}

/// The sum of one count over some rails, peers or lanes.
#[track_caller]
fn total(array: &Value, count: &str) -> u64 {
    items(array).iter().map(|item| item["traffic"][count].as_u64().unwrap()).sum()
}

/// Makes `call` over and over, as NCCL's proxy does, for as long as `body` takes on another thread.
fn calling<T: Send>(mut call: impl FnMut(), body: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let body = scope.spawn(body);
        while !body.is_finished() {
            call();
            thread::yield_now();
        }
        body.join().unwrap()
    })
}

/// Both ranks call this.
fn pid_of_the_peer(rank: &Rank) -> u32 {
    rank.tell(&process::id().to_ne_bytes());
    u32::from_ne_bytes(rank.hear().try_into().unwrap())
}

fn promtool() -> Command {
    Command::new(env::var_os("PROMTOOL").unwrap_or("promtool".into()))
}

/// For a test that calls [`metrics`], before it starts its ranks.
fn look_for_promtool() {
    if promtool().arg("--version").output().is_err() {
        say_skipped("`promtool check metrics` in status::", "promtool");
    }
}

/// The Prometheus text for `pid`, checked by promtool if there is one.
#[track_caller]
fn metrics(pid: u32) -> String {
    let text = show(pid, &["--prometheus"]);
    check_metrics(&text);
    text
}

#[track_caller]
fn check_metrics(text: &str) {
    let mut command = promtool();
    command.args(["check", "metrics"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    if let Ok(mut child) = command.spawn() {
        child.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
        stdout(child.wait_with_output().unwrap());
    }
}

/// The values of the series of `name` that have `label`.
fn values(metrics: &str, name: &str, label: &str) -> Vec<f64> {
    let start = format!("{name}{{");
    let lines = metrics.lines().filter(|line| line.starts_with(&start) && line.contains(label));
    lines.map(|line| line.rsplit_once(' ').unwrap().1.parse().unwrap()).collect()
}

/// One rank of a GIN group of the two.
struct Member {
    proxy: Proxy,
    window: Window,
    comm: CollComm,
}

impl Member {
    fn join(rank: &Rank) -> Self {
        let context = crate::gin::team::load(gin::Version::Rma15).init(1).unwrap();
        let (listener, ours) = context.listen(0).unwrap();
        rank.tell(&ours);
        let mut handles = [ours, rank.hear_handle().bytes()];
        handles.rotate_left(rank.index);
        let comm = listener.connect(&handles, rank.index).unwrap();
        let memory: Arc<dyn Memory> = Arc::new(HostMemory::new(MIB).unwrap());
        let window = comm.register(&memory).unwrap();
        Self { proxy: Proxy::new(&comm, 1).unwrap(), window, comm }
    }

    /// Posts a put or a get of `size` bytes with the other rank.
    fn post(&mut self, operation: fn(&mut Proxy, i32, Transfer) -> Result<()>, size: usize) {
        let (at, peer) = (self.window.at(0), 1 - self.comm.rank());
        operation(&mut self.proxy, 0, Transfer::new(at, peer, at, size)).unwrap();
    }

    fn drain(&mut self) {
        until(|| {
            self.proxy.turn().map(|()| (self.proxy.outstanding() == 0).then_some(())).unwrap()
        });
    }
}
