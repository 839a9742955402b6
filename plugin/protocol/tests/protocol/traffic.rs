//! Random traffic against a plain model: on each connection, the k-th message with some tag ends up
//! in the k-th buffer with that tag, whole, and nothing else in that buffer changes.

use std::collections::VecDeque;

use proptest::prelude::*;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use weft_protocol::{Buffer, RequestId};

use crate::network::{Pipe, Shape, World};

const BLANK: u8 = 0xee;

/// A message and the buffer that the model gives it.
#[derive(Clone)]
struct Delivery {
    tag: i32,
    bytes: Vec<u8>,
    source: Buffer,
    target: Buffer,
}

/// What NCCL would do on one connection.
struct Stream {
    pipe: Pipe,
    unsent: VecDeque<Delivery>,
    unposted: VecDeque<Vec<Delivery>>,
    sending: VecDeque<(RequestId, Delivery)>,
    receiving: VecDeque<(RequestId, Vec<Delivery>)>,
    flushing: VecDeque<(RequestId, Vec<Delivery>)>,
    depth: usize,
}

impl Stream {
    fn new(world: &mut World, rng: &mut SmallRng, pipe: Pipe) -> Self {
        let (tags, widest) = (rng.random_range(1..=9), rng.random_range(1..=8));
        let gpu_share = [0.0, 0.0, 0.5, 1.0][rng.random_range(0..4)];
        let largest = [8, 256, 300, 2000][rng.random_range(0..4)];
        let (mut unsent, mut unposted) = (VecDeque::new(), VecDeque::new());
        // Like NCCL's staging buffer: one region for many messages, so that grants can omit keys.
        let staging = world.register(pipe.to, vec![BLANK; 640 * 2100], gpu_share < 1.0);
        let mut staged = 0;
        for _ in 0..rng.random_range(1..80) {
            let mut delivery = |rng: &mut SmallRng| {
                let len = if rng.random_bool(0.1) { 0 } else { rng.random_range(1..=largest) };
                let bytes: Vec<u8> = (0..len).map(|_| rng.random()).collect();
                let capacity = len + if rng.random() { 0 } else { rng.random_range(0..100) };
                let target = if rng.random_bool(0.8) {
                    staged += 2100;
                    Buffer { address: staging.address + staged - 2100, len: capacity, ..staging }
                } else {
                    world.register(
                        pipe.to,
                        vec![BLANK; capacity as usize],
                        !rng.random_bool(gpu_share),
                    )
                };
                let source = world.register(
                    pipe.from,
                    bytes.clone(),
                    len == 0 || !rng.random_bool(gpu_share / 2.0),
                );
                Delivery { tag: rng.random_range(0..tags) - 1, bytes, source, target }
            };
            let group: Vec<_> = (0..rng.random_range(1..=widest)).map(|_| delivery(rng)).collect();
            // The sender takes the tags in an order of its own, and each tag's messages in theirs.
            let (mut order, mut rest) =
                (group.iter().map(|delivery| delivery.tag).collect::<Vec<_>>(), group.clone());
            order.shuffle(rng);
            unsent.extend(order.into_iter().map(|tag| {
                rest.remove(rest.iter().position(|delivery| delivery.tag == tag).unwrap())
            }));
            unposted.push_back(group);
        }
        let (sending, receiving, flushing) = Default::default();
        Self {
            pipe,
            unsent,
            unposted,
            sending,
            receiving,
            flushing,
            depth: rng.random_range(1..=32),
        }
    }

    fn is_over(&self) -> bool {
        self.unsent.is_empty()
            && self.unposted.is_empty()
            && self.sending.is_empty()
            && self.receiving.is_empty()
            && self.flushing.is_empty()
    }

    fn send(&mut self, world: &mut World) {
        let Some(next) = self.unsent.front() else { return };
        if let Some(request) = world.send(self.pipe, next.source, next.tag).unwrap() {
            self.sending.push_back((request, self.unsent.pop_front().unwrap()));
        }
    }

    fn post(&mut self, world: &mut World) {
        let Some(next) = self.unposted.front().filter(|_| self.receiving.len() < self.depth) else {
            return;
        };
        let group: Vec<_> = next.iter().map(|delivery| (delivery.target, delivery.tag)).collect();
        let request =
            world.receive(self.pipe, &group).unwrap().expect("there is room for 32 receives");
        self.receiving.push_back((request, self.unposted.pop_front().unwrap()));
    }

