//! Puts together again the lines of `mpirun --tag-output`.
//!
//! Open MPI reads a rank's output in pieces of up to 4 KiB, and puts a tag such as `[1,0]<stdout>:`
//! before each piece as well as before each line. So a tag can come in the middle of a word, and
//! other ranks' pieces can come between the two halves of a line.

use std::collections::BTreeMap;
use std::ops::Range;

/// The lines that have begun and not ended, by their tags.
pub struct Joiner {
    unfinished: BTreeMap<String, String>,
    max_line_bytes: usize,
}

impl Joiner {
    /// A line that outgrows `max_line_bytes` is given out in parts.
    pub fn new(max_line_bytes: usize) -> Self {
        Self { unfinished: BTreeMap::new(), max_line_bytes }
    }

    /// Takes one line of the launcher's output, with its line feed. Calls `give` with the tag and
    /// the text of each line that this completes. Text that has no tag is given as it is, with an
    /// empty tag.
    pub fn add(&mut self, mut line: &str, mut give: impl FnMut(&str, &str)) {
        let mut tag = "";
        while let Some(next) = find_tag(line) {
            self.add_piece(tag, &line[..next.start], &mut give);
            (tag, line) = (&line[next.clone()], &line[next.end..]);
        }
        self.add_piece(tag, line, &mut give);
    }

    /// Gives the lines that never ended.
    pub fn finish(self, mut give: impl FnMut(&str, &str)) {
        self.unfinished.iter().for_each(|(tag, line)| give(tag, line));
    }

    fn add_piece(&mut self, tag: &str, piece: &str, give: &mut impl FnMut(&str, &str)) {
        if piece.is_empty() {
            return;
        }
        if tag.is_empty() {
            return give(tag, piece);
        }
        let line = self.unfinished.remove(tag).unwrap_or_default() + piece;
        if line.ends_with('\n') || line.len() > self.max_line_bytes {
            give(tag, &line);
        } else {
            self.unfinished.insert(tag.to_owned(), line);
        }
    }
}

/// Finds the first tag. Only one pair of brackets belongs to it, since the piece before it may end
/// in brackets of its own.
fn find_tag(line: &str) -> Option<Range<usize>> {
    let mut searched = 0;
    line.match_indices('<').find_map(|(at, _)| {
        let from = std::mem::replace(&mut searched, at);
        let stream =
            ["<stdout>:", "<stderr>:"].into_iter().find(|it| line[at..].starts_with(it))?;
        Some(from + line[from..at].strip_suffix(']')?.rfind('[')?..at + stream.len())
    })
}
