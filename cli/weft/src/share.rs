//! A share of a whole, written as `0.8` or `80%`.

use std::fmt;
use std::str::FromStr;

/// A number from 0 to 2, where 1 is the whole.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Share(pub f64);

impl FromStr for Share {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |it| (it, 100.0));
        let share = number.trim().parse::<f64>().map(|number| number / whole);
        let share = share.ok().filter(|share| (0.0..=2.0).contains(share));
        share.map(Self).ok_or("that is not a share such as 0.8 or 80%")
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.1}%", 100.0 * self.0)
    }
}
