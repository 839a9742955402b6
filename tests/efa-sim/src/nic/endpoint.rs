//! Enabled endpoints: their setup, their queues, and how they close.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use libfabric_sys::{FI_MSG, FI_RECV, FI_TAGGED};

use super::cq::{Context, Entry, Slot};
use super::{Address, Buffer, Counted, Event, Header, Id, Kind, Nics};
use crate::error::{ENOMEM, Result, Rule, Status};
use crate::network::{NicId, ProcessId, network};

/// The number of errors in an EQ. A count is enough, since the errors are all alike.
pub type EventQueue = Arc<AtomicUsize>;

/// The largest operations that an endpoint takes, in bytes.
#[derive(Clone, Copy)]
pub struct Limits {
    pub message: usize,
    pub rma: usize,
    pub inject_message: usize,
    pub inject_rma: usize,
}

/// What `fi_setopt` can change.
#[derive(Clone, Copy)]
pub struct Options {
    pub limits: Limits,
    pub rnr_retries: usize,
    pub unsolicited: bool,
    pub device_rdma: bool,
    pub homogeneous_peers: bool,
    pub shared_memory: bool,
    pub cuda_api: bool,
}

/// All that is fixed when an endpoint is enabled.
pub struct Setup {
    pub domain: Id,
    pub nic: NicId,
    pub direct: bool,
    pub av: Id,
    pub tx_cq: Id,
    pub rx_cq: Id,
    pub eq: Option<EventQueue>,
    pub tx_depth: usize,
    pub rx_depth: usize,
    pub needs_descriptors: bool,
    pub reports_source: bool,
    pub directs_receives: bool,
    pub orders_sends: bool,
    pub options: Options,
    /// The most bytes that a work request holds itself.
    pub inline_bytes: usize,
    pub counted: Counted,
}

#[derive(Clone, Copy)]
pub struct Tag {
    pub bits: u64,
    pub ignore: u64,
}

pub struct Receive {
    pub buffer: Buffer,
    pub context: Context,
    pub tag: Option<Tag>,
    pub source: Option<Address>,
}

impl Receive {
    pub fn accepts(&self, header: &Header) -> bool {
        let tags_match = match (self.tag, header.tag) {
            (Some(tag), Some(bits)) => (tag.bits ^ bits) & !tag.ignore == 0,
            (mine, theirs) => mine.is_none() && theirs.is_none(),
        };
        tags_match && self.source.is_none_or(|source| source == header.initiator)
    }

    pub fn into_entry(self, endpoint: Id, status: Status) -> Entry {
        let flags = FI_RECV | if self.tag.is_some() { FI_TAGGED } else { FI_MSG };
        Entry {
            buffer: self.buffer,
            ..Entry::new(endpoint, Slot::Receive, self.context, flags, status)
        }
    }
}

/// A packet that has to wait at its target.
pub struct Parcel {
    pub from: ProcessId,
    pub header: Header,
    pub payload: Vec<u8>,
}

pub struct Endpoint {
    pub setup: Setup,
    pub address: Address,
    pub tx_used: usize,
    pub rx_used: usize,
    /// Operations posted with `FI_MORE`, for which the doorbell has not rung.
    pub held_ops: Vec<u64>,
    pub held_receives: Vec<Receive>,
    pub receives: VecDeque<Receive>,
    /// Packets that have arrived and found no receive.
    pub unmatched: VecDeque<Parcel>,
    /// When the latest ordered send leaves.
    pub last_send: super::Time,
    pub software: Software,
}

/// The state of the `efa` fabric's protocol.
#[derive(Default)]
pub struct Software {
    /// Packets that wait for the application to poll.
    pub backlog: VecDeque<Parcel>,
    /// Receives that long sends have matched, by the initiator's process and operation.
    pub landing: BTreeMap<(ProcessId, u64), Receive>,
    /// Peers whose handshake has come.
    pub known: BTreeSet<Address>,
    /// Peers that have been sent a handshake.
    pub greeted: BTreeSet<Address>,
    /// The context of the last operation that completed. From libfabric 1.21 the provider reuses
    /// that operation's record for an emulated write, and does not clear the context.
    pub stale_context: usize,
}

impl Nics {
    pub fn enable(&mut self, setup: Setup) -> Result<(Id, Address)> {
        let Some(qpn) = network().claim_qp(self.me, setup.nic) else {
            return Err(Rule(25).refuse(ENOMEM, "the NIC has no QP left"));
        };
        let address = Address::new(setup.nic, qpn, self.scrambler.bits() >> 1);
        let id = self.new_id();
        let endpoint = Endpoint {
            setup,
            address,
            tx_used: 0,
            rx_used: 0,
            held_ops: Vec::new(),
            held_receives: Vec::new(),
            receives: VecDeque::new(),
            unmatched: VecDeque::new(),
            last_send: Default::default(),
            software: Software::default(),
        };
        self.endpoints.insert(id, endpoint);
        self.by_address.insert(address, id);
        Ok((id, address))
    }

    pub(super) fn endpoint(&mut self, id: Id) -> &mut Endpoint {
        self.endpoints.get_mut(&id).expect("an enabled endpoint")
    }

    /// Cancels the endpoint's work, and discards its completions.
    pub fn close_endpoint(&mut self, id: Id) {
        let ops = self.ops.iter().filter(|(_, op)| op.endpoint == id).map(|(&op, _)| op);
        for op in ops.collect::<Vec<_>>() {
            self.give_up(op, Status::Flushed);
        }
        let Endpoint { setup, address, unmatched, software, .. } =
            self.endpoints.remove(&id).expect("an enabled endpoint");
        self.by_address.remove(&address);
        self.send_queues.remove(&id);
        network().release_qp(self.me, setup.nic, address.qpn);
        for parcel in unmatched.into_iter().chain(software.backlog) {
            if parcel.header.kind != Kind::Go {
                self.answer(parcel.from, &parcel.header, Status::NoSuchQp);
            }
        }
        self.timers
            .retain(|_, event| !matches!(event, Event::Complete(_, it) if it.endpoint == id));
        self.cq(setup.tx_cq).discard(id);
        self.cq(setup.rx_cq).discard(id);
        self.contexts.forget(id);
        self.bus.flush(setup.nic);
    }

    /// Cancels a posted receive, which only the `efa` fabric can do.
    pub fn cancel(&mut self, id: Id, context: usize) {
        let receives = &mut self.endpoint(id).receives;
        let index = receives.iter().position(|receive| receive.context.pointer == context);
        if let Some(receive) = index.and_then(|index| receives.remove(index)) {
            self.complete(receive.into_entry(id, Status::Flushed));
        }
    }
}
