//! Numbers of bytes, as people write them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const UNITS: [(&str, usize); 4] = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];

/// The size of a message: 1 byte to 1 GiB, which is NCCL's largest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size(pub usize);

/// Reads a number of bytes above 0, in any spelling that a setting takes. Units are powers of 1024.
pub fn bytes(text: &str) -> Option<usize> {
    let bytes = weft_settings::parse_bytes(text.trim())?;
    usize::try_from(bytes).ok().filter(|&bytes| bytes > 0)
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        bytes(text)
            .filter(|&bytes| bytes <= 1 << 30)
            .map(Self)
            .ok_or("a size is 1 byte to 1 GiB, written like 8, 128K or 4MiB")
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut units = UNITS.into_iter();
        let whole = units.find(|(_, unit)| self.0.is_multiple_of(*unit));
        let (name, unit) = whole.unwrap_or(("B", 1));
        write!(f, "{} {name}", self.0 / unit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_people_type_and_shows_the_largest_whole_unit() {
        for (typed, shown) in [
            ("8", "8 B"),
            ("8193", "8193 B"),
            (" 128k", "128 KiB"),
            ("4096 KiB", "4 MiB"),
            ("1G", "1 GiB"),
            ("+008b", "8 B"),
            ("64Ki", "64 KiB"),
            ("2 mB", "2 MiB"),
            ("1.5M", "1536 KiB"),
            ("0x400", "1 KiB"),
        ] {
            assert_eq!(typed.parse::<Size>().unwrap().to_string(), shown);
        }
    }

    #[test]
    fn refuses_what_is_not_a_size_of_message() {
        for typed in ["", "0", "-1", "K", "2G", "1.5", "8 pages", "99999999999999999G", "8é"] {
            assert!(typed.parse::<Size>().is_err(), "{typed:?}");
        }
    }
}