    fn test_send(&mut self, world: &mut World) {
        let Some((request, delivery)) = self.sending.front() else { return };
        let Some(sizes) = world.test(self.pipe.from, self.pipe.sender, *request).unwrap() else {
            return;
        };
        assert_eq!(sizes, [delivery.source.len]);
        assert!(!world.nodes[self.pipe.from].endpoint.is_using(delivery.source.region));
        world.host(self.pipe.from, |host| {
            host.regions[delivery.source.region as usize].registered = false
        });
        self.sending.pop_front();
    }

    fn test_receive(&mut self, world: &mut World) {
        let Pipe { to, receiver, .. } = self.pipe;
        let Some((request, _)) = self.receiving.front() else { return };
        let Some(sizes) = world.test(to, receiver, *request).unwrap() else { return };
        let (_, group) = self.receiving.pop_front().unwrap();
        assert_eq!(sizes, group.iter().map(|delivery| delivery.source.len).collect::<Vec<_>>());
        for delivery in &group {
            let mut expected = delivery.bytes.clone();
            expected.resize(delivery.target.len as usize, BLANK);
            assert_eq!(world.read(to, delivery.target), expected);
        }
        let Some(last) =
            group.iter().rfind(|delivery| !delivery.target.on_host && !delivery.bytes.is_empty())
        else {
            return;
        };
        match world.on(to, |endpoint, nic| endpoint.flush(nic, receiver, last.target)).unwrap() {
            Some(request) => self.flushing.push_back((request, group)),
            None => self.assert_visible(world, &group),
        }
    }

    fn test_flush(&mut self, world: &mut World) {
        let Some((request, group)) = self.flushing.front() else { return };
        if let Some(sizes) = world.test(self.pipe.to, self.pipe.receiver, *request).unwrap() {
            assert!(sizes.is_empty());
            self.assert_visible(world, group);
            self.flushing.pop_front();
        }
    }

    /// Later messages dirty the staging buffer again, so only a buffer with its own region tells.
    fn assert_visible(&self, world: &World, group: &[Delivery]) {
        for Delivery { target, .. } in group.iter().filter(|delivery| !delivery.target.on_host) {
            world.host(self.pipe.to, |host| {
                let region = &host.regions[target.region as usize];
                assert!(
                    region.bytes.len() != target.len as usize || region.unflushed == 0,
                    "a rail was not flushed"
                );
            });
        }
    }
}

fn shapes() -> impl Strategy<Value = Vec<Shape>> {
    let pick = prop::sample::select::<usize>;
    let shape = (
        1..=8usize,
        pick(vec![1, 2, 5, 64]),
        pick(vec![0, 64, 256]),
        pick(vec![0, 1, 9, 64]),
        pick(vec![128, usize::MAX]),
    );
    let shape = shape.prop_map(|(rails, queue_depth, eager, bounces, max_landings)| Shape {
        rails,
        queue_depth,
        eager_bytes: eager as u16,
        bounce_buffers: bounces as u16,
        max_landings,
        ..Shape::default()
    });
    prop::collection::vec(shape, 1..=3)
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn every_message_reaches_its_buffer(seed: u64, shapes in shapes(), mischief in prop::sample::select(vec![0.0, 0.2])) {
        let (mut world, mut rng) = (World::new(seed, mischief, &shapes), SmallRng::seed_from_u64(seed));
        let mut streams = Vec::new();
        for _ in 0..rng.random_range(1..=6) {
            let pipe = world.connect(rng.random_range(0..shapes.len()), rng.random_range(0..shapes.len()));
            streams.push(Stream::new(&mut world, &mut rng, pipe));
        }
        // Some runs have an eager sender, some an eager receiver, some a slow network.
        let calls = [Stream::send, Stream::post, Stream::test_send, Stream::test_receive, Stream::test_flush];
        let zeal = calls.map(|_| [0.05, 0.5, 1.0][rng.random_range(0..3)]);
        let pace = rng.random_range(1..8);
        for round in 0.. {
            prop_assert!(round < 1_000_000, "it hangs");
            (0..pace).for_each(|_| world.wires.borrow_mut().step());
            let place = rng.random_range(0..streams.len());
            for (call, zeal) in calls.iter().zip(zeal) {
                if rng.random_bool(zeal) {
                    call(&mut streams[place], &mut world);
                }
            }
            // A node that NCCL has finished with is left to its housekeeping thread.
            if round % 500 == 0 {
                world.tick();
            }
            if streams[place].is_over() {
                let Pipe { from, to, sender, receiver } = streams.swap_remove(place).pipe;
                world.on(from, |endpoint, nic| endpoint.close(nic, sender));
                world.on(to, |endpoint, nic| endpoint.close(nic, receiver));
            }
            if streams.is_empty() {
                break;
            }
        }
        world.settle();
        for node in 0..shapes.len() {
            let endpoint = &world.nodes[node].endpoint;
            prop_assert!(endpoint.is_drained());
            prop_assert!(mischief > 0.0 || endpoint.dropped() == 0);
            prop_assert!(world.host(node, |host| host.routes.is_empty() && (0..host.regions.len() as u32).all(|region| !endpoint.is_using(region))));
        }
    }
}

