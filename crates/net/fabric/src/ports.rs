//! The TCP ports on which this process may listen.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;

use crate::Error;

/// Those that a firewall leaves open, or by default any.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PortRange(pub Option<RangeInclusive<u16>>);

impl PortRange {
    /// Calls `listen` with one port after another, until one is not in use. Port 0 leaves the choice
    /// to the kernel.
    pub fn listen<T>(&self, mut listen: impl FnMut(u16) -> Result<T, Error>) -> Result<T, Error> {
        let Some(range) = &self.0 else {
            return listen(0);
        };
        // The ranks of a host start together, and would all try the same ports in turn.
        let first = RandomState::new().hash_one(()) as usize % range.len().max(1);
        let ports = range.clone().cycle().skip(first).take(range.len());
        let is_taken = |error: &Error| error.kind == Some(ErrorKind::AddrInUse);
        let mut attempts = ports.map(listen);
        let ended = attempts.find(|attempt| !attempt.as_ref().is_err_and(is_taken));
        ended.unwrap_or_else(|| {
            let (low, high) = (range.start(), range.end());
            let why = format!(
                "ports {low} to {high} are all in use, and each rail to each peer of each \
                 communicator takes one; raise FI_TCP_PORT_HIGH_RANGE"
            );
            Err(Error::of_system(
                "listen",
                &io::Error::new(ErrorKind::AddrInUse, why),
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn only(free: u16) -> impl Fn(u16) -> Result<u16, Error> {
        move |port| match port == free {
            true => Ok(port),
            false => Err(Error::of_system("bind", &ErrorKind::AddrInUse.into())),
        }
    }

    #[test]
    fn every_port_of_the_range_is_tried_and_no_other() {
        let range = PortRange(Some(65530..=65535));
        for free in 65530..=65535 {
            assert_eq!(range.listen(only(free)), Ok(free));
        }
        let error = range.listen(only(0)).unwrap_err().to_string();
        assert!(error.contains("65530 to 65535 are all in use"), "{error}");
        assert_eq!(PortRange::default().listen(only(0)), Ok(0));
    }

    #[test]
    fn another_error_ends_the_search() {
        let mut tries = 0;
        let result = PortRange(Some(1..=100)).listen(|_| {
            tries += 1;
            Err::<(), _>(Error::new("socket", "no"))
        });
        assert_eq!((result, tries), (Err(Error::new("socket", "no")), 1));
    }
}
