//! The kinds of value that a setting can have.

use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use crate::quantity::{self, BYTES, COUNT, MILLISECONDS};

/// The value that a setting's text stands for.
pub enum Meaning<T> {
    /// The text is an allowed way to write this value.
    Exactly(T),
    /// The text is not allowed, but this value is clearly the closest. It is accepted only under an
    /// alias, so that a job written for aws-ofi-nccl goes on running.
    Nearly(T),
}
use Meaning::{Exactly, Nearly};

impl<T> Meaning<T> {
    fn new(value: T, exact: bool) -> Self {
        if exact { Exactly(value) } else { Nearly(value) }
    }

    fn map<U>(self, convert: impl FnOnce(T) -> U) -> Meaning<U> {
        match self {
            Exactly(value) => Exactly(convert(value)),
            Nearly(value) => Nearly(convert(value)),
        }
    }
}

/// A kind of value: how it is read, written and explained.
pub trait Form {
    type Value: PartialEq;

    /// Reads a text that is not empty and has no spaces or quotes around it.
    fn parse(&self, text: &OsStr) -> Option<Meaning<Self::Value>>;

    /// Writes a value as a user would type it.
    fn show(&self, value: &Self::Value) -> String;

    /// Completes the words "expected ...".
    fn allowed(&self) -> String;
}

pub struct Flag;

impl Form for Flag {
    type Value = bool;

    fn parse(&self, text: &OsStr) -> Option<Meaning<bool>> {
        if is_one_of(text, &["true", "on", "yes", "y", "enable", "enabled"]) {
            return Some(Exactly(true));
        }
        if is_one_of(text, &["false", "off", "no", "n", "disable", "disabled"]) {
            return Some(Exactly(false));
        }
        let number = quantity::parse(text.to_str()?, COUNT)?;
        Some(Meaning::new(number != 0, matches!(number, 0 | 1)))
    }

    fn show(&self, value: &bool) -> String {
        if *value { "on" } else { "off" }.to_owned()
    }

    fn allowed(&self) -> String {
        "on or off (1 or 0, true or false)".to_owned()
    }
}

pub struct Count(pub RangeInclusive<usize>);

impl Form for Count {
    type Value = usize;

    fn parse(&self, text: &OsStr) -> Option<Meaning<usize>> {
        Some(clamp(quantity::parse(text.to_str()?, COUNT)?, &self.0))
    }

    fn show(&self, value: &usize) -> String {
        value.to_string()
    }

    fn allowed(&self) -> String {
        format!("a number {}", span(self, &self.0))
    }
}

pub struct Size(pub RangeInclusive<usize>);

impl Form for Size {
    type Value = usize;

    fn parse(&self, text: &OsStr) -> Option<Meaning<usize>> {
        Some(clamp(quantity::parse(text.to_str()?, BYTES)?, &self.0))
    }

    fn show(&self, value: &usize) -> String {
        quantity::show(*value as i128, BYTES)
    }

    fn allowed(&self) -> String {
        format!("a size in bytes {}", span(self, &self.0))
    }
}

pub struct Time(pub RangeInclusive<Duration>);

impl Form for Time {
    type Value = Duration;

    fn parse(&self, text: &OsStr) -> Option<Meaning<Duration>> {
        let milliseconds = quantity::parse(text.to_str()?, MILLISECONDS)?;
        let time = Duration::from_millis(milliseconds.try_into().ok()?);
        self.0.contains(&time).then_some(Exactly(time))
    }

    fn show(&self, value: &Duration) -> String {
        quantity::show(value.as_millis() as i128, MILLISECONDS)
    }

    fn allowed(&self) -> String {
        format!("a time {} (30, 30s, 500ms, 2m)", span(self, &self.0))
    }
}

pub struct Microseconds(pub RangeInclusive<f32>);

impl Form for Microseconds {
    type Value = f32;

    fn parse(&self, text: &OsStr) -> Option<Meaning<f32>> {
        let text = text.to_str()?.to_ascii_lowercase();
        let number = ["us", "µs", "usec"].iter().find_map(|unit| text.strip_suffix(unit));
        let number = number.unwrap_or(&text).trim_end();
        let whole = || quantity::parse(number, COUNT).map(|whole| whole as f32);
        let value = number.parse().ok().or_else(whole).filter(|value| value.is_finite())?;
        Some(Meaning::new(value.clamp(*self.0.start(), *self.0.end()), self.0.contains(&value)))
    }

    fn show(&self, value: &f32) -> String {
        value.to_string()
    }

    fn allowed(&self) -> String {
        format!("microseconds {}", span(self, &self.0))
    }
}

/// A path. Any bytes are accepted: the code that opens the path reports what is wrong with it.
pub struct Path;

impl Form for Path {
    type Value = PathBuf;

    fn parse(&self, text: &OsStr) -> Option<Meaning<PathBuf>> {
        Some(Exactly(text.into()))
    }

