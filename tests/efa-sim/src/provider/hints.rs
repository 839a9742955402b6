//! What each fabric offers, and how hints select and narrow it.

use efa_model::nic::WIDE_INLINE;
use libfabric_sys::*;

use super::text;
use crate::config::{INLINE, MAX_RMA, MTU, SOFTWARE_INJECT, config};
use crate::network::Resource;

const MSG_DIRECTIONS: u64 = FI_SEND | FI_RECV;
const RMA_DIRECTIONS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const RMA_CAPS: u64 = FI_RMA | RMA_DIRECTIONS;
const DOMAIN_CAPS: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TX_ONLY: u64 = FI_SEND | FI_READ | FI_WRITE;
const RX_ONLY: u64 = FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_SOURCE | FI_DIRECTED_RECV;
/// The modes of the old `FI_MR_BASIC`.
const BASIC_MR: i32 = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
const SOFTWARE_PREFIX: usize = 56;

/// An `fi_info` by value, less its names and addresses. As hints, a zero asks for nothing.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
}

impl Attributes {
    /// # Safety
    /// `info` is a valid `fi_info` of any libfabric since 1.17.
    pub unsafe fn read(info: &fi_info) -> Self {
        let mut domain = fi_domain_attr::default();
        // SAFETY: each pointer is null or valid. Only the domain's struct has grown since 1.17.
        unsafe {
            if !info.domain_attr.is_null() {
                let len = std::mem::offset_of!(fi_domain_attr, max_ep_auth_key);
                (&raw mut domain).cast::<u8>().copy_from(info.domain_attr.cast(), len);
            }
            Self {
                caps: info.caps,
                mode: info.mode,
                addr_format: info.addr_format,
                tx: info.tx_attr.as_ref().copied().unwrap_or_default(),
                rx: info.rx_attr.as_ref().copied().unwrap_or_default(),
                ep: info.ep_attr.as_ref().copied().unwrap_or_default(),
                domain,
            }
        }
    }

    /// The domain that these attributes name.
    pub fn domain_name(&self) -> Option<&str> {
        // SAFETY: `read` copied the pointer from a valid `fi_info`, within the same call.
        unsafe { text(self.domain.name) }
    }
}

/// Whether a fabric can offer `FI_HMEM`.
pub fn has_hmem(direct: bool, api: u32) -> bool {
    let config = config();
    let peer_to_peer = config.profile.gpudirect;
    let usable = if direct {
        peer_to_peer
    } else {
        api >= fi_version(1, 18) || crate::config::device_rdma(api)
    };
    usable && config.cuda && efa_model::cuda::has_driver()
}

/// The most entries of a send queue. A queue of wide entries, which hold more inline bytes, has
/// half as many.
pub fn tx_depth(direct: bool, inline_bytes: usize) -> usize {
    (config().tx_depth >> u8::from(direct && inline_bytes > INLINE)).max(1)
}

/// What a fabric gives in answer to hints, or `None` if it cannot meet them.
pub fn answer(direct: bool, api: u32, hints: Option<&Attributes>) -> Option<Attributes> {
    let wants_hmem = hints.is_none_or(|hints| hints.caps & FI_HMEM != 0);
    let mut offer = offer(direct, wants_hmem && has_hmem(direct, api));
    if let Some(hints) = hints {
        // Wide work requests came after libfabric 2.6.
        if direct && hints.tx.inject_size > INLINE && config().nic_counts() && config().since(2, 7)
        {
            (offer.tx.inject_size, offer.tx.size) = (WIDE_INLINE, tx_depth(direct, WIDE_INLINE));
        }
        if !(meets_caps(&offer, hints) && meets_sizes(&offer, hints) && meets_domain(&offer, hints))
        {
            return None;
        }
        narrow(&mut offer, hints, direct);
    }
    if direct && config().since(2, 4) {
        if hints.is_none_or(|hints| hints.mode & FI_RX_CQ_DATA != 0) {
            offer.mode |= FI_RX_CQ_DATA;
            offer.rx.mode |= FI_RX_CQ_DATA;
        } else if !config().unsolicited {
            if hints.is_some_and(|hints| hints.caps & FI_RMA != 0) {
                return None;
            }
            offer.caps &= !RMA_CAPS;
        }
    }
    offer.tx.caps = offer.caps & !(RX_ONLY | DOMAIN_CAPS);
    offer.rx.caps = offer.caps & !(TX_ONLY | DOMAIN_CAPS);
    Some(offer)
}

