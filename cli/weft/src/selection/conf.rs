//! Reads `nccl.conf` exactly as NCCL does, which cuts each line at its first `=` and keeps every
//! other byte. It also reports the lines that their author probably meant otherwise.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use weft_tuner::Release;

/// NCCL cuts names and values to this length.
const MAX_BYTES: usize = 1023;
/// The most flaws that are reported for one file. A file with more is probably no `nccl.conf`, and
/// they would bury the rest of a report.
const MAX_FLAWS: usize = 10;

/// A line that sets a variable.
pub struct Line {
    pub name: OsString,
    pub value: OsString,
    /// Where the line is, as `file:number`.
    pub place: String,
}

/// A file or a line that NCCL does not read as its author meant it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flaw {
    pub what: String,
    pub fix: &'static str,
}

/// The lines of `file`, if it can be read, and its flaws.
pub fn read(file: &Path, must_exist: bool, release: Release) -> (Option<Vec<Line>>, Vec<Flaw>) {
    // A pipe or a device might never end.
    let bytes = file.metadata().and_then(|kind| match kind.is_file() || kind.is_dir() {
        true => std::fs::read(file),
        false if file == Path::new("/dev/null") => Ok(Vec::new()),
        false => Err(io::Error::other("it is not a regular file")),
    });
    match bytes {
        Ok(bytes) => {
            let (lines, flaws) = parse(&file.display().to_string(), &bytes, release);
            (Some(lines), flaws)
        }
        Err(error)
            if !must_exist
                && matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
        {
            (None, Vec::new())
        }
        Err(error) => {
            let what = format!("cannot read {}: {error}", file.display());
            (None, vec![Flaw { what, fix: "name a readable file in NCCL_CONF_FILE, or unset it" }])
        }
    }
}

fn parse(file: &str, bytes: &[u8], release: Release) -> (Vec<Line>, Vec<Flaw>) {
    let (mut lines, mut flaws) = (Vec::<Line>::new(), Vec::new());
    let is_wide = bytes.contains(&0);
    let has_old_mac_ends = bytes.windows(2).any(|pair| pair[0] == b'\r' && pair[1] != b'\n');
    let whole = match () {
        () if is_wide => Some("is UTF-16 or not text, which NCCL cannot read"),
        () if has_old_mac_ends => Some("ends its lines with CR alone, so NCCL reads them as one"),
        () if bytes.contains(&b'\r') => {
            Some("has Windows line ends, and NCCL before 2.30 takes the CR as part of each value")
        }
        () => None,
    };
    let fix = "save it as UTF-8 with Unix line ends";
    flaws.extend(whole.map(|what| Flaw { what: format!("{file} {what}"), fix }));

    for (index, line) in bytes.split(|&byte| byte == b'\n').enumerate() {
        let line = line.split(|&byte| byte == 0).next().unwrap_or_default();
        let meant = line.strip_suffix(b"\r").unwrap_or(line);
        let place = format!("{file}:{}", index + 1);
        let earlier = |name: &[u8]| {
            let earlier = lines.iter().find(|line| line.name.as_bytes() == name);
            earlier.map(|line| line.value.as_bytes().trim_ascii())
        };
        if let Some((what, fix)) = flaw(meant, earlier).filter(|_| !is_wide && !has_old_mac_ends) {
            flaws.push(Flaw { what: format!("{place} {what}"), fix });
        }
        let line = if release.drops_carriage_returns() { meant } else { line };
        // LD_* variables have no effect here, since the loader read them when the process began.
        let counts =
            |name: &[u8]| !(name.is_empty() || name[0] == b'#' || name.starts_with(b"LD_"));
        if let Some((name, value)) = halves(line).filter(|(name, _)| counts(name)) {
            let cut = |text: &[u8]| OsStr::from_bytes(&text[..text.len().min(MAX_BYTES)]).into();
            lines.push(Line { name: cut(name), value: cut(value), place });
        }
    }
    flaws.truncate(MAX_FLAWS);
    (lines, flaws)
}

fn halves(line: &[u8]) -> Option<(&[u8], &[u8])> {
    line.iter().position(|&byte| byte == b'=').map(|at| (&line[..at], &line[at + 1..]))
}