    fn show(&self, value: &PathBuf) -> String {
        value.display().to_string()
    }

    fn allowed(&self) -> String {
        "a path".to_owned()
    }
}

pub struct Interfaces;

impl Form for Interfaces {
    type Value = Vec<String>;

    fn parse(&self, text: &OsStr) -> Option<Meaning<Vec<String>>> {
        if text.eq_ignore_ascii_case("none") {
            return Some(Exactly(Vec::new()));
        }
        // A pattern such as `^eth` or `veth*` is not a name. If it were accepted, it would silently
        // match nothing.
        let is_name = |word: &str| word.chars().all(|c| c.is_alphanumeric() || "._-:@".contains(c));
        let text = text.to_string_lossy();
        let words = text.split([',', ' ', '\t']).filter(|word| !word.is_empty());
        let names = words.clone().filter(|word| is_name(word)).map(str::to_owned).collect();
        Some(Meaning::new(names, words.into_iter().all(is_name)))
    }

    fn show(&self, value: &Vec<String>) -> String {
        if value.is_empty() { "none".to_owned() } else { value.join(",") }
    }

    fn allowed(&self) -> String {
        "interface names separated by commas, or none".to_owned()
    }
}

/// A subset of a fixed list of names. "On" stands for all of the names, and "off" for none.
pub struct Names(pub &'static [&'static str]);

impl Form for Names {
    type Value = Vec<&'static str>;

    fn parse(&self, text: &OsStr) -> Option<Meaning<Self::Value>> {
        let word = is_one_of(text, &["all", "none"]).then(|| Exactly(is_one_of(text, &["all"])));
        if let Some(flag) = word.or_else(|| Flag.parse(text)) {
            return Some(flag.map(|is_on| if is_on { self.0.to_vec() } else { Vec::new() }));
        }
        let text = text.to_str()?.to_ascii_lowercase().replace('_', "-");
        let words = text.split([',', ' ', '\t']).filter(|word| !word.is_empty());
        let known = |word| self.0.iter().copied().find(|&name| name == word);
        words.map(known).collect::<Option<_>>().map(Exactly)
    }

    fn show(&self, value: &Self::Value) -> String {
        if value.is_empty() { "none".to_owned() } else { value.join(",") }
    }

    fn allowed(&self) -> String {
        format!("all, none, or some of {}, separated by commas", self.0.join(", "))
    }
}

/// A value of another form, or a word that stands for no value.
pub struct Optional<F>(pub F, pub Sentinel);

/// The ways to say "no value".
pub struct Sentinel {
    /// The words that mean "no value". The first is the one that is printed.
    words: &'static [&'static str],
    /// Whether any other negative number is read as [`Meaning::Nearly`] "no value".
    negative: bool,
}

impl Sentinel {
    pub const AUTO: Self = Self { words: &["auto"], negative: false };
    pub const AUTO_OR_ZERO: Self = Self { words: &["auto", "0"], negative: true };
    pub const AUTO_OR_NEGATIVE: Self = Self { words: &["auto", "-1"], negative: true };
    pub const OFF: Self = Self { words: &["off"], negative: false };
    pub const NONE: Self = Self { words: &["none", "off"], negative: false };
    pub const OFF_OR_NEGATIVE: Self = Self { words: &["off", "-1"], negative: true };
}

impl<F: Form> Form for Optional<F> {
    type Value = Option<F::Value>;

    fn parse(&self, text: &OsStr) -> Option<Meaning<Self::Value>> {
        let Self(form, sentinel) = self;
        if is_one_of(text, sentinel.words) {
            return Some(Exactly(None));
        }
        // Numbers are compared by value, so that `00` is as good as `0`.
        let number = |text: &str| text.parse::<f64>().ok().filter(|number| number.is_finite());
        if let Some(given) = text.to_str().and_then(number) {
            if sentinel.words.iter().any(|word| number(word) == Some(given)) {
                return Some(Exactly(None));
            }
            if sentinel.negative && given < 0.0 {
                return Some(Nearly(None));
            }
        }
        Some(form.parse(text)?.map(Some))
    }

    fn show(&self, value: &Self::Value) -> String {
        value.as_ref().map_or_else(|| self.1.words[0].to_owned(), |value| self.0.show(value))
    }

    fn allowed(&self) -> String {
        format!("{}, or {}", self.0.allowed(), self.1.words.join(" or "))
    }
}

fn is_one_of(text: &OsStr, words: &[&str]) -> bool {
    words.iter().any(|word| text.eq_ignore_ascii_case(word))
}

fn clamp(amount: i128, range: &RangeInclusive<usize>) -> Meaning<usize> {
    let nearest = amount.clamp(*range.start() as i128, *range.end() as i128);
    Meaning::new(nearest as usize, nearest == amount)
}

fn span<F: Form>(form: &F, range: &RangeInclusive<F::Value>) -> String {
    format!("from {} to {}", form.show(range.start()), form.show(range.end()))
}