fn offer(direct: bool, hmem: bool) -> Attributes {
    let config = config();
    let when = |condition: bool, bits: u64| if condition { bits } else { 0 };
    // Before 2.4 `efa-direct` has no way to say that a write with data takes a receive.
    let rma = !direct || config.nic_writes() && (config.unsolicited || config.since(2, 4));
    let mode = when(direct, FI_CONTEXT2);
    let msg_order = when(!direct, FI_ORDER_SAS);
    let iov_limit = if direct { 2 } else { 4 };
    let progress =
        if direct || !config.since(2, 1) { FI_PROGRESS_AUTO } else { FI_PROGRESS_MANUAL };
    Attributes {
        caps: (FI_MSG | MSG_DIRECTIONS | FI_SOURCE | DOMAIN_CAPS)
            | when(rma, RMA_CAPS)
            | when(hmem, FI_HMEM)
            | when(!direct, FI_TAGGED | FI_DIRECTED_RECV),
        mode,
        addr_format: FI_ADDR_EFA,
        tx: fi_tx_attr {
            mode,
            msg_order,
            iov_limit,
            inject_size: if direct { INLINE } else { SOFTWARE_INJECT },
            size: config.tx_depth,
            rma_iov_limit: 1,
            ..Default::default()
        },
        rx: fi_rx_attr { mode, msg_order, iov_limit, size: config.rx_depth, ..Default::default() },
        ep: fi_ep_attr {
            type_: FI_EP_RDM,
            protocol: FI_PROTO_EFA,
            protocol_version: if direct { 1 } else { 4 },
            max_msg_size: if !direct {
                usize::MAX
            } else if rma {
                MAX_RMA
            } else {
                MTU
            },
            mem_tag_format: when(!direct, 0xaaaa_aaaa_aaaa_aaaa),
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            ..Default::default()
        },
        domain: domain_offer(progress, direct, hmem),
    }
}

fn domain_offer(progress: fi_progress, direct: bool, hmem: bool) -> fi_domain_attr {
    let when = |condition: bool, bits: i32| if condition { bits } else { 0 };
    fi_domain_attr {
        threading: FI_THREAD_SAFE,
        control_progress: progress,
        data_progress: progress,
        resource_mgmt: FI_RM_ENABLED,
        av_type: FI_AV_TABLE,
        mr_mode: BASIC_MR | when(direct, FI_MR_LOCAL) | when(hmem, FI_MR_HMEM),
        mr_key_size: 4,
        cq_data_size: 4,
        cq_cnt: config().limit(Resource::Cq),
        ep_cnt: config().limit(Resource::Qp),
        cntr_cnt: if config().since(2, 6) { config().limit(Resource::Counter) } else { 0 },
        tx_ctx_cnt: config().limit(Resource::Qp),
        rx_ctx_cnt: config().limit(Resource::Qp),
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        mr_iov_limit: 1,
        mr_cnt: config().limit(Resource::Mr),
        caps: DOMAIN_CAPS,
        ..Default::default()
    }
}

fn within(asked: u64, offered: u64) -> bool {
    asked & !offered == 0
}

