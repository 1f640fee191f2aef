//! Reads libfabric's range of ports, which lifelines keep to as well.

use fabtrace_fabric::PortRange;

use super::tcp_variable;

const FIRST_UNPRIVILEGED: u16 = 1024;

/// The range that the variables give for `provider`. The error is a warning.
pub(crate) fn port_range(provider: &str) -> Result<PortRange, String> {
    let [low, high] = ["PORT_LOW_RANGE", "PORT_HIGH_RANGE"].map(|end| tcp_variable(provider, end));
    parse(low, high).map_err(|why| format!("the range of ports is ignored: {why}"))
}

/// Each end is a variable's name and value. For libfabric, 0 is the same as unset.
fn parse(
    low: Option<(String, String)>,
    high: Option<(String, String)>,
) -> Result<PortRange, String> {
    let port = |end: Option<(String, String)>| match end {
        Some((name, value)) => match value.parse::<u32>() {
            Ok(port) => Ok((port > 0).then(|| u16::try_from(port).unwrap_or(u16::MAX))),
            Err(_) => Err(format!("{name}={value:?} is not a port")),
        },
        None => Ok(None),
    };
    match (port(low)?, port(high)?) {
        (None, None) => Ok(PortRange::default()),
        (low, high) => match (low.unwrap_or(FIRST_UNPRIVILEGED), high.unwrap_or(u16::MAX)) {
            (low, high) if low <= high => Ok(PortRange(Some(low..=high))),
            (low, high) => Err(format!("its low end {low} is above its high end {high}")),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_end_is_open_and_a_wrong_one_is_named() {
        let range = |low: &str, high: &str| {
            let end = |value: &str| (!value.is_empty()).then(|| ("END".into(), value.into()));
            parse(end(low), end(high)).map(|range| range.0)
        };
        assert_eq!(range("50000", "50100"), Ok(Some(50000..=50100)));
        assert_eq!(range("50000", "70000"), Ok(Some(50000..=65535)));
        assert_eq!(range("", "2000"), Ok(Some(1024..=2000)));
        assert_eq!(range("0", "0"), Ok(None));
        assert!(range("9", "8").unwrap_err().contains("9 is above"));
        assert!(range("5-6", "").unwrap_err().contains("END=\"5-6\""));
    }
}