#[test]
fn grants_travel_together_and_ride_with_a_small_message() {
    let (mut world, there) = World::pair(1);
    let back = world.connect(1, 0);
    let packets = |world: &World| world.host(1, |host| host.packets_sent);
    let (buffer, before) = (world.register(1, vec![0; 8], true), packets(&world));
    for _ in 0..8 {
        world.receive(there, &[(buffer, 0)]).unwrap().unwrap();
    }
    assert_eq!(packets(&world), before);
    let reply = world.register(1, vec![1; 8], true);
    world.send(back, reply, 0).unwrap().unwrap();
    world.settle();
    assert_eq!(packets(&world), before + 1);
}

#[test]
fn a_send_waits_until_its_tag_is_in_the_oldest_group() {
    let (mut world, pipe) = World::pair(2);
    let [first, second] = [(); 2].map(|()| world.register(1, vec![0; 8], true));
    let message = world.register(0, vec![1; 8], true);
    world.receive(pipe, &[(first, 1)]).unwrap();
    world.receive(pipe, &[(second, 2)]).unwrap();
    world.settle();
    assert_eq!(world.send(pipe, message, 2), Ok(None));
    assert!(world.send(pipe, message, 1).unwrap().is_some());
    assert!(world.send(pipe, message, 2).unwrap().is_some());
}

#[test]
fn large_messages_load_the_rails_evenly() {
    let shape = Shape { rails: 4, ..Shape::default() };
    let mut world = World::new(3, 0.0, &[shape.clone(), shape]);
    let pipe = world.connect(0, 1);
    let (source, target) =
        (world.register(0, vec![1; 4096], true), world.register(1, vec![0; 4096], true));
    world.receive(pipe, &[(target, 0)]).unwrap();
    world.settle();
    world.send(pipe, source, 0).unwrap().unwrap();
    world.settle();
    assert_eq!(world.host(0, |host| host.bytes_by_rail)[..4], [1024; 4]);
}

#[test]
fn more_receives_than_the_completion_queue_holds_are_granted_in_turn() {
    let shape = Shape { rails: 1, queue_depth: 1000, ..Shape::default() };
    let mut world = World::new(4, 0.0, &[shape.clone(), shape]);
    let (source, target) =
        (world.register(0, vec![1; 1000], true), world.register(1, vec![0; 1000], true));
    let pipes: Vec<_> = (0..300).map(|_| world.connect(0, 1)).collect();
    let receives: Vec<_> =
        pipes.iter().map(|&pipe| world.receive(pipe, &[(target, 0)]).unwrap().unwrap()).collect();
    let (mut unsent, mut rounds) = (pipes.clone(), 0);
    while !unsent.is_empty() {
        world.settle();
        unsent.retain(|&pipe| world.send(pipe, source, 0).unwrap().is_none());
        // Every write lands before the receiver looks.
        (0..2000).for_each(|_| world.wires.borrow_mut().step());
        rounds += 1;
        assert!(rounds <= 300usize.div_ceil(128));
    }
    world.settle();
    for (pipe, request) in pipes.into_iter().zip(receives) {
        assert_eq!(world.test(1, pipe.receiver, request), Ok(Some(vec![1000])));
    }
}