/// What is wrong with a line, and the fix. `earlier` gives the value that a name already has.
fn flaw<'a>(
    line: &[u8],
    earlier: impl Fn(&[u8]) -> Option<&'a [u8]>,
) -> Option<(&'static str, &'static str)> {
    const BARE: &str = "write NAME=value, with nothing around either";
    let unmarked = line.strip_prefix("\u{feff}".as_bytes());
    if matches!(unmarked.unwrap_or(line).trim_ascii().first(), None | Some(b'#')) {
        return None;
    }
    let Some((name, value)) = halves(line) else {
        return Some(("has no `=`, so NCCL skips it", BARE));
    };
    let text = String::from_utf8_lossy(value);
    Some(if unmarked.is_some() {
        (
            "starts with a byte order mark, which NCCL takes as part of the name",
            "save it without one",
        )
    } else if name.trim_ascii_start().starts_with(b"export ") {
        ("starts with `export`, which NCCL takes as part of the name", BARE)
    } else if name.is_empty() || !name.iter().all(|&c| c.is_ascii_alphanumeric() || c == b'_') {
        ("has spaces or other marks in or around its name, which NCCL takes as part of it", BARE)
    } else if name.starts_with(b"LD_") {
        ("sets a variable that the loader read before NCCL started", "export it in the environment")
    } else if text.contains(" #") || text.contains("\t#") {
        ("ends in a comment, which NCCL takes as part of the value", "give it a line of its own")
    } else if text.trim() != text {
        ("has spaces around its value, which NCCL takes as part of it", BARE)
    } else if text.starts_with(['"', '\'', '\u{201c}', '\u{2018}']) {
        ("has quotes around its value, which NCCL takes as part of it", BARE)
    } else if text.contains('$') || text.starts_with('~') {
        ("has a `$` or `~`, which NCCL does not expand", "write the value in full")
    } else if earlier(name).is_some_and(|earlier| earlier != value) {
        ("sets a variable again, and NCCL keeps the first value", "keep one of the lines")
    } else {
        return None;
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The value that NCCL gives `A`, and the flaws.
    fn outcome(text: &str, minor: u8) -> (Option<String>, String) {
        let (lines, flaws) = parse("f", text.as_bytes(), Release::series(minor));
        let value = lines.into_iter().find(|line| line.name == "A");
        let flaws: Vec<_> = flaws.into_iter().map(|flaw| flaw.what).collect();
        (value.map(|line| line.value.into_string().unwrap()), flaws.join("\n"))
    }

    #[test]
    fn reads_clean_files_without_complaint() {
        for text in ["A=b=c", "# A=x\n\nA=b=c\n", "\u{feff}# title\n  # A=x\nA=b=c\nA=b=c\n\n"] {
            assert_eq!(outcome(text, 30), (Some("b=c".into()), String::new()), "{text:?}");
        }
    }

    #[test]
    fn reads_other_forms_as_nccl_does_and_names_the_cause() {
        for (text, minor, value, cause) in [
            ("A=b\r\n", 30, Some("b"), "f has Windows line ends"),
            ("A=b\r\n", 29, Some("b\r"), "f has Windows line ends"),
            ("B=c\rA=b\r", 30, None, "CR alone"),
            ("A\0=\0b\0\n\0", 30, None, "UTF-16"),
            ("\u{feff}A=b", 30, None, "f:1 starts with a byte order mark"),
            ("\nexport A=b", 30, None, "f:2 starts with `export`"),
            ("A = b", 30, None, "around its name"),
            ("\tA=b", 30, None, "around its name"),
            ("A: b", 30, None, "has no `=`"),
            ("A=b ", 30, Some("b "), "spaces around its value"),
            ("A=b\u{a0}", 30, Some("b\u{a0}"), "spaces around its value"),
            ("A=\"b\"", 30, Some("\"b\""), "quotes"),
            ("A=b # c", 30, Some("b # c"), "comment"),
            ("A=$HOME/b", 30, Some("$HOME/b"), "does not expand"),
            ("A=b\nA=c", 30, Some("b"), "f:2 sets a variable again"),
            ("LD_LIBRARY_PATH=/b", 30, None, "the loader read before"),
        ] {
            let (found, flaws) = outcome(text, minor);
            assert_eq!(found.as_deref(), value, "{text:?}");
            assert!(flaws.contains(cause) && !flaws.contains('\n'), "{text:?}: {flaws}");
        }
    }
}
