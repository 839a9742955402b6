//! The language of fault scripts.

use std::time::Duration;

use crate::error::{EIO, Errno};
use crate::nic::{MAX_HOSTS, MAX_NICS, NicId};

/// The calls that a `call` fault can name. The last two are kinds of registration, whichever
/// function makes them.
pub const CALLS: &str = "fi_getinfo fi_fabric fi_domain fi_eq_open fi_eq_read fi_eq_readerr fi_av_open \
    fi_av_insert fi_av_remove fi_av_lookup fi_cq_open fi_cq_read fi_cq_readfrom fi_cq_readerr \
    fi_endpoint fi_ep_bind fi_enable fi_getname fi_getopt fi_setopt fi_cancel fi_open_ops fi_close \
    fi_mr_reg fi_mr_regv fi_mr_regattr fi_recv fi_recvv fi_recvmsg fi_send fi_sendv fi_sendmsg \
    fi_senddata fi_inject fi_injectdata fi_trecv fi_trecvv fi_trecvmsg fi_tsend fi_tsendv \
    fi_tsendmsg fi_tsenddata fi_tinject fi_tinjectdata fi_read fi_readv fi_readmsg fi_write \
    fi_writev fi_writemsg fi_writedata fi_inject_write fi_inject_writedata \
    register_dmabuf register_gpu_address";

/// More calls that a `call` fault can name: those that only GPU-driven GIN uses.
pub const GDA_CALLS: &str = "query_addr query_qp_wqs cntr_open_ext";

#[derive(Clone, Copy)]
pub(crate) enum Fault {
    Nic(NicId, NicFault),
    Peer {
        peer: Peer,
        reachable: bool,
    },
    Call(CallFault),
    /// Forgets every earlier fault.
    Clear,
}

#[derive(Clone, Copy)]
pub(crate) enum NicFault {
    /// The NIC goes down once it has started more than this many operations in all, or with `None`
    /// at once.
    Down(Option<u64>),
    Up,
    Delay(Duration),
    MegabytesPerSecond(u64),
    /// The NIC damages what it receives in operations of at least this many bytes.
    Corrupt(usize),
    Strays(Stray),
    /// The NIC gives the target an error entry for each write with data that has a bad key.
    ReportsRefusals,
    /// The NIC fails each read that a queue pair makes of itself.
    FailsLoopbackReads,
}

/// A message that nobody posted.
#[derive(Clone, Copy)]
pub(crate) enum Stray {
    Junk,
    Truncated,
    Replayed,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Peer {
    Host(usize),
    Pid(u32),
}

#[derive(Clone, Copy)]
pub(crate) struct CallFault {
    pub name: &'static str,
    /// How many more calls succeed first.
    pub spared: u64,
    pub lasting: bool,
    pub errno: Errno,
    pub pid: Option<u32>,
}

/// Reads faults that are separated by semicolons or new lines.
pub(crate) fn parse(script: &str) -> Result<Vec<Fault>, String> {
    let lines = script.split([';', '\n']).map(str::trim).filter(|line| !line.is_empty());
    let parse = |line: &str| parse_words(&line.split_whitespace().collect::<Vec<_>>());
    lines.map(|line| parse(line).ok_or_else(|| format!("cannot read the fault '{line}'"))).collect()
}

fn parse_words(words: &[&str]) -> Option<Fault> {
    let below = |text: &str, limit| text.parse::<usize>().ok().filter(|&number| number < limit);
    let nic = |host, index, rest| {
        let nic = NicId::new(below(host, MAX_HOSTS)?, below(index, MAX_NICS)?);
        Some(Fault::Nic(nic, parse_nic(rest)?))
    };
    let peer = |peer, state| Some(Fault::Peer { peer, reachable: state == "reachable" });
    match *words {
        ["clear"] => Some(Fault::Clear),
        ["nic", index, ref rest @ ..] => nic("0", index, rest),
        ["host", host, "nic", index, ref rest @ ..] => nic(host, index, rest),
        ["host", host, state @ ("reachable" | "unreachable")] => {
            peer(Peer::Host(below(host, MAX_HOSTS)?), state)
        }
        ["pid", pid, state @ ("reachable" | "unreachable")] => {
            peer(Peer::Pid(pid.parse().ok()?), state)
        }
        ["call", ref rest @ ..] => parse_call(rest, None),
        ["pid", pid, "call", ref rest @ ..] => parse_call(rest, Some(pid.parse().ok()?)),
        _ => None,
    }
}

fn parse_nic(words: &[&str]) -> Option<NicFault> {
    let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
    Some(match *words {
        ["down"] => NicFault::Down(None),
        ["down", "after", count] => NicFault::Down(Some(number(count)?)),
        ["up"] => NicFault::Up,
        ["delay", micros] => NicFault::Delay(Duration::from_micros(number(micros)?)),
        ["slow", rate] => NicFault::MegabytesPerSecond(number(rate).filter(|&rate| rate > 0)?),
        ["corrupt", least] => NicFault::Corrupt(least.parse().ok()?),
        ["reports", "refusals"] => NicFault::ReportsRefusals,
        ["fails", "loopback", "reads"] => NicFault::FailsLoopbackReads,
        ["strays", "junk"] => NicFault::Strays(Stray::Junk),
        ["strays", "truncated"] => NicFault::Strays(Stray::Truncated),
        ["strays", "replayed"] => NicFault::Strays(Stray::Replayed),
        _ => return None,
    })
}

fn parse_call(words: &[&str], pid: Option<u32>) -> Option<Fault> {
    let (name, nth, errno) = match *words {
        [name, nth] => (name, nth, EIO),
        [name, nth, errno] => (name, nth, Errno::named(errno)?),
        _ => return None,
    };
    Some(Fault::Call(CallFault {
        name: [CALLS, GDA_CALLS]
            .into_iter()
            .flat_map(str::split_whitespace)
            .find(|&known| known == name)?,
        spared: nth.trim_end_matches('+').parse::<u64>().ok()?.checked_sub(1)?,
        lasting: nth.ends_with('+'),
        errno,
        pid,
    }))
}
