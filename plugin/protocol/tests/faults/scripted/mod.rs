//! Tests that bring about one order of events each, on the network of the seeded simulation.

mod closing;
mod groups;
mod rails;
mod reports;
mod traffic;
mod wire;

use std::cell::RefMut;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use weft_protocol::net::*;
use weft_protocol::wire::Handle;
use weft_protocol::{Buffer, Config, Event, Failure};

use crate::network::{Host, Network};
use crate::nic::SimNic;
use crate::scenario::{Micros, SECOND, Scenario};

const OWNER: Communicator = Communicator(1);

/// Ranks with two rails each, on a network that only reorders.
fn calm(ranks: usize) -> Scenario {
    Scenario {
        rails: vec![2; ranks],
        capacity: 16,
        max_landings: 128,
        flushes: true,
        jitter: 30,
        reaction: 1,
        timeout: 200,
        receives: usize::MAX,
        ..Scenario::default()
    }
}

/// What runs on a rank.
trait Node {
    fn drive(&mut self, nic: &mut SimNic);
}

impl Node for Endpoint {
    fn drive(&mut self, nic: &mut SimNic) {
        self.tick(nic, nic.now());
    }
}

struct Rig<T = Endpoint> {
    nics: Vec<SimNic>,
    nodes: Vec<T>,
}

impl<T: Node> Rig<T> {
    fn build(seed: u64, scenario: Scenario, nodes: impl FnOnce(&mut [SimNic]) -> Vec<T>) -> Self {
        let mut nics = SimNic::all(Network::new(scenario, SmallRng::seed_from_u64(seed), false));
        Self { nodes: nodes(&mut nics), nics }
    }

    fn net(&self) -> RefMut<'_, Network> {
        self.nics[0].net()
    }

    fn host(&self, rank: usize) -> RefMut<'_, Host> {
        RefMut::map(self.net(), |network| &mut network.hosts[rank])
    }

    fn on<R>(&mut self, rank: usize, body: impl FnOnce(&mut T, &mut SimNic) -> R) -> R {
        body(&mut self.nodes[rank], &mut self.nics[rank])
    }

    fn lend(&mut self, rank: usize, bytes: Vec<u8>, on_host: bool) -> Buffer {
        self.nics[rank].lend(OWNER.0, bytes, on_host)
    }

    fn read(&self, rank: usize, buffer: Buffer) -> Vec<u8> {
        self.host(rank).memory.bytes(buffer).to_vec()
    }

    fn inject(&self, rank: usize, event: Event<'static>) {
        self.host(rank).rails[0].injected.push_back(event);
    }

    fn has_routes(&self, rank: usize) -> bool {
        self.host(rank).rails.iter().any(|rail| !rail.routes.is_empty())
    }

    /// Lets a little time pass, and drives each rank that has not gone and is not stopped.
    fn step(&mut self) {
        self.net().run_for(10);
        for rank in 0..self.nodes.len() {
            let Host { gone, stopped_until, .. } = *self.host(rank);
            if !gone && stopped_until == 0 {
                self.on(rank, T::drive);
            }
        }
    }

    /// Takes steps until `poll` has an answer.
    fn until<R>(&mut self, mut poll: impl FnMut(&mut Self) -> Option<R>) -> R {
        let answer = (0..20_000).find_map(|_| poll(self).ok_or_else(|| self.step()).ok());
        answer.expect("it hangs")
    }

    /// Takes steps until nothing more happens.
    fn settle(&mut self) {
        let mut quiet = 0;
        self.until(|rig| {
            quiet = if rig.net().is_idle() { quiet + 1 } else { 0 };
            (quiet == 10).then_some(())
        });
    }

    /// Lets `time` pass, a second at a time.
    fn pass(&mut self, time: Micros) {
        for _ in 0..time / SECOND {
            self.net().run_for(SECOND);
            self.settle();
        }
    }
}

/// A connection from rank `from` to rank `to`.
#[derive(Clone, Copy)]
struct Pipe {
    from: usize,
    to: usize,
    sender: SendId,
    receiver: RecvId,
}

type Posted = Result<Option<RequestId>, Failure>;
type Tested = Result<Option<Vec<u32>>, Failure>;

