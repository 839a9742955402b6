//! The table of settings. The struct, its defaults, its parsing and its manual all come from here.

use std::path::PathBuf;
use std::time::Duration;

use crate::NCCL_FAULTS;
use crate::forms::{
    Count, Flag, Form, Interfaces, Microseconds, Names, Optional, Path, Sentinel, Size, Time,
};
use crate::reader::Reader;

/// One setting, in words.
#[derive(Clone, Debug)]
pub struct Description {
    /// Its `WEFT_*` variable.
    pub name: String,
    /// The aws-ofi-nccl variable that means the same.
    pub alias: Option<&'static str>,
    /// Its default, as a user would type it.
    pub default: String,
    /// The values that it takes.
    pub allowed: String,
    /// What it does, in Markdown.
    pub meaning: &'static str,
}

/// Each row is `field: Type = default, form;` with `, "ALIAS"` before the `;` where there is one.
macro_rules! settings {
    ($(
        $(#[doc = $meaning:literal])+
        $field:ident: $type:ty = $default:expr, $form:expr $(, $alias:literal)?;
    )+) => {
        /// Every run-time setting. The field `rails` is set by `WEFT_RAILS`, and so on.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $($(#[doc = $meaning])+ pub $field: $type,)+
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: $default,)+ }
            }
        }

        impl Settings {
            pub(crate) fn take_from(reader: &mut Reader) -> Self {
                Self {
                    $($field: reader
                        .take(&variable(stringify!($field)), None$(.or(Some($alias)))?, &$form)
                        .unwrap_or_else(|| $default),)+
                }
            }

            /// Describes every setting, in the order of the manual.
            pub fn describe() -> Vec<Description> {
                vec![$(Description {
                    name: variable(stringify!($field)),
                    alias: None$(.or(Some($alias)))?,
                    default: $form.show(&$default),
                    allowed: $form.allowed(),
                    meaning: concat!($($meaning),+).trim_start(),
                },)+]
            }
        }
    };
}

fn variable(field: &str) -> String {
    format!("WEFT_{}", field.to_ascii_uppercase())
}

