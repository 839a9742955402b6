//! From the words of a line to a rule, for both kinds of file.

use std::ops::RangeInclusive;

use weft_settings::{parse_bytes, show_bytes};

use crate::names::{Algorithm, Collective, Named, Pair, Protocol, quoted};
use crate::rule::{Choice, Rule};

/// The text of each field of a rule. A field that was left out is empty.
#[derive(Default)]
pub(super) struct Fields<'a> {
    pub collective: &'a str,
    pub nodes: &'a str,
    pub ranks: &'a str,
    pub from: &'a str,
    pub to: &'a str,
    pub algorithm: &'a str,
    pub protocol: &'a str,
    pub channels: &'a str,
    pub chunk: &'a str,
    pub pipelined: &'a str,
    pub registered: &'a str,
}

impl Fields<'_> {
    pub fn rule(&self) -> Result<Rule, String> {
        let collective = Collective::from_name(self.collective)?;
        let algorithm = Algorithm::from_name(self.algorithm)?;
        let pair = Pair { algorithm, protocol: Protocol::from_name(self.protocol)? };
        let from = optional(self.from, |text| size("the least size", text))?.unwrap_or(0);
        let to = optional(self.to, |text| size("the greatest size", text))?.unwrap_or(usize::MAX);
        if from == usize::MAX {
            return Err("the least size is beyond any collective's".to_owned());
        }
        if from > to {
            let [from, to] = [from, to].map(show_bytes);
            return Err(format!("the least size, {from}, is above the greatest, {to}"));
        }
        // NCCL reads 0 channels as "choose for yourself", so 0 is allowed and means "any".
        let channels =
            optional(self.channels, |text| number("channels", text, 0..=*Choice::CHANNELS.end()))?;
        let chunk = optional(self.chunk, |text| size("chunk", text))?;
        if chunk.is_some_and(|chunk| !Choice::CHUNKS.contains(&chunk)) {
            let [least, most] = [*Choice::CHUNKS.start(), *Choice::CHUNKS.end()].map(show_bytes);
            return Err(format!("a chunk has {least} to {most}"));
        }
        if chunk.is_some() && !pair.takes_a_chunk() {
            return Err(format!("{pair} takes no chunk, which is unsafe with registered buffers"));
        }
        let registered = optional(self.registered, |text| number("registered", text, 0..=1))?;
        Ok(Rule {
            collective,
            nodes: optional(self.nodes, |text| count("nodes", text))?,
            ranks: optional(self.ranks, |text| count("ranks", text))?,
            bytes: from..=to,
            pipelined: optional(self.pipelined, |text| count("pipelined", text))?,
            is_registered: registered.map(|flag| flag == 1),
            choice: Choice { pair, channels: channels.filter(|&count| count > 0), chunk },
        })
    }
}

/// Reads a field that may say "any" instead.
fn optional(
    text: &str,
    read: impl Fn(&str) -> Result<usize, String>,
) -> Result<Option<usize>, String> {
    let is_any = ["", "any", "*"].iter().any(|word| word.eq_ignore_ascii_case(text));
    (!is_any && parse_bytes(text) != Some(-1)).then(|| read(text)).transpose()
}

/// Reads a size in bytes. A size beyond the address space becomes `usize::MAX`.
pub(super) fn size(what: &str, text: &str) -> Result<usize, String> {
    let bytes = parse_bytes(text).filter(|&bytes| bytes >= 0);
    let bytes = bytes.map(|bytes| bytes.try_into().unwrap_or(usize::MAX));
    bytes.ok_or_else(|| format!("{what} is {}: expected bytes, like 65536 or 64KiB", quoted(text)))
}

pub(super) fn count(what: &str, text: &str) -> Result<usize, String> {
    number(what, text, 1..=i32::MAX as usize)
}

fn number(what: &str, text: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    let number = parse_bytes(text).filter(|_| !text.contains(char::is_alphabetic));
    let number = number.and_then(|number| number.try_into().ok()).filter(|it| range.contains(it));
    number.ok_or_else(|| {
        let (least, most) = range.into_inner();
        format!("{what} is {}: expected a number from {least} to {most}", quoted(text))
    })
}