impl Rig {
    fn new(seed: u64, scenario: Scenario) -> Self {
        Self::with(seed, scenario, SimNic::config)
    }

    fn with(seed: u64, scenario: Scenario, config: impl Fn(&SimNic) -> Config) -> Self {
        let options =
            Options { small_bytes: u32::MAX, is_eager_behind_writes: true, ..Options::default() };
        let endpoint = |nic: &mut SimNic| nic.endpoint(config(nic), 32, options);
        Self::build(seed, scenario, |nics| nics.iter_mut().map(endpoint).collect())
    }

    /// With a connection from rank 0 to rank 1.
    fn pair(seed: u64, scenario: Scenario) -> (Self, Pipe) {
        let mut rig = Self::new(seed, scenario);
        let pipe = rig.connect(0, 1);
        (rig, pipe)
    }

    fn listen(&mut self, rank: usize) -> (ListenerId, Handle) {
        let (listener, handle) = self.on(rank, |it, nic| it.listen(nic, OWNER)).unwrap();
        (listener, Handle::decode(&handle.encode()).unwrap())
    }

    fn dial(&mut self, rank: usize, handle: &Handle) -> Result<Option<SendId>, Failure> {
        self.on(rank, |it, nic| it.connect(nic, OWNER, handle, nic.now())).map_err(|it| *it)
    }

    fn accept(&mut self, rank: usize, listener: ListenerId) -> Result<RecvId, Failure> {
        self.until(|rig| rig.on(rank, |it, nic| it.accept(nic, listener, nic.now())).transpose())
            .map_err(|it| *it)
    }

    fn connect(&mut self, from: usize, to: usize) -> Pipe {
        let (listener, handle) = self.listen(to);
        let sender = self.until(|rig| rig.dial(from, &handle).unwrap());
        let receiver = self.accept(to, listener).unwrap();
        self.on(to, |it, nic| it.close_listener(nic, listener));
        Pipe { from, to, sender, receiver }
    }

    fn send(&mut self, pipe: Pipe, buffer: Buffer, tag: i32) -> Posted {
        self.on(pipe.from, |it, nic| it.send(nic, pipe.sender, buffer, tag)).map_err(|it| *it)
    }

    fn receive(&mut self, pipe: Pipe, buffer: Buffer, tag: i32) -> Posted {
        self.on(pipe.to, |it, nic| it.receive(nic, pipe.receiver, &[(buffer, tag)]))
            .map_err(|it| *it)
    }

    /// Posts a receive of `len` blank bytes.
    fn expect(&mut self, pipe: Pipe, len: usize, on_host: bool) -> (Buffer, RequestId) {
        let target = self.lend(pipe.to, vec![0; len], on_host);
        (target, self.receive(pipe, target, 0).unwrap().unwrap())
    }

    /// Sends `bytes`, and waits until the sender is done.
    fn deliver(&mut self, pipe: Pipe, bytes: Vec<u8>) {
        let source = self.lend(pipe.from, bytes, true);
        let request = self.until(|rig| rig.send(pipe, source, 0).unwrap());
        self.until(|rig| rig.sent(pipe, request).unwrap());
    }

    fn test(&mut self, rank: usize, id: CommId, request: RequestId) -> Tested {
        self.on(rank, |it, nic| crate::streams::test(it, nic, id, request)).map_err(|it| *it)
    }

    fn sent(&mut self, pipe: Pipe, request: RequestId) -> Tested {
        self.test(pipe.from, CommId::Send(pipe.sender), request)
    }

    fn received(&mut self, pipe: Pipe, request: RequestId) -> Tested {
        self.test(pipe.to, CommId::Recv(pipe.receiver), request)
    }

    fn close_sender(&mut self, pipe: Pipe) {
        self.on(pipe.from, |it, nic| it.close(nic, CommId::Send(pipe.sender)));
    }

    /// How many whole seconds a receive waits before it fails, and why it does.
    fn await_failure(&mut self, pipe: Pipe, request: RequestId) -> (Micros, Failure) {
        let failure = (0..100).find_map(|seconds| {
            let outcome = self.received(pipe, request).map(|it| assert_eq!(it, None));
            self.pass(SECOND);
            Some((seconds * SECOND, outcome.err()?))
        });
        failure.expect("it hangs")
    }
}