settings! {
    /// Fail the job when there is no fabric, when the host has EFA or another fast fabric that cannot
    /// be used, or when GPUDirect is off on a platform that has it. Otherwise Weft warns, and goes on
    /// or lets NCCL fall back to sockets.
    strict: bool = false, Flag;

    /// Abort the process on a network error, for releases of NCCL that hang when given one. A
    /// registration that fails is only reported, since NCCL may do without it.
    abort_on_error: bool = false, Flag, "OFI_NCCL_ABORT_ON_ERROR";

    /// How long a connect waits for the first answer from the listener's process.
    connect_timeout: Duration = Duration::from_secs(300),
        Time(Duration::from_millis(1)..=Duration::from_secs(24 * 3600));

    /// How long a peer's host may be silent, while a call waits for it, before that call fails. A
    /// peer that is idle or stopped is not silent. An EFA NIC may give up sooner.
    peer_timeout: Duration = Duration::from_secs(60),
        Time(Duration::from_secs(5)..=Duration::from_secs(24 * 3600));

    /// Check every message from end to end, and name the rail of a bad one. It is slow, and must be
    /// set on all ranks or none.
    checksum: bool = false, Flag;

    /// The libfabric to load. With `auto`, Weft looks on the loader's path and in
    /// `/opt/amazon/efa`.
    libfabric: Option<PathBuf> = None, Optional(Path, Sentinel::AUTO);

    /// The CUDA driver to load. With `auto` it is `libcuda.so.1`, where there is one.
    cuda_driver: Option<PathBuf> = None, Optional(Path, Sentinel::AUTO);

    /// Where sysfs is mounted. The topology and the instance type are read from it.
    sysfs_root: PathBuf = PathBuf::from("/sys"), Path;

    /// Rails per device. With more rails than NICs, several are opened on one NIC. With `auto` there
    /// is one for each NIC, and on tcp with threads up to 6 more: half the cores, less two.
    rails: Option<usize> = None, Optional(Count(1..=8), Sentinel::AUTO_OR_ZERO),
        "OFI_NCCL_FORCE_NUM_RAILS";

    /// On tcp, give each rail after the first a thread, which copies the large messages. With `auto`
    /// they have one if the process may use 8 cores or more. It needs libfabric 1.19. EFA has none.
    rail_threads: Option<bool> = None, Optional(Flag, Sentinel::AUTO);

    /// The most such threads in a process. A communicator whose threads would pass this gets one
    /// rail. With `auto` it is the number of cores, and there is no limit if `WEFT_RAILS` or
    /// `WEFT_RAIL_THREADS` is set.
    max_rail_threads: Option<usize> = None, Optional(Count(1..=1 << 16), Sentinel::AUTO);

    /// The smallest message that is left to those threads. Smaller ones take the first rail.
    rail_thread_min_size: usize = 12 << 10, Size(1..=1 << 30);

    /// A message gets a stripe for each time that this fits into it. If it is set, no stripe is cut
    /// smaller. A lower value spreads smaller messages over the rails, at the cost of more writes.
    /// With `auto` it is 128 KiB, and 32 KiB where rails have threads.
    min_stripe_size: Option<usize> = None, Optional(Size(128..=1 << 30), Sentinel::AUTO),
        "OFI_NCCL_MIN_STRIPE_SIZE";

    /// Whether a remainder gets a stripe too, and the number of stripes then falls to a divisor of
    /// the rails', as in aws-ofi-nccl. A stripe can then be half of `WEFT_MIN_STRIPE_SIZE`. With `auto`
    /// this is on for EFA, unless that size is set.
    round_stripes_up: Option<bool> = None, Optional(Flag, Sentinel::AUTO);

    /// Where the NIC cannot write, as on p4d, whether a message of up to 64 KiB is written in pieces of one
    /// packet each. That saves a round trip, and costs more CPU time. With `auto` this is on, unless
    /// `WEFT_MIN_STRIPE_SIZE` is set.
    write_in_packets: Option<bool> = None, Optional(Flag, Sentinel::AUTO);

    /// The largest message that may be sent before its receive is granted, at the cost of a copy.
    eager_max_size: Option<usize> = Some(8 << 10),
        Optional(Size(0..=8 << 10), Sentinel::OFF_OR_NEGATIVE), "OFI_NCCL_EAGER_MAX_SIZE";

    /// Let messages in GPU memory be eager too. It needs `efa-direct` of libfabric 2.6 or later,
    /// and `WEFT_CHECKSUM` turns it off.
    eager_from_gpu: bool = true, Flag;

    /// Let a message be eager while earlier ones of its connection are being written. With `auto`
    /// this is off for EFA, and on elsewhere.
    eager_behind_writes: Option<bool> = None, Optional(Flag, Sentinel::AUTO);

    /// The latency reported to NCCL, which picks algorithms by it. With `auto` it is the
    /// platform's.
    net_latency: Option<f32> = None,
        Optional(Microseconds(0.0..=1e6), Sentinel::AUTO_OR_NEGATIVE), "OFI_NCCL_NET_LATENCY";

    /// A [file of rules](docs/tuning.md#the-file) that choose NCCL's algorithms, from `weft tune` or
    /// in the CSV of NVIDIA's example tuner. All ranks need the same rules.
    tuner_file: Option<PathBuf> = None, Optional(Path, Sentinel::NONE);

    /// The [faults of NCCL's](docs/tuning.md#the-guard) that Weft should not guard against. It must
    /// be the same on all ranks.
    disable_guard: Vec<&'static str> = Vec::new(), Names(&NCCL_FAULTS);

    /// Send control messages in the low-latency traffic class, where the fabric has one.
    use_low_latency_tc: bool = true, Flag, "OFI_NCCL_USE_LOW_LATENCY_TC";

    /// On `efa-direct`, the largest message that may share that class, and a packet, with control
    /// messages. Larger ones take the way of writes. It does not bind GIN, nor a run with
    /// `WEFT_CHECKSUM` or on libfabric 2.1, which put every eager message in a packet.
    low_latency_max_size: usize = 0, Size(0..=8 << 10);

    /// On `efa-direct`, how many used receives are collected before they are posted again, which
    /// saves doorbells.
    receive_batch: usize = 32, Count(1..=64);

    /// On EFA, let each RDMA write use up a posted receive, as NICs without unsolicited
    /// write receive must. Set it on all hosts if only some of them have that feature.
    disable_unsolicited_write: bool = false, Flag;

    /// The most completions taken from a queue in one read.
    cq_read_count: usize = 32, Count(1..=256), "OFI_NCCL_CQ_READ_COUNT";

    /// Entries in a completion queue. A message for which it has no room takes one more trip. On
    /// EFA, Weft adds 1792 for the packets of many peers. A NIC that has no queue so large gives its
    /// largest, with a warning if that is below this setting.
    cq_size: usize = 12288, Count(4096..=1 << 20), "OFI_NCCL_CQ_SIZE";

    /// The most queue pairs that Weft opens on each EFA NIC in this process, those of its GPU-driven GIN
    /// included. That leaves the rest to NVSHMEM, NIXL and other ranks. Past it, communicators share theirs
    /// and a GIN comm is refused. With `auto` the only limit is the NIC's.
    max_queue_pairs: Option<usize> = None, Optional(Count(1..=1 << 16), Sentinel::AUTO);

    /// Take no snapshots, so that `weft status` cannot read this process.
    disable_status: bool = false, Flag;

    /// A folder in which the process leaves its last snapshot on an error, an abort, a long stall or
    /// an exit with a failure, for `weft status FOLDER` to explain after the job has died.
    status_dir: Option<PathBuf> = None, Optional(Path, Sentinel::OFF);

    /// Register memory anew on every request, which is slow where buffers repeat.
    mr_cache_disable: bool = false, Flag, "OFI_NCCL_MR_CACHE_DISABLE";

    /// Never use DMA-BUF. GPU memory is then registered by address, which needs a peer-memory
    /// driver.
    disable_dmabuf: bool = false, Flag, "OFI_NCCL_DISABLE_DMABUF";

    /// Skip the flush that NCCL asks for after a receive into GPU memory. On hardware that needs
    /// the flush, the GPU may then read stale data.
    gdr_flush_disable: bool = false, Flag, "OFI_NCCL_GDR_FLUSH_DISABLE";

    /// Accept that GPUDirect is off on a platform that has it.
    disable_gdr_required_check: bool = false, Flag, "OFI_NCCL_DISABLE_GDR_REQUIRED_CHECK";

    /// Log each call to the CUDA driver with its arguments, context and result.
    cuda_trace: bool = false, Flag;

    /// The GDRCopy library, through which GIN's signals reach GPU memory where its driver is loaded
    /// too. With `auto` it is `libgdrapi.so.2`, where there is one.
    gdrcopy: Option<PathBuf> = None, Optional(Path, Sentinel::AUTO);

    /// Never use GDRCopy. GIN's signals then go through a NIC, or else through the CUDA driver.
    disable_gdrcopy: bool = false, Flag;

    /// Where the NICs reach GPU memory, have one of them apply GIN's signals and staged copies, by reads
    /// within its own host. Otherwise those go through the CUDA driver, where they can hang a job.
    gin_loopback: bool = true, Flag;

    /// Do not warn when GIN's signals or data go through the CUDA driver.
    disable_gin_hang_warning: bool = false, Flag;

    /// Whether to offer NCCL GPU-driven GIN (EFA-GDA). With `auto` it is offered if `NCCL_GIN_TYPE` is 5.
    /// Turn it on for an application that chooses the type of each device communicator itself.
    gda: Option<bool> = None, Optional(Flag, Sentinel::AUTO);

    /// The most signals and staged copies that GIN applies to GPU memory in one batch. With 1, each
    /// waits for the one before.
    gin_signal_batch: usize = 1024, Count(1..=65536);

    /// On `efa-direct`, the most GIN puts that wait for each other so as to share doorbells. They do
    /// only where NCCL, from 2.31, hints that more follow. With 1, each is started at once.
    gin_doorbell_batch: usize = 16, Count(1..=128);

    /// On `efa-direct`, carry out a GIN get as an RDMA read where that keeps its order. Otherwise the
    /// other rank's progress thread is always asked to write the data.
    gin_get_by_read: bool = true, Flag;

    /// Interfaces that the tcp provider must not use, beside those that `NCCL_SOCKET_IFNAME` rules
    /// out. Loopback is still used when `FI_TCP_IFACE` names it or it is all there is.
    exclude_tcp_if: Vec<String> = vec!["lo".to_owned(), "docker0".to_owned()], Interfaces,
        "OFI_NCCL_EXCLUDE_TCP_IF";

    /// Let the tcp provider use IPv6 addresses.
    use_ipv6_tcp: bool = false, Flag, "OFI_NCCL_USE_IPV6_TCP";
}
