//! Helpers for the text that every command prints.

use std::fmt::Display;

/// The most characters that are kept of a name or a message from another process.
const MAX_CHARS: usize = 1000;

/// Makes `text` safe to print on one line. A character that is not printable, and so could drive a
/// terminal or reorder what it shows, is escaped as Rust would escape it.
pub fn printable(text: impl Display) -> String {
    let mut safe = String::new();
    for character in text.to_string().chars() {
        match character {
            '"' | '\'' | '\\' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    safe
}

/// Shortens `text` if it is too long to keep, and marks the cut with `...`.
pub fn clipped(text: &str) -> String {
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// Makes text from another process [`printable`], and keeps it [short](clipped).
pub fn excerpt(text: &str) -> String {
    printable(clipped(text))
}

/// Writes a count with its noun, such as `1 GPU`, `8 GPUs` or `2 processes`.
pub fn counted(count: impl Display, noun: &str) -> String {
    match count.to_string().as_str() {
        "1" => format!("1 {noun}"),
        many if noun.ends_with('s') => format!("{many} {noun}es"),
        many => format!("{many} {noun}s"),
    }
}

/// Gives the name by which sysfs and people know a NIC. libfabric calls `rdmap79s0` `rdmap79s0-rdm`.
pub fn nic_name(domain: &str) -> &str {
    domain.strip_suffix("-rdm").unwrap_or(domain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_could_drive_or_reorder_a_terminal_is_escaped_once() {
        let safe = printable("é \"a\\b\"\n\x1b[2J\u{9b}\u{202e}");
        assert_eq!(safe, r#"é "a\b"\n\u{1b}[2J\u{9b}\u{202e}"#);
        assert_eq!(printable(&safe), safe);
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        let longest = "é".repeat(MAX_CHARS);
        assert_eq!(excerpt(&longest), longest);
        assert_eq!(excerpt(&format!("{longest}é")), format!("{longest}..."));
    }
}