fn meets_caps(offer: &Attributes, hints: &Attributes) -> bool {
    const TX_FLAGS: u64 = FI_INJECT | FI_COMPLETION | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
    let accepts_mode = |mode| within(offer.mode, if mode == 0 { hints.mode } else { mode });
    matches!(hints.ep.type_, FI_EP_UNSPEC | FI_EP_RDM)
        && matches!(hints.ep.protocol, FI_PROTO_UNSPEC | FI_PROTO_EFA)
        && matches!(hints.addr_format, FI_FORMAT_UNSPEC | FI_ADDR_EFA)
        && within(hints.caps | hints.tx.caps | hints.rx.caps, offer.caps)
        && [0, hints.tx.mode, hints.rx.mode].into_iter().all(accepts_mode)
        && within(hints.tx.msg_order | hints.rx.msg_order, offer.tx.msg_order)
        && hints.tx.comp_order | hints.rx.comp_order == 0
        && within(hints.tx.op_flags, TX_FLAGS)
        && within(hints.rx.op_flags, FI_COMPLETION)
}

fn meets_sizes(offer: &Attributes, hints: &Attributes) -> bool {
    let sizes = |it: &Attributes| {
        let (tx, rx, ep) = (it.tx, it.rx, it.ep);
        [tx.size, tx.inject_size, tx.iov_limit, tx.rma_iov_limit, rx.size, rx.iov_limit]
            .into_iter()
            .chain([ep.max_msg_size, ep.max_order_raw_size, ep.max_order_war_size])
            .chain([ep.max_order_waw_size, ep.tx_ctx_cnt, ep.rx_ctx_cnt, ep.auth_key_size])
            .chain([it.domain.cq_data_size, it.domain.mr_iov_limit, it.domain.mr_cnt])
    };
    let messages_only = offer.mode & FI_CONTEXT2 != 0 && hints.caps & FI_RMA == 0;
    sizes(hints).zip(sizes(offer)).all(|(asked, offered)| asked <= offered)
        && !(messages_only && hints.ep.max_msg_size > MTU)
}

fn meets_domain(offer: &Attributes, hints: &Attributes) -> bool {
    let (offer, hints) = (offer.domain, hints.domain);
    within(offer.mr_mode as u64, hints.mr_mode as u64)
        && within(hints.caps, offer.caps)
        && (hints.data_progress != FI_PROGRESS_AUTO || offer.data_progress == FI_PROGRESS_AUTO)
}

/// Takes away what was not asked for, and grants the choices that the hints make.
fn narrow(offer: &mut Attributes, hints: &Attributes, direct: bool) {
    fn choose<T: Copy + Default + PartialEq>(offered: &mut T, asked: T) {
        if asked != T::default() {
            *offered = asked;
        }
    }
    if hints.caps != 0 {
        let implied = |kinds: u64, directions: u64| {
            if hints.caps & kinds != 0 && hints.caps & directions == 0 { directions } else { 0 }
        };
        offer.caps &= hints.caps
            | DOMAIN_CAPS
            | implied(FI_MSG | FI_TAGGED, MSG_DIRECTIONS)
            | implied(FI_RMA, RMA_DIRECTIONS);
    }
    (offer.tx.op_flags, offer.rx.op_flags) = (hints.tx.op_flags, hints.rx.op_flags);
    offer.tx.msg_order &= hints.tx.msg_order;
    offer.rx.msg_order &= hints.rx.msg_order;
    offer.domain.mr_mode |= hints.domain.mr_mode & FI_MR_LOCAL;
    choose(&mut offer.tx.size, hints.tx.size);
    choose(&mut offer.rx.size, hints.rx.size);
    choose(&mut offer.tx.inject_size, hints.tx.inject_size);
    choose(&mut offer.tx.iov_limit, hints.tx.iov_limit);
    choose(&mut offer.rx.iov_limit, hints.rx.iov_limit);
    choose(&mut offer.tx.tclass, hints.tx.tclass);
    choose(&mut offer.domain.threading, hints.domain.threading);
    choose(&mut offer.domain.data_progress, hints.domain.data_progress);
    choose(&mut offer.domain.control_progress, hints.domain.control_progress);
    if direct && hints.caps & FI_RMA == 0 {
        offer.ep.max_msg_size = MTU;
    }
    if !direct && hints.mode & FI_MSG_PREFIX != 0 {
        offer.mode |= FI_MSG_PREFIX;
        offer.ep.msg_prefix_size = SOFTWARE_PREFIX;
    }
}
