//! Takes settings out of an environment one by one, then accounts for the variables left over.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::forms::{Form, Meaning};
use crate::{PUBLISHED_MARKER, SettingError};

const PREFIX: &str = "WEFT_";
const ALIAS_PREFIX: &str = "OFI_NCCL_";

/// The `WEFT_*` name of a setting, and its alias if it has one.
pub type Spellings = (String, Option<&'static str>);

pub struct Reader {
    /// The variables under either prefix that no setting has taken yet. Spaces and quotes have been
    /// stripped from their values.
    unread: BTreeMap<String, OsString>,
    errors: Vec<SettingError>,
    warnings: Vec<String>,
}

impl Reader {
    pub fn new(vars: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        let mut unread = BTreeMap::new();
        for (name, value) in vars {
            let name = name.to_string_lossy();
            if stem(&name).is_some() && name != PUBLISHED_MARKER {
                // As for `getenv`, the first of two entries with one name counts.
                unread.entry(name.into_owned()).or_insert_with(|| unwrap(&value).to_owned());
            }
        }
        unread.retain(|_, value| !value.is_empty());
        Self { unread, errors: Vec::new(), warnings: Vec::new() }
    }

    /// Reads one setting and removes its variables. Returns `None` if the setting is unset or its
    /// value is bad.
    pub fn take<F: Form>(&mut self, name: &str, alias: Option<&str>, form: &F) -> Option<F::Value> {
        let aliased = alias.and_then(|alias| self.unread.remove_entry(alias));
        let Some(text) = self.unread.remove(name) else {
            let (alias, text) = aliased?;
            return self.read_alias(&alias, &text, form);
        };
        let Some(Meaning::Exactly(value)) = form.parse(&text) else {
            self.refuse(name, &text, form);
            return None;
        };
        if let Some((alias, other)) = aliased
            && !matches!(form.parse(&other), Some(Meaning::Exactly(same)) if same == value)
        {
            let (text, other) = (printable(&text), printable(&other));
            self.warnings.push(format!("{name}=\"{text}\" overrules {alias}=\"{other}\""));
        }
        Some(value)
    }

    fn read_alias<F: Form>(&mut self, alias: &str, text: &OsStr, form: &F) -> Option<F::Value> {
        match form.parse(text) {
            Some(Meaning::Exactly(value)) => Some(value),
            Some(Meaning::Nearly(value)) => {
                self.warnings.push(format!(
                    "{alias}=\"{}\" is read as {}: Weft takes {}",
                    printable(text),
                    printable(form.show(&value)),
                    form.allowed()
                ));
                Some(value)
            }
            None => {
                self.refuse(alias, text, form);
                None
            }
        }
    }

    fn refuse(&mut self, name: &str, text: &OsStr, form: &impl Form) {
        let (variable, value) = (name.to_owned(), printable(text));
        self.errors.push(SettingError { variable, value, allowed: form.allowed() });
    }

    /// Returns the errors and the warnings. The warnings also name every variable that no setting took.
    pub fn finish(self, settings: &[Spellings]) -> (Vec<SettingError>, Vec<String>) {
        let Self { unread, errors, mut warnings } = self;
        let (foreign, unknown): (Vec<_>, Vec<_>) =
            unread.keys().partition(|name| name.to_ascii_uppercase().starts_with(ALIAS_PREFIX));
        for name in unknown {
            let hint = suggest(name, settings).map_or_else(
                || "configure-options.md lists the settings".to_owned(),
                |known| format!("did you mean {known}?"),
            );
            warnings.push(format!("{} is not a setting and is ignored; {hint}", printable(name)));
        }
        if !foreign.is_empty() {
            let names = foreign.iter().map(printable).collect::<Vec<_>>().join(", ");
            warnings.push(format!("Weft ignores these aws-ofi-nccl variables: {names}"));
        }
        (errors, warnings)
    }
}

/// What follows either prefix, in upper case.
fn stem(name: &str) -> Option<String> {
    let name = name.to_ascii_uppercase();
    name.strip_prefix(PREFIX).or_else(|| name.strip_prefix(ALIAS_PREFIX)).map(str::to_owned)
}

/// Strips the spaces, line ends and pairs of quotes that env files and launchers leave behind.
fn unwrap(value: &OsStr) -> &OsStr {
    let mut bytes = value.as_bytes().trim_ascii();
    while let [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] = bytes {
        bytes = inner.trim_ascii();
    }
    OsStr::from_bytes(bytes)
}

/// Escapes and shortens a text, so that the message around it survives in one of NCCL's log lines.
fn printable(text: impl AsRef<OsStr>) -> String {
    const MOST_BYTES: usize = 80;
    let bytes = text.as_ref().as_bytes();
    match bytes.split_at_checked(MOST_BYTES) {
        Some((head, [_, ..])) => format!("{}...", head.escape_ascii()),
        _ => bytes.escape_ascii().to_string(),
    }
}

/// The setting whose name or alias is closest to `name`, if any is close.
fn suggest(name: &str, settings: &[Spellings]) -> Option<String> {
    const CLOSE: f64 = 0.6;
    // Far longer than any setting, and short enough to compare.
    let given = stem(name).filter(|given| given.len() <= 64)?;
    let mut best = (CLOSE, None);
    for (setting, alias) in settings {
        for known in [Some(setting.as_str()), *alias].into_iter().flatten() {
            let likeness = likeness(&given, &stem(known)?);
            if likeness > best.0 {
                best = (likeness, Some(setting.clone()));
            }
        }
    }
    best.1
}

/// How similar two names are, from 0 to 1. Names score high if they are spelt alike, or have the
/// same words in any order.
fn likeness(given: &str, known: &str) -> f64 {
    let spelling = strsim::normalized_damerau_levenshtein(given, known);
    let words = |name: &str| name.split('_').count() as f64;
    let shared = known.split('_').filter(|word| given.split('_').any(|own| own == *word)).count();
    spelling.max(2.0 * shared as f64 / (words(given) + words(known)))
}
