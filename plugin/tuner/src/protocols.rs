//! Keeping NCCL off LL and LL128 where the network may reorder bytes.
//!
//! With those protocols the GPU polls flags inside a buffer while data lands in it, so a flag that
//! overtakes its data silently corrupts a collective. No property of a network plugin can tell NCCL
//! that. Instead [`defence`] gives variables to publish, and a tuner calls [`veto`].

use crate::costs::Costs;
use crate::names::{Collective, Named, Protocol};

/// How much of a write is sure to land in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// Nothing. Only Simple is safe.
    None,
    /// Each aligned 8 bytes, as when a CPU copies a stream. LL is safe too.
    Words,
    /// Each aligned 128 bytes. Every protocol is safe.
    #[default]
    Lines,
}

impl Order {
    pub(crate) fn is_enough_for(self, protocol: Protocol) -> bool {
        match protocol {
            Protocol::Ll => self != Self::None,
            Protocol::Ll128 => self == Self::Lines,
            Protocol::Simple => true,
        }
    }
}

/// What to do about NCCL's protocols.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Defence {
    /// Variables to publish. The user has set none of them.
    pub nccl_defaults: Vec<(&'static str, &'static str)>,
    /// Set if the user's variables allow a protocol that is unsafe here.
    pub warning: Option<String>,
}

/// The defence for a network whose writes keep that `order`. `user` gives the value of a variable if
/// the user set it.
pub fn defence(order: Order, user: impl Fn(&str) -> Option<String>) -> Defence {
    let mut defence = Defence::default();
    let (safe, at_risk) = match order {
        Order::None => ("simple", "LL and LL128 protocols"),
        Order::Words => ("^LL128", "LL128 protocol"),
        Order::Lines => return defence,
    };
    let mut risks = Vec::new();
    match user("NCCL_PROTO") {
        None => defence.nccl_defaults.push(("NCCL_PROTO", safe)),
        Some(value) if allows_unsafe(order, &value) => risks.push(format!("NCCL_PROTO={value}")),
        Some(_) => {}
    }

    // Send and receive heed neither NCCL_PROTO nor a tuner: they use LL for a small message if the
    // connection has an LL buffer. A network connection has such a buffer only if the user sets one
    // of the two variables below. Otherwise the threshold is left alone, since it also applies to
    // NVLink.
    let number = |name| user(name).filter(|value| !value.is_empty()).map(|value| integer(&value));
    let has_ll_buffers = number("NCCL_ALLOC_P2P_NET_LL_BUFFERS") == Some(1)
        || number("NCCL_NET_SHARED_BUFFERS") == Some(0);
    if has_ll_buffers && order == Order::None {
        match user("NCCL_P2P_LL_THRESHOLD") {
            None => defence.nccl_defaults.push(("NCCL_P2P_LL_THRESHOLD", "0")),
            // NCCL reads an empty value as its default.
            Some(value) if value.is_empty() || integer(&value) > 0 => {
                risks.push(format!("NCCL_P2P_LL_THRESHOLD={value}"));
            }
            Some(_) => {}
        }
    }

    defence.warning = (!risks.is_empty()).then(|| {
        format!(
            "This network may reorder the bytes of a write, so NCCL's {at_risk} can \
             corrupt data in silence. Unset {}, which allows that.",
            risks.join(" and ")
        )
    });
    defence
}

/// Whether `NCCL_PROTO=value` lets any collective use a protocol that `order` is not enough for.
pub fn allows_unsafe(order: Order, value: &str) -> bool {
    // NCCL from 2.24 refuses a value that it cannot parse. Earlier ones take it as one list, and
    // pass over the names that they do not know.
    by_collective(order, value).unwrap_or_else(|| List::new(value).allows_unsafe(order))
}

/// Like [`allows_unsafe`], for the syntax from NCCL 2.24 on, such as `LL,Simple;allreduce:^LL`.
/// Returns `None` if `value` does not parse.
fn by_collective(order: Order, value: &str) -> Option<bool> {
    let mut allowed = [true; Collective::ALL.len()];
    for (prefix, list) in entries(value) {
        let collectives = match prefix {
            None => &mut allowed[..],
            Some(name) => std::slice::from_mut(&mut allowed[position::<Collective>(name)?]),
        };
        if fields(list.names, ',').any(|name| position::<Protocol>(name).is_none()) {
            return None;
        }
        collectives.fill(list.allows_unsafe(order));
    }
    Some(allowed.contains(&true))
}

/// Whether `NCCL_ALGO` or `NCCL_PROTO`, with that `value`, allows `name` for `collective` from NCCL
/// 2.24 on.
pub(crate) fn allows(value: &str, collective: Collective, name: &str) -> bool {
    let applies = |prefix: &str| prefix.eq_ignore_ascii_case(collective.name());
    let last = entries(value).filter(|(prefix, _)| prefix.is_none_or(applies)).last();
    last.is_none_or(|(_, list)| list.allows(name))
}

/// Each list of such a value, with its collective's name if it has one. A later list replaces an
/// earlier one.
fn entries(value: &str) -> impl Iterator<Item = (Option<&str>, List<'_>)> {
    fields(value, ';').map(|entry| {
        let mut parts = fields(entry, ':');
        match (parts.next(), parts.next()) {
            (prefix, Some(list)) => (prefix, List::new(list)),
            (list, None) => (None, List::new(list.unwrap_or_default())),
        }
    })
}

/// Protocols or algorithms to allow, or after `^` to exclude.
pub(crate) struct List<'a> {
    excludes: bool,
    names: &'a str,
}

impl<'a> List<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        let excluded = text.strip_prefix('^');
        Self { excludes: excluded.is_some(), names: excluded.unwrap_or(text) }
    }

    pub(crate) fn allows(&self, name: &str) -> bool {
        fields(self.names, ',').any(|listed| listed.eq_ignore_ascii_case(name)) != self.excludes
    }

    fn allows_unsafe(&self, order: Order) -> bool {
        Protocol::ALL.iter().any(|&it| !order.is_enough_for(it) && self.allows(it.name()))
    }
}

/// Splits as `strtok` does.
fn fields(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(separator).filter(|field| !field.is_empty())
}

fn position<T: Named>(name: &str) -> Option<usize> {
    T::ALL.iter().position(|known| known.name().eq_ignore_ascii_case(name))
}

/// Reads a number as NCCL does, by `strtoll` with base 0: a word such as `true` is 0.
pub fn integer(text: &str) -> i64 {
    let text = text.trim_start().to_ascii_lowercase();
    let sign = if text.starts_with('-') { -1 } else { 1 };
    let text = text.strip_prefix(['+', '-']).unwrap_or(&text);
    let (radix, digits) = match text.strip_prefix("0x") {
        Some(digits) => (16, digits),
        None => (if text.starts_with('0') { 8 } else { 10 }, text),
    };
    let digits = digits.chars().map_while(|digit| digit.to_digit(radix));
    sign * digits
        .fold(0_i64, |n, digit| n.saturating_mul(radix.into()).saturating_add(digit.into()))
}

/// Forbids the unsafe protocols in a tuner's cost table. They stay if the table has nothing else:
/// then the user has excluded the safe ones, and [`defence`] has warned of that.
pub fn veto(order: Order, costs: &mut Costs<'_>) {
    if order != Order::Lines {
        costs.strike(|_, column| {
            Protocol::from_number(column).is_some_and(|it| !order.is_enough_for(it))
        });
    }
}
