//! Send queues that the test fills and rings by itself, as a GPU does.

use std::ffi::c_void;
use std::ptr::null_mut;

use efa_model::queues::{Buffer, SendEntry, opcode};
use libfabric_sys::gda::*;
use weft_test_gpu::Cuda;
use zerocopy::IntoBytes;

use crate::fabric::*;
use crate::scenario::{eventually, network, sim};

/// A port's send queue, with an entry that writes `from` to the peer's `to`.
struct Ring {
    port: Port,
    queue: fi_efa_wq_attr,
    entry: SendEntry,
    from: Memory,
    to: Memory,
}

impl Ring {
    fn open() -> Self {
        let (port, peer) = Hints { tx_size: 32, ..DIRECT }.pair();
        let (from, to) = (port.memory(64).patterned(), peer.memory(64));
        let (name, mut table) = (FI_EFA_GDA_OPS.as_ptr(), null_mut::<c_void>());
        assert_eq!(
            fi!(port.domain.domain, fid.ops => ops_open(name, 0, &mut table, null_mut())),
            0
        );
        let ops = part(table.cast::<fi_efa_ops_gda>());
        let mut queue = fi_efa_wq_attr::default();
        let mut entry = SendEntry { operation: opcode::WRITE, count: 1, ..Default::default() };
        let SendEntry { ah, target_qp, qkey, .. } = &mut entry;
        // SAFETY: the endpoint and the region are open, and the other pointers are to locals.
        let local_key = unsafe {
            assert_eq!((ops.query_qp_wqs)(port.ep, &mut queue, &mut Default::default()), 0);
            assert_eq!((ops.query_addr)(port.ep, 0, ah, target_qp, qkey), 0);
            (ops.get_mr_lkey)(from.mr)
        };
        let buffer = |it: Memory, key| Buffer { len: 64, key: key as u32, address: it.address };
        entry.buffers = [buffer(to, to.key), buffer(from, local_key)];
        Self { port, queue, entry, from, to }
    }

    /// Writes the entry with this `number`, counting from 0, and rings for it.
    fn post(&self, number: u32) {
        let fi_efa_wq_attr { buffer, entry_size, num_entries, .. } = self.queue;
        let entry = SendEntry { flags: (number / num_entries % 2) as u8, ..self.entry };
        let slot = (buffer + (number % num_entries * entry_size) as usize) as *mut u8;
        // SAFETY: the slot is in the queue, and is no longer than a `SendEntry`.
        unsafe { slot.copy_from(entry.as_bytes().as_ptr(), entry_size as usize) };
        self.ring(number + 1);
    }

    fn ring(&self, count: u32) {
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        // SAFETY: the doorbell is an aligned word, which is mapped while the endpoint is open.
        unsafe { (self.queue.doorbell as *mut u32).write_volatile(count) };
    }

    /// Posts an entry in every slot, and waits until the NIC has started them all.
    fn fill(self) -> Self {
        let depth = self.queue.num_entries;
        (0..depth).for_each(|number| self.post(number));
        eventually(|| (network().counts(0, 0).writes == u64::from(depth)).then_some(()));
        self
    }
}

#[test]
fn rule_31_only_entries_that_are_written_and_have_room_may_be_rung() {
    sim("p5en").run(|| {
        let ring = Ring::open().fill();
        eventually(|| (ring.to.bytes() == ring.from.bytes()).then_some(()));
    });
    sim("p5en").aborts(
        "rule 31: a doorbell was rung for an entry that has not been written",
        || {
            let ring = Ring::open().fill();
            ring.ring(ring.queue.num_entries + 1);
            eventually(|| None::<()>);
        },
    );
    sim("p5en").with("FAULTS", "nic 0 delay 100000000").aborts("entries was overrun", || {
        let ring = Ring::open().fill();
        ring.post(ring.queue.num_entries);
        eventually(|| None::<()>);
    });
}

#[test]
fn rule_31_a_send_queue_may_not_close_while_a_gpu_has_it_mapped() {
    sim("p5en").cuda().aborts("rule 31: an endpoint was closed while a GPU", || {
        let (ring, cuda) = (Ring::open(), Cuda::load(None).unwrap());
        let gpu = cuda.primary(0).unwrap();
        gpu.make_current().unwrap();
        let (entries, page) = (ring.queue.buffer as *mut c_void, rustix::param::page_size());
        let register = cuda_sys::Api::resolve(cuda.library()).cuMemHostRegister.unwrap();
        // SAFETY: the queue's entries start a page, which stays mapped.
        assert_eq!(unsafe { register(entries, page, 0) }, 0);
        close(ring.port.ep);
    });
}
