//! How providers and versions of libfabric differ, as data.
//!
//! The rail and the layers above it go by a [`Profile`], and never by a provider's name or version.
//! `docs/contributing/architecture.md` has a table of what each provider reports.

use libfabric_sys as sys;

use crate::Version;

/// Posting a packet to a NIC takes about as long as copying this many bytes into a packet and out
/// again. On tcp a post takes a system call, which costs more than any copy that fits in a packet.
const SMALL_BYTES: u32 = 1024;

/// What an `fi_info` says of a provider.
#[derive(Clone, Copy, Default)]
pub(crate) struct Advertised<'a> {
    pub provider: &'a str,
    pub fabric: &'a str,
    pub caps: u64,
    pub mode: u64,
    pub mr_mode: i32,
    pub key_bytes: usize,
    pub data_bytes: usize,
    pub tx_depth: usize,
    pub rx_depth: usize,
    pub endpoints: usize,
}

/// How a write with completion data is posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteStyle {
    /// One call posts the write and its data.
    Plain,
    /// The completion data travels in an empty write behind the real one. `ofi_rxm` over TCP
    /// crashes if a connection ends in the middle of a write with data: its error path follows a
    /// null context.
    DataFollows,
    /// The first write to a peer waits for the provider's handshake. Without that, `efa` before
    /// libfabric 1.19 asks the target to read a large write, and a target that cannot read crashes.
    AfterHandshake,
}

