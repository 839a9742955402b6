//! Finds the JSON documents in the collected output of many hosts.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};

use anyhow::{Result, anyhow, bail, ensure};

use super::survey::Survey;
use super::tags::Joiner;
use crate::text::counted;

/// A document begins with one of these fields, and no object within it does.
const FIRST_FIELDS: [&str; 3] = [r#""format""#, r#""findings""#, r#""processes""#];

/// Adds each document that can be read to `surveys`, and tells of those that cannot. Lines between
/// them, such as a launcher's, are skipped.
pub fn parse(bytes: &[u8], surveys: &mut Vec<Survey>) -> Result<()> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let (known, mut first_error, mut errors) = (surveys.len(), None, 0);
    for (label, stream) in streams(&text) {
        for part in parts(&stream) {
            if let Err(error) = parse_part(part, surveys) {
                first_error.get_or_insert_with(|| explain(&label, &error));
                errors += 1;
            }
        }
    }
    match (first_error, errors) {
        (None, _) => ensure!(surveys.len() > known, "it holds no output of `weft status --json`"),
        (Some(error), 1) => bail!("{error}"),
        (Some(error), _) => bail!("{error}; {} cannot be read", counted(errors - 1, "more part")),
    }
    Ok(())
}

/// Sorts the lines by their tags or labels, which it strips. Those that have none are under `""`.
fn streams(text: &str) -> BTreeMap<String, String> {
    let mut streams = BTreeMap::<String, String>::new();
    let mut add = |tag: &str, line: &str| {
        let (label, line) = if tag.is_empty() { unlabel(line, &streams) } else { (tag, line) };
        match streams.get_mut(label) {
            Some(stream) => *stream += line,
            None => _ = streams.insert(label.to_owned(), line.to_owned()),
        }
    };
    let mut joiner = Joiner::new(usize::MAX);
    text.split_inclusive('\n').for_each(|line| joiner.add(line, &mut add));
    joiner.finish(add);
    streams
}

/// Splits a line into its label and the rest. Tools differ in their labels, so a label is learnt
/// from what stands before the `{` with which a document opens.
fn unlabel<'a>(line: &'a str, known: &BTreeMap<String, String>) -> (&'a str, &'a str) {
    let trimmed = line.trim_start();
    let new = trimmed.trim_end().strip_suffix('{').map(str::trim_end);
    let new = new.filter(|label| !label.contains('"') && label.contains(char::is_alphanumeric));
    // The longest label that fits is the nearest before the line, or a prefix of that one.
    let old = || {
        let mut start = trimmed;
        loop {
            let (label, _) = known.range::<str, _>((Unbounded, Included(start))).next_back()?;
            let shared = label.chars().zip(start.chars()).take_while(|(a, b)| a == b);
            start = &start[..shared.map(|(a, _)| a.len_utf8()).sum()];
            if start == label {
                return (!label.is_empty()).then_some(label.len());
            }
        }
    };
    new.map(str::len).or_else(old).map_or(("", line), |length| trimmed.split_at(length))
}

/// Cuts a stream wherever a document surely begins, so that a broken one hides no later one.
fn parts(stream: &str) -> impl Iterator<Item = &str> {
    let begins_document = |&at: &usize| {
        let inside = stream[at + 1..].trim_start();
        FIRST_FIELDS.iter().any(|field| inside.starts_with(field))
    };
    let ends = stream.match_indices('{').map(|(at, _)| at).filter(begins_document);
    ends.chain([stream.len()])
        .scan(0, |start, end| Some(&stream[std::mem::replace(start, end)..end]))
}

fn parse_part(mut text: &str, surveys: &mut Vec<Survey>) -> Result<()> {
    while let Some(start) = first_object(text) {
        let mut documents =
            serde_json::Deserializer::from_str(&text[start..]).into_iter::<Survey>();
        let Some(survey) = documents.next().transpose()? else { break };
        ensure!(survey.is_sound(), "a snapshot names a peer or a rail that it does not have");
        surveys.push(survey);
        text = &text[start + documents.byte_offset()..];
    }
    Ok(())
}

/// Gives the offset of the first `{` that begins a line.
fn first_object(text: &str) -> Option<usize> {
    let begins_line = |&at: &usize| {
        let before = text[..at].trim_end_matches([' ', '\t']);
        before.is_empty() || before.ends_with(['\n', '\r'])
    };
    text.match_indices('{').map(|(at, _)| at).find(begins_line)
}

fn explain(label: &str, error: &anyhow::Error) -> anyhow::Error {
    let is_cut = error.downcast_ref().is_some_and(serde_json::Error::is_eof);
    match (label, is_cut) {
        ("", true) => anyhow!("a document is cut short"),
        ("", false) => anyhow!("a document cannot be read: {error}"),
        (_, true) => anyhow!(
            "a document labelled `{label}` is cut short, or its lines have different labels"
        ),
        (_, false) => anyhow!("a document labelled `{label}` cannot be read: {error}"),
    }
}
