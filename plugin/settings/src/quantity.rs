//! Whole amounts with units, as people type them: `0x20000`, `131_072`, `128K`, `1.5 min`.

/// The spellings of each unit and its value in the smallest unit, smallest first. The first
/// spelling is the one that is printed.
pub type Units = [(&'static [&'static str], i128)];

pub const COUNT: &Units = &[(&[""], 1), (&["K"], 1 << 10), (&["M"], 1 << 20)];

pub const BYTES: &Units = &[
    (&["", "B", "byte", "bytes"], 1),
    (&["KiB", "K", "Ki", "KB"], 1 << 10),
    (&["MiB", "M", "Mi", "MB"], 1 << 20),
    (&["GiB", "G", "Gi", "GB"], 1 << 30),
];

/// A bare number is seconds.
pub const MILLISECONDS: &Units = &[
    (&["ms", "msec"], 1),
    (&["s", "", "sec", "secs", "second", "seconds"], 1000),
    (&["m", "min", "mins", "minute", "minutes"], 60_000),
    (&["h", "hr", "hour", "hours"], 3_600_000),
];

/// Reads an amount, and returns it in the smallest unit. An amount that is too large saturates, and
/// so falls outside every setting's range.
pub fn parse(text: &str, units: &Units) -> Option<i128> {
    let (sign, text) = match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    };
    let worth = |unit: &str| {
        let spelt = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(unit));
        units.iter().find(|(names, _)| spelt(names)).map(|&(_, worth)| worth)
    };
    // Hexadecimal takes no unit, since `B` is a digit.
    if let Some(hex) = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        return Some(sign * digits(hex, 16)?.saturating_mul(worth("")?));
    }
    let number = text.trim_end_matches(char::is_alphabetic);
    let worth = worth(&text[number.len()..])?;
    let (whole, fraction) = number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
    let amount = digits(&format!("{whole}{fraction}"), 10)?;
    let places = fraction.bytes().filter(u8::is_ascii_digit).count();
    if places == 0 {
        return Some(sign * amount.saturating_mul(worth));
    }
    let divisor = 10_i128.checked_pow(places.try_into().ok()?)?;
    let scaled = amount.checked_mul(worth)?;
    (scaled % divisor == 0).then_some(sign * (scaled / divisor))
}

/// Writes an amount in the largest unit that divides it.
pub fn show(amount: i128, units: &Units) -> String {
    match units.iter().rfind(|&&(_, worth)| amount >= worth && amount % worth == 0) {
        Some((names, worth)) => format!("{}{}", amount / worth, names[0]),
        None => amount.to_string(),
    }
}

fn digits(text: &str, radix: u32) -> Option<i128> {
    let mut digits = text.chars().filter(|&c| c != '_').map(|c| c.to_digit(radix));
    let first = i128::from(digits.next()??);
    digits.try_fold(first, |sum, digit| {
        Some(sum.saturating_mul(radix.into()).saturating_add(digit?.into()))
    })
}
