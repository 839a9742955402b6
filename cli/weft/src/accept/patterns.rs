//! Regular expressions that are compiled when they are first used.

/// Declares `static NAME: Regex`, for each `NAME = pattern;`.
macro_rules! patterns {
    ($($(#[$doc:meta])* $name:ident = $pattern:expr;)+) => {$(
        $(#[$doc])*
        static $name: std::sync::LazyLock<regex_lite::Regex> = std::sync::LazyLock::new(|| {
            regex_lite::Regex::new($pattern).expect("the pattern is valid")
        });
    )+};
}
pub(super) use patterns;
