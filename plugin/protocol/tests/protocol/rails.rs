//! Orders of events on two rails that the seeded simulation meets only once in many thousand seeds.

use std::time::Duration;

use weft_protocol::{Buffer, RequestId};

use crate::network::{Pipe, Shape, World};

/// Enough for a stripe on each rail.
const LEN: usize = 600;

/// A connection that fails over, with a receive into GPU memory that the sender has heard of.
fn granted(seed: u64) -> (World, Pipe, Buffer, RequestId) {
    let shape = Shape { fails_over: true, ..Shape::default() };
    let mut world = World::new(seed, 0.0, &[shape.clone(), shape]);
    let pipe = world.connect(0, 1);
    let target = world.register(1, vec![0; LEN], false);
    let receive = world.receive(pipe, &[(target, 0)]).unwrap().unwrap();
    world.settle();
    (world, pipe, target, receive)
}

/// Sends the message, and runs both nodes until the sender is done.
fn send(world: &mut World, pipe: Pipe) {
    let source = world.register(0, vec![7; LEN], true);
    let request = world.send(pipe, source, 0).unwrap().unwrap();
    world.until(|world| {
        world.tick();
        world.test(0, pipe.sender, request).unwrap()
    });
}

/// The stripe is written again by the other rail. The first write could still reach the GPU later,
/// after the buffer has been given back, unless the flush reads through its rail too.
#[test]
fn a_flush_covers_a_write_that_was_taken_for_lost() {
    for seed in 0..8 {
        let (mut world, pipe, target, receive) = granted(seed);
        world.host(0, |host| host.failing_rail = Some(1));
        send(&mut world, pipe);
        world.until(|world| world.test(1, pipe.receiver, receive).unwrap());
        let unflushed =
            |world: &World| world.host(1, |host| host.regions[target.region as usize].unflushed);
        assert_eq!(unflushed(&world), 0b11);
        assert_eq!(world.host(0, |host| host.bytes_by_rail[0]), LEN, "no stripe was written again");

        let flush = world.on(1, |endpoint, nic| endpoint.flush(nic, pipe.receiver, target));
        let flush = flush.unwrap().unwrap();
        world.until(|world| world.test(1, pipe.receiver, flush).unwrap());
        assert_eq!(unflushed(&world), 0);
    }
}

/// The receiver learns on one rail that its sender has gone, before it reads the other.
#[test]
fn what_a_sender_wrote_before_it_left_is_received() {
    for seed in 0..8 {
        let (mut world, pipe, target, receive) = granted(seed);
        world.host(1, |host| host.unread_rail = Some(1));
        send(&mut world, pipe);
        world.on(0, |endpoint, nic| endpoint.close(nic, pipe.sender));
        let wait_in_vain = |world: &mut World| {
            for _ in 0..200 {
                world.wires.borrow_mut().step();
                world.tick();
                assert_eq!(world.test(1, pipe.receiver, receive), Ok(None));
            }
        };
        wait_in_vain(&mut world);

        world.host(0, |host| host.dead = true);
        let packets = |world: &World| world.host(1, |host| host.packets_sent);
        let before_the_probe = packets(&world);
        world.until(|world| {
            world.now += Duration::from_secs(1);
            wait_in_vain(world);
            (packets(world) > before_the_probe).then_some(())
        });

        world.host(1, |host| host.unread_rail = None);
        let sizes = world.until(|world| world.test(1, pipe.receiver, receive).unwrap());
        assert_eq!((sizes, world.read(1, target)), (vec![LEN as u32], vec![7; LEN]));
    }
}
