//! Slurm's notation for many hosts: `gpu-[01-02,07],login`.

use anyhow::{Context, Result, ensure};

const MAX_HOSTS: usize = 1 << 17;
/// No host name is longer.
pub const MAX_NAME_BYTES: usize = 255;

/// Every host of `list`, in order.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut hosts = Vec::new();
    for pattern in split(list, &[',']) {
        expand_into(&mut hosts, pattern)?;
    }
    Ok(hosts)
}

/// Splits `list` at those of `separators` that are outside brackets.
pub fn split<'a>(list: &'a str, separators: &'a [char]) -> impl Iterator<Item = &'a str> {
    let mut is_inside = false;
    list.split(move |c| {
        is_inside = c == '[' || (is_inside && c != ']');
        !is_inside && separators.contains(&c)
    })
}

fn expand_into(hosts: &mut Vec<String>, pattern: &str) -> Result<()> {
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('[') {
        let (spans, after) = after.split_once(']').context("a [ has no ]")?;
        let mut longer = Vec::new();
        for name in &names {
            for span in spans.split(',') {
                let (first, last) = span.split_once('-').unwrap_or((span, span));
                let number = |text: &str| {
                    let number = text.parse::<u64>().ok().filter(|_| !text.starts_with('+'));
                    number.with_context(|| format!("{span:?} is not a range such as 1-4"))
                };
                let (numbers, width) = (number(first)?..=number(last)?, first.len());
                ensure!(!numbers.is_empty(), "the range {span} runs backwards");
                let fits = name.len() + before.len() + width <= MAX_NAME_BYTES;
                ensure!(fits, "a host's name is longer than {MAX_NAME_BYTES} bytes");
                let numbers = numbers.take(MAX_HOSTS + 1);
                longer.extend(numbers.map(|number| format!("{name}{before}{number:0width$}")));
                ensure!(hosts.len() + longer.len() <= MAX_HOSTS, "it has over {MAX_HOSTS} hosts");
            }
        }
        (names, rest) = (longer, after);
    }
    ensure!(rest.len() <= MAX_NAME_BYTES, "a host's name is longer than {MAX_NAME_BYTES} bytes");
    hosts.extend(names.into_iter().map(|name| name + rest));
    Ok(())
}