/// How a provider, in one version of libfabric, differs from others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    /// A transfer that has timed out can go again by another rail. That needs a provider which says
    /// truly whether a write has landed, and keeps no order that a loss would stall.
    pub fails_over: bool,
    /// Closing a region stops the writes into it and from it, and the endpoint stays usable. Each such
    /// write fails at its writer.
    pub keys_fence_writes: bool,
    /// A completion says only that our own kernel has taken the bytes, and a broken connection
    /// loses them without an error. So peers need a keepalive and loss detection.
    pub loses_silently: bool,
    /// The kernel copies each byte, on the thread that posts or polls, to and from a socket.
    pub copies_in_kernel: bool,
    /// The bytes of a write land in the order of their addresses.
    pub writes_are_streamed: bool,
    /// The largest message that is cheaper to copy into a packet than to post by itself.
    pub small_bytes: u32,
    /// The NIC moves data by itself, so a rail needs polling only for its completions.
    pub is_offloaded: bool,
    /// GIN's data is fastest when the target reads it from the sender's host memory. That holds
    /// where writes cannot be fenced.
    pub pulls: bool,
    /// A packet can be sent from the endpoint for writes, with a message that the NIC reads in
    /// place. That keeps the message off the endpoint for packets, so a rail must have both.
    pub sends_in_place: bool,
    /// A message that is sent in place can be in GPU memory. Before libfabric 2.6, the provider
    /// assumes that all parts of a packet are in the same kind of memory as the first.
    pub sends_from_gpu: bool,
    /// How many endpoints a rail takes if it asks for a control endpoint. A rail that does not ask
    /// takes one.
    pub endpoints_per_rail: usize,
    /// The provider's NICs are the instance type's own. So they are grouped by GPU, the platform's
    /// defaults apply, and they are expected to reach GPU memory.
    pub uses_platform_nics: bool,
    /// The rails of a process share one domain on each NIC, and so their address handles.
    pub shares_domains: bool,
    /// Peers' writes complete straight into the NIC's queue, with no software to hold them back.
    pub writes_complete_on_nic: bool,
    /// Both ends must agree on [`Self::writes_use_receives`].
    pub ends_agree_on_receives: bool,
    /// The provider is one of EFA's fabrics, which have endpoint options, an event queue, traffic
    /// classes, keys of 32 bits and the NIC's statuses.
    pub(crate) efa: bool,
    /// Each call is one work request of the NIC: nothing is queued in software.
    pub(crate) direct: bool,
    /// The provider runs a protocol of its own over the NIC, as the `efa` fabric does. So its work
    /// for a peer can fail with nothing to say which peer that was.
    pub has_own_protocol: bool,
    /// The provider may report a failed transfer again for each of its packets, which leaves the
    /// domain unusable. That ended with libfabric 2.3.1, which cannot be told from 2.3.0.
    pub may_repeat_errors: bool,
    /// A handshake that fails is reported as an empty write, with the context of an earlier operation.
    pub handshakes_borrow_contexts: bool,
    /// Closing an endpoint waits until all that it has sent has ended. From libfabric 2.5 the `efa`
    /// fabric waits only for its own acknowledgements, which a stopped peer can still hold up.
    pub close_awaits_sends: bool,
    /// The domains of a NIC share a protection domain, so closing the address vector of one domain
    /// aborts the other domains' work to the same hosts. The provider's list of domains also has no
    /// lock.
    pub domains_interfere: bool,
    /// Opening a domain allocates and frees GPU memory, if libfabric has found CUDA.
    pub domains_call_cuda: bool,
    /// Closing an endpoint leaves open the sockets that it has accepted and not yet heard from.
    pub forgets_sockets: bool,
    /// The provider makes a connection to each peer, at the first operation for that peer.
    pub connects: bool,
    /// The NIC writes to the completion queue, so its size is limited and nothing protects it from
    /// overrun. A queue in software grows.
    pub cq_on_nic: bool,
    /// An address can be removed safely. On tcp a removal would close a socket on which the peer
    /// may be saying hello again. On `efa` it would reset our half of the count of messages.
    /// `efa-direct` before 2.6 can crash if the peer's queue pair number has been used again.
    pub removes_addresses: bool,
    /// The provider takes GPU memory.
    pub gpu_memory: bool,
    /// The provider takes GPU memory as a DMA-BUF.
    pub dmabuf: bool,
    /// Given GPU memory by its address, the provider makes a DMA-BUF of the first allocation in
    /// that range. If that fails, so does the registration, and only later registrations really go
    /// by address.
    pub exports_gpu_memory: bool,
    /// Remote memory is named by its address, and not by an offset into its region.
    pub virtual_addresses: bool,
    /// How many bytes of a region's key Weft chooses, or 0 if the provider chooses keys.
    pub own_key_bytes: usize,
    /// A write's length travels in the upper half of its completion data, since the sockets
    /// providers of libfabric 1.17 report no length.
    pub length_in_data: bool,
    /// The provider may report a length of 0 for every write that the NIC does, as 1.18.0 to 1.19.0
    /// do. libfabric's version does not tell 1.19.0 from 1.19.1, so only a trial can show the
    /// fault.
    pub may_lose_write_lengths: bool,
    /// How a write with completion data is posted.
    pub write_style: WriteStyle,
    /// Where the NIC cannot write, the provider sends a write of up to this size as one packet, which
    /// takes one of its own receives. A longer one takes another round trip. It is 0 for other providers.
    pub write_packet_bytes: u32,
    /// A write's completion names the writer. `ofi_rxm` and `net` leave a stale number there.
    pub names_writers: bool,
    /// A write with data uses up a posted receive.
    pub writes_use_receives: bool,
    /// A write may use up a posted receive, and its completion then has that receive's context.
    /// Elsewhere the context means nothing: the `efa` fabric leaves an earlier operation's there.
    pub writes_name_receives: bool,
    /// The provider [copies in the kernel](Self::copies_in_kernel), and a thread can sleep until a
    /// rail needs it. Before libfabric 1.19, the descriptor that tcp gives to wait on is always
    /// readable.
    pub suits_threads: bool,
    /// How many operations one endpoint's transmit queue holds, for all peers together. `tcp` and
    /// `net` have a queue for each connection, which grows.
    pub tx_depth: Option<usize>,
    /// How many receives can be posted on one endpoint.
    pub rx_depth: usize,
    /// How many endpoints the NIC has, for all processes together, if they are scarce.
    pub max_endpoints: Option<usize>,
}

