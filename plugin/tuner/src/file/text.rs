//! Weft's own format. `docs/reference/tuner.md` describes it. Every later release must read version 1.

use super::fields::Fields;
use super::{BadLine, Condition, Line, TunerFile};
use crate::names::quoted;
use crate::rule::Rule;

pub(super) const SIGNATURE: &str = "weft-tuner";
pub(super) const VERSION: &str = "1";
pub(super) const HEADING: &str = "# collective  nodes ranks     from       to  choice";

pub(super) fn is_signature(line: &str) -> bool {
    line.split_whitespace().next().is_some_and(|word| word.eq_ignore_ascii_case(SIGNATURE))
}

pub(super) fn parse(lines: &[Line<'_>]) -> Result<TunerFile, BadLine> {
    let mut file = TunerFile::default();
    // The version is checked first, since a later format may have anything in its other lines.
    let (signatures, others): (Vec<&Line>, Vec<&Line>) =
        lines.iter().partition(|(_, line)| is_signature(line));
    for &(number, line) in signatures {
        check_version(&words(line)[1..]).map_err(|problem| BadLine { number, problem })?;
    }
    for &(number, line) in others {
        add(&mut file, &words(line)).map_err(|problem| BadLine { number, problem })?;
    }
    Ok(file)
}

fn words(line: &str) -> Vec<&str> {
    line.split_once('#').map_or(line, |(before, _)| before).split_whitespace().collect()
}

fn check_version(words: &[&str]) -> Result<(), String> {
    if words == [VERSION] {
        return Ok(());
    }
    let version = quoted(&words.join(" "));
    Err(format!(
        "the format's version is {version}, and this release of Weft reads {VERSION}; upgrade \
         Weft, or run `weft tune` again"
    ))
}

fn add(file: &mut TunerFile, words: &[&str]) -> Result<(), String> {
    let Some((first, rest)) = words.split_first() else { return Ok(()) };
    match (Condition::named(first), rest) {
        (Some(condition), [value]) => file.conditions.set(condition, value),
        (Some(_), _) => Err(format!("{first} takes one value, with no space in it")),
        (None, _) => rule(words).map(|rule| file.rules.push(rule)),
    }
}

fn rule(words: &[&str]) -> Result<Rule, String> {
    let &[collective, nodes, ranks, from, to, algorithm, protocol, ref options @ ..] = words else {
        return Err(format!(
            "{} starts neither a condition nor a rule, which has a collective, nodes, ranks, the \
             least and the greatest size, an algorithm and a protocol",
            quoted(words[0])
        ));
    };
    if let Some(unit) = words.iter().find(|word| {
        weft_settings::parse_bytes(&format!("1{word}")).is_some()
            && word.starts_with(char::is_alphabetic)
    }) {
        return Err(format!("the unit {} must follow its number with no space", quoted(unit)));
    }
    let mut fields =
        Fields { collective, nodes, ranks, from, to, algorithm, protocol, ..Fields::default() };
    for option in options {
        let (name, value) = option.split_once('=').unwrap_or_default();
        let field = match &*name.to_ascii_lowercase() {
            "channels" => Some(&mut fields.channels),
            "chunk" => Some(&mut fields.chunk),
            "pipelined" => Some(&mut fields.pipelined),
            "registered" => Some(&mut fields.registered),
            _ => None,
        };
        match field.filter(|_| !value.is_empty()) {
            Some(field) if field.is_empty() => *field = value,
            Some(_) => return Err(format!("{name} is given twice")),
            None => {
                return Err(format!(
                    "{} is no option: expected channels=N, chunk=SIZE, pipelined=N or registered=0 or 1",
                    quoted(option)
                ));
            }
        }
    }
    fields.rule()
}
