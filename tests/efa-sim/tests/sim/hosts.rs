//! A network of many hosts.

use crate::child::Child;
use crate::fabric::*;
use crate::scenario::{efa, network};

#[test]
fn forty_hosts_each_write_to_one_and_read_it_back() {
    efa("p5").with("NICS", 0).run(|| {
        let hosts = (0..40).map(|index| 255 - 6 * index);
        let visit = |host: usize| {
            Child::on_host(host, |line| {
                let port = DIRECT.port(0);
                let (from, back) = (port.memory(8).fill(host as u8), port.memory(8));
                let slot = port.connect(line, from);
                port.write(work(from).at(slot).data(host as u64)).done();
                port.read(work(back).at(slot)).done();
                assert_eq!(back.bytes(), from.bytes());
            })
        };
        let children: Vec<_> = hosts.clone().map(visit).collect();
        let hub = DIRECT.port(0);
        for (host, mut child) in hosts.zip(children) {
            let (slot, address) = (hub.memory(8), hub.insert(child.line.swap(hub.name())));
            child.line.swap_number(slot.address);
            child.line.swap_number(slot.key);
            child.join();
            let Completion { entry, source } = hub.done();
            assert_eq!((entry.data, source, slot.byte(7)), (host as u64, address, host as u8));
            assert_eq!(network().counts(host, 0).writes, 1);
        }
    });
}
