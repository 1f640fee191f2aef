//! Lists of hosts, as people and Slurm write them.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::str::FromStr;

const MAX_HOSTS: usize = 1 << 16;

/// Hosts, each perhaps with a port: `a,b:9000`, `gpu[001-512]` or `[::1]:9470`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostList(BTreeSet<(String, Option<u16>)>);

impl HostList {
    /// Each host with its port, or else with `port`.
    pub(crate) fn with_port(&self, port: u16) -> Vec<(String, u16)> {
        let all = self
            .0
            .iter()
            .map(|(host, own)| (host.clone(), own.unwrap_or(port)));
        Vec::from_iter(BTreeSet::from_iter(all))
    }
}

impl FromStr for HostList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut is_inside = false;
        let items = text.split(|c: char| {
            is_inside = (is_inside || c == '[') && c != ']';
            !is_inside && (c == ',' || c.is_whitespace())
        });
        let mut hosts = BTreeSet::new();
        for item in items.filter(|item| !item.is_empty()) {
            let (names, port) = parse_item(item).map_err(|why| format!("in '{item}', {why}"))?;
            hosts.extend(names.into_iter().map(|name| (name, port)));
            if hosts.len() > MAX_HOSTS {
                return Err(too_many());
            }
        }
        match hosts.is_empty() {
            true => Err("the list names no host".to_owned()),
            false => Ok(Self(hosts)),
        }
    }
}

fn too_many() -> String {
    format!("there are more than {MAX_HOSTS} hosts")
}

fn parse_item(item: &str) -> Result<(Vec<String>, Option<u16>), String> {
    let ipv6 = |text: &str| text.trim_matches(['[', ']']).parse::<Ipv6Addr>().ok();
    if item.contains("://") {
        return Err("leave out the scheme; --tls-ca switches TLS on".to_owned());
    }
    let (pattern, port) = match item.rsplit_once(':').filter(|_| ipv6(item).is_none()) {
        Some((pattern, port)) => {
            let port = port.parse().ok().filter(|&port| port > 0);
            (
                pattern,
                Some(port.ok_or("the port is not from 1 to 65535")?),
            )
        }
        None => (item, None),
    };
    match ipv6(pattern) {
        Some(address) => Ok((vec![address.to_string()], port)),
        None => Ok((expand(pattern)?, port)),
    }
}

/// `r[1-2]n[01,03]` gives four names.
fn expand(pattern: &str) -> Result<Vec<String>, String> {
    let is_plain = |text: &str| {
        text.chars()
            .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    let (mut names, mut rest) = (vec![String::new()], pattern);
    loop {
        let (plain, bracket) = rest.split_at(rest.find('[').unwrap_or(rest.len()));
        if !is_plain(plain) || pattern.is_empty() {
            return Err("a host's name has letters, digits, '-', '.' and '_'".to_owned());
        }
        names.iter_mut().for_each(|name| name.push_str(plain));
        let Some(inside) = bracket.strip_prefix('[') else {
            return Ok(names);
        };
        let (ranges, after) = inside.split_once(']').ok_or("a '[' has no ']'")?;
        let mut longer = Vec::new();
        for range in ranges.split(',').map(str::trim) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let numbers = match (first.parse::<u64>(), last.parse()) {
                (Ok(first), Ok(last)) if first <= last => first..=last,
                _ => return Err(format!("'{range}' is neither a number nor a rising range")),
            };
            for number in numbers {
                let width = first.len().min(u64::MAX.ilog10() as usize + 1);
                longer.extend(names.iter().map(|name| format!("{name}{number:0width$}")));
                if longer.len() > MAX_HOSTS {
                    return Err(too_many());
                }
            }
        }
        (names, rest) = (longer, after);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spelled(text: &str) -> Result<String, String> {
        let hosts = text.parse::<HostList>()?.with_port(9).into_iter();
        Ok(Vec::from_iter(hosts.map(|(host, port)| format!("{host}@{port}"))).join(" "))
    }

    #[test]
    fn lists_are_read_as_people_and_slurm_write_them() {
        for (text, hosts) in [
            (" a, b:70\nc,,a:9\r\n", "a@9 b@70 c@9"),
            (
                "gpu[008-010,12]:7,x",
                "gpu008@7 gpu009@7 gpu010@7 gpu12@7 x@9",
            ),
            (
                "r[1-2]n[9, 10].lab",
                "r1n10.lab@9 r1n9.lab@9 r2n10.lab@9 r2n9.lab@9",
            ),
            ("10.0.0.[1-2]", "10.0.0.1@9 10.0.0.2@9"),
            ("::1,[::2],[fe80::3]:4", "::1@9 ::2@9 fe80::3@4"),
        ] {
            assert_eq!(spelled(text).as_deref(), Ok(hosts));
        }
    }

    #[test]
    fn a_wrong_list_is_told_why() {
        for (text, why) in [
            (" , ", "names no host"),
            ("a[1-", "has no ']'"),
            ("a[3-1]", "rising range"),
            ("a[]", "rising range"),
            ("a]", "letters, digits"),
            (":80", "letters, digits"),
            ("a:0", "the port"),
            ("http://a:1", "scheme"),
            ("a[1-99999999999999]", "more than 65536"),
            ("a[1-300][1-300]b[1-300]", "more than 65536"),
        ] {
            assert!(spelled(text).unwrap_err().contains(why), "{text}");
        }
    }
}
