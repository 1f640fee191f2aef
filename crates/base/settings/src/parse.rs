//! Parsers for values as people type them.
//!
//! Each returns the value, or a phrase that says what is allowed.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

type Parsed<T> = Result<T, String>;

/// Strips the spaces, quotes, commas and carriage returns that env files leave around a value.
pub fn tidy(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\'' | ','))
}

/// Any text.
pub fn text(text: &str) -> Parsed<String> {
    Ok(text.to_owned())
}

/// A path, made absolute so that it outlasts a change of working directory.
pub fn path(text: &str) -> Parsed<PathBuf> {
    Ok(std::path::absolute(text).unwrap_or_else(|_| text.into()))
}

/// A comma list, without its empty items.
pub fn list(text: &str) -> Parsed<Vec<String>> {
    let items = text.split(',').map(tidy).filter(|item| !item.is_empty());
    Ok(items.map(str::to_owned).collect())
}

/// `on` or `off`, in any usual spelling.
pub fn switch(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => Err("on or off (also true, false, yes, no, 1, 0)".into()),
    }
}

/// An address and port, or a port alone for loopback.
pub fn address(text: &str) -> Parsed<SocketAddr> {
    let lower = text.to_ascii_lowercase();
    let port = lower.strip_prefix("localhost").unwrap_or(&lower);
    match port.strip_prefix(':').unwrap_or(port).parse() {
        Ok(port) => Ok(SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), port)),
        Err(_) => text
            .parse()
            .map_err(|_| "an IP address and port, such as 127.0.0.1:9464".into()),
    }
}

/// One of some names, in any letter case and with `-` for `_`.
pub fn choice<T: Copy>(choices: &'static [(&str, T)]) -> impl Fn(&str) -> Parsed<T> {
    move |text| {
        let text = text.replace('-', "_");
        let found = choices
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(&text));
        found.map(|&(_, value)| value).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            names.join(" or ")
        })
    }
}

/// `None` for any of `words`, and otherwise what `parse` gives.
pub fn unless<T>(
    words: &'static [&str],
    parse: impl Fn(&str) -> Parsed<T>,
) -> impl Fn(&str) -> Parsed<Option<T>> {
    move |text| {
        if words.iter().any(|word| word.eq_ignore_ascii_case(text)) {
            return Ok(None);
        }
        parse(text)
            .map(Some)
            .map_err(|allowed| format!("{allowed}, or {}", words[0]))
    }
}

/// A whole number within `range`.
pub fn integer(range: RangeInclusive<usize>) -> impl Fn(&str) -> Parsed<usize> + Clone {
    move |text| {
        let whole = text.strip_suffix(".0").unwrap_or(text).parse().ok();
        whole
            .filter(|value| range.contains(value))
            .ok_or_else(|| format!("a whole number from {} to {}", range.start(), range.end()))
    }
}

/// A size in bytes within `range`. `K`, `KB` and `KiB` all mean 1024, and likewise upwards.
pub fn size(range: RangeInclusive<usize>) -> impl Fn(&str) -> Parsed<usize> + Clone {
    move |text| {
        let bytes = quantity(text).and_then(|(number, unit)| {
            let shift = match unit.as_str() {
                "" | "b" => 0,
                "k" | "ki" | "kb" | "kib" => 10,
                "m" | "mi" | "mb" | "mib" => 20,
                "g" | "gi" | "gb" | "gib" => 30,
                "t" | "ti" | "tb" | "tib" => 40,
                _ => return None,
            };
            let bytes = number * (1_u64 << shift) as f64;
            (shift > 0 || bytes.fract() == 0.0).then_some(bytes as usize)
        });
        bytes.filter(|bytes| range.contains(bytes)).ok_or_else(|| {
            let (least, most) = (spell_size(*range.start()), spell_size(*range.end()));
            format!("a size from {least} to {most}")
        })
    }
}

/// A duration from `least` to a year. A bare number is seconds.
pub fn duration(least: Duration) -> impl Fn(&str) -> Parsed<Duration> + Clone {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    move |text| {
        let duration = quantity(text).and_then(|(number, unit)| {
            let scale = match unit.as_str() {
                "us" => 1e-6,
                "ms" => 1e-3,
                "" | "s" | "sec" | "secs" => 1.0,
                "m" | "min" | "mins" => 60.0,
                "h" => 3600.0,
                _ => return None,
            };
            Duration::try_from_secs_f64(number * scale).ok()
        });
        duration
            .filter(|duration| (least..=YEAR).contains(duration))
            .ok_or_else(|| format!("a duration from {least:?} to a year, such as 5s or 10min"))
    }
}

/// Spells a size with the largest unit that divides it, so that [`size`] reads it back.
pub fn spell_size(bytes: usize) -> String {
    let mut units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    match units.find(|&(shift, _)| bytes != 0 && bytes.trailing_zeros() >= shift) {
        Some((shift, unit)) => format!("{}{unit}", bytes >> shift),
        None => bytes.to_string(),
    }
}

fn quantity(text: &str) -> Option<(f64, String)> {
    let digits = text
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    Some((number.parse().ok()?, unit.trim().to_ascii_lowercase()))
}
