//! Numbers, lists and names, as they read in a sentence.

#![forbid(unsafe_code)]

mod roster;

pub use roster::{CommName, Roster};

/// How many items of a list are spelled out.
const LISTED: usize = 6;
/// The columns of a report.
const WIDTH: usize = 100;

/// `4.2 ms`, `10 min`.
pub fn duration(seconds: f64) -> String {
    match seconds.max(0.0) {
        s if s < 1e-3 => format!("{:.0} µs", s * 1e6),
        s if s < 1e-2 => format!("{:.1} ms", s * 1e3),
        s if s < 1.0 => format!("{:.0} ms", s * 1e3),
        s if s < 10.0 => format!("{s:.1} s"),
        s if s < 120.0 => format!("{s:.0} s"),
        s if s < 7200.0 => format!("{:.0} min", s / 60.0),
        s => format!("{:.1} h", s / 3600.0),
    }
}

/// `512 B`, `1.5 KiB`.
pub fn bytes(count: u64) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = count.checked_ilog(1024).unwrap_or(0);
    let value = count as f64 / 1024f64.powi(power as i32);
    let decimals = usize::from(value < 100.0 && value.fract() != 0.0);
    format!("{value:.decimals$} {}", units[power as usize])
}

/// `42%`.
pub fn percent(fraction: f64) -> String {
    format!("{:.0}%", fraction * 100.0)
}

/// `2026-01-01 12:00:00 UTC`, from seconds since 1970.
pub fn date(time: f64) -> String {
    jiff::Timestamp::from_second(time as i64).map_or_else(
        |_| "an unknown time".to_owned(),
        |time| time.strftime("%F %T UTC").to_string(),
    )
}

/// `signal 9 (SIGKILL)`, `exit status 1`.
pub fn status(status: std::process::ExitStatus) -> String {
    status.to_string().replace(':', "")
}

/// `1 host`, `2 hosts`.
pub fn count(count: usize, noun: &str) -> String {
    let ending = match count {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{count} {noun}{ending}")
}

/// The word that agrees with a subject of `count` things.
pub fn agree<'a>(count: usize, one: &'a str, many: &'a str) -> &'a str {
    if count == 1 { one } else { many }
}

/// `a`, `a and b`, `a, b and c`, or the first few `and 9 more`.
pub fn list(items: impl IntoIterator<Item = String>) -> String {
    let mut items = items.into_iter();
    let mut shown: Vec<String> = items.by_ref().take(LISTED).collect();
    if let more @ 1.. = items.count() {
        shown.push(format!("{more} more"));
    }
    match shown.pop() {
        Some(last) if !shown.is_empty() => format!("{} and {last}", shown.join(", ")),
        last => last.unwrap_or_default(),
    }
}

/// `rank 3`, or `ranks 0-5, 7 and 8`.
pub fn ranks(mut ranks: Vec<i32>) -> String {
    ranks.sort_unstable();
    ranks.dedup();
    let runs = ranks
        .chunk_by(|a, b| a + 1 == *b)
        .flat_map(|run| match run {
            [first, _, .., last] => vec![format!("{first}-{last}")],
            short => short.iter().map(i32::to_string).collect(),
        });
    format!("{} {}", agree(ranks.len(), "rank", "ranks"), list(runs))
}

/// The text with a capital first letter.
pub fn capital(text: &str) -> String {
    let mut chars = text.chars();
    let first = chars.next().map(|first| first.to_ascii_uppercase());
    first.into_iter().chain(chars).collect()
}

/// Spells out the characters that could move a terminal's cursor or reorder its text.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '"' | '\'' | '\\' => safe.push(c),
            _ => safe.extend(c.escape_debug()),
        }
    }
    safe
}

/// Breaks a text into [`printable`] lines that fit in a report after `indent` columns.
pub fn wrap(text: &str, indent: usize) -> Vec<String> {
    let options = textwrap::Options::new(WIDTH.saturating_sub(indent))
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    let text = printable(text);
    Vec::from_iter(textwrap::wrap(&text, options).into_iter().map(String::from))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_folded_into_runs() {
        assert_eq!(ranks(vec![3]), "rank 3");
        assert_eq!(ranks(vec![8, 0, 1, 2, 7, 2]), "ranks 0-2, 7 and 8");
        let evens = (0..10).map(|n| n * 2).collect();
        assert_eq!(ranks(evens), "ranks 0, 2, 4, 6, 8, 10 and 4 more");
    }

    #[test]
    fn sizes_and_times_take_a_fitting_unit() {
        let sizes = [0, 1536, 1 << 20, u64::MAX].map(bytes);
        assert_eq!(sizes, ["0 B", "1.5 KiB", "1 MiB", "16 EiB"]);
        let times = [-1.0, 0.0042, 1.25, 600.0].map(duration);
        assert_eq!(times, ["0 µs", "4.2 ms", "1.2 s", "10 min"]);
    }

    #[test]
    fn only_harmful_characters_are_spelled_out() {
        let name = "nœud \"1\"\x1b[2J\n\u{202e}";
        assert_eq!(printable(name), r#"nœud "1"\u{1b}[2J\n\u{202e}"#);
    }
}
