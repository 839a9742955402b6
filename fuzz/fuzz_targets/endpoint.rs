//! Any packets and landings, at an endpoint that is connected to itself and has sends and receives
//! under way. It may fail its comms, but must not panic.

#![no_main]

use std::time::{Duration, Instant};

use weft_fuzz::{Loopback, buffer, config, events};
use weft_protocol::net::{CommId, Communicator, Endpoint, Options};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choices, input)) = input.split_first() else { return };
    let (nic, mut now, owner) = (&mut Loopback::default(), Instant::now(), Communicator(0));
    let (bounces, checksums, on_host) =
        (buffer(1 << 19, 1 << 17, true), choices & 1 == 1, choices & 2 == 2);
    let copied_bytes = (choices & 8 == 8).then_some(0);
    let options =
        Options { small_bytes: 64, copied_bytes, bounces, checksums, ..Options::default() };
    let mut endpoint = Endpoint::new(config(), options, now);
    let (listener, handle) = endpoint.listen(nic, owner).unwrap();
    let sender = (0..9).find_map(|_| endpoint.connect(nic, owner, &handle, now).unwrap()).unwrap();
    let receiver = (0..9).find_map(|_| endpoint.accept(nic, listener, now).unwrap()).unwrap();

    let mut requests = Vec::new();
    for (turn, event) in (0..).zip(events(input)) {
        let group = [(buffer(0, 600, on_host), 0), (buffer(600, 8, on_host), 1)];
        let receive = endpoint.receive(nic, receiver, &group[..1 + turn % 2]);
        requests.extend(receive.ok().flatten().map(|it| (CommId::Recv(receiver), it)));
        nic.0.push_back((turn as u8 % 2, event));
        now += Duration::from_millis(u64::from(choices >> 4) * 100);
        endpoint.tick(nic, now);
        if choices & 4 == 4 {
            let send = endpoint.send(nic, sender, buffer(1000, [500, 8][turn % 2], true), 0);
            requests.extend(send.ok().flatten().map(|it| (CommId::Send(sender), it)));
        }
        requests.retain(|&(id, request)| endpoint.test(nic, id, request, |_| ()) == Ok(false));
    }
    endpoint.report(nic, now, 0);
    endpoint.evict(nic, owner);
    (0..4).for_each(|turn| _ = endpoint.tick(nic, now + Duration::from_secs(6 * turn)));
});