impl Profile {
    pub(crate) fn new(info: &Advertised<'_>, version: Version) -> Self {
        let (efa, direct) = (info.provider == "efa", info.fabric == "efa-direct");
        let has_own_protocol = efa && !direct;
        let tcp = matches!(info.provider.split(';').next(), Some("tcp" | "net"));
        // The `efa` fabric sizes the NIC's completion queue for one endpoint. Before libfabric 2.2,
        // EFA binds only one endpoint to an address vector.
        let has_one_endpoint = has_own_protocol || (efa && version < Version(2, 2));
        // Before 2.2 each address vector has its own handles, so there is nothing to share. The `efa`
        // fabric closes an endpoint under its domain's lock, and before 2.5 waits there for its sends.
        let shares_domains = efa && version >= if direct { Version(2, 2) } else { Version(2, 5) };
        let gpu_memory = info.caps & sys::FI_HMEM != 0;
        let writes_use_receives = info.mode & sys::FI_RX_CQ_DATA != 0;
        let write_style = match info.provider {
            "tcp;ofi_rxm" | "net;ofi_rxm" => WriteStyle::DataFollows,
            "efa" if version < Version(1, 19) => WriteStyle::AfterHandshake,
            _ => WriteStyle::Plain,
        };
        let chooses_keys = info.mr_mode & sys::FI_MR_PROV_KEY != 0;
        Self {
            fails_over: direct,
            keys_fence_writes: direct,
            loses_silently: tcp,
            copies_in_kernel: tcp,
            writes_are_streamed: tcp,
            small_bytes: if tcp { u32::MAX } else { SMALL_BYTES },
            is_offloaded: direct,
            pulls: info.provider == "tcp" && version >= Version(1, 19),
            sends_in_place: direct && !has_one_endpoint,
            sends_from_gpu: direct && gpu_memory && version >= Version(2, 6),
            endpoints_per_rail: if has_one_endpoint { 1 } else { 2 },
            uses_platform_nics: efa,
            shares_domains,
            writes_complete_on_nic: direct,
            ends_agree_on_receives: efa,
            efa,
            direct,
            has_own_protocol,
            may_repeat_errors: has_own_protocol && version < Version(2, 4),
            handshakes_borrow_contexts: has_own_protocol && version < Version(1, 21),
            close_awaits_sends: has_own_protocol && version < Version(2, 5),
            domains_interfere: efa && version < Version(2, 2),
            domains_call_cuda: efa && version < Version(2, 0),
            forgets_sockets: tcp,
            connects: !efa,
            cq_on_nic: efa,
            removes_addresses: direct && version >= Version(2, 6),
            gpu_memory,
            dmabuf: gpu_memory && version >= Version(1, 20),
            exports_gpu_memory: efa && gpu_memory && version >= Version(2, 5),
            virtual_addresses: info.mr_mode & sys::FI_MR_VIRT_ADDR != 0,
            own_key_bytes: if chooses_keys { 0 } else { info.key_bytes.clamp(1, 8) },
            length_in_data: info.data_bytes >= 8 && !efa,
            may_lose_write_lengths: efa && (Version(1, 18)..Version(1, 20)).contains(&version),
            write_style,
            write_packet_bytes: if has_own_protocol { 8 << 10 } else { 0 },
            names_writers: efa || info.provider == "tcp",
            writes_use_receives,
            // libfabric 2.1 to 2.3 do not say whether writes on `efa-direct` use up receives.
            writes_name_receives: direct || writes_use_receives,
            suits_threads: info.provider == "tcp" && version >= Version(1, 19),
            tx_depth: (!matches!(info.provider, "tcp" | "net")).then_some(info.tx_depth.max(1)),
            rx_depth: info.rx_depth.max(1),
            max_endpoints: efa.then_some(info.endpoints),
        }
    }
}
