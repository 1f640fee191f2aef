//! Whether NCCL may use LL128, which trusts each aligned 128 bytes of a write to land in order.

/// What `NCCL_PROTO` says about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ll128 {
    /// No collective uses it.
    Off,
    /// NCCL uses it where the GPU reaches the NIC without passing the CPU.
    ByTopology,
    /// Some collective may use it on any path.
    Forced,
}

impl Ll128 {
    /// Reads a value such as `^LL128` or `LL,Simple;allreduce:^LL`. Only the first entry can be for
    /// all collectives; an entry that does not rule LL128 out rules it in.
    pub(super) fn of(nccl_proto: Option<&str>) -> Self {
        let Some(value) = nccl_proto else {
            return Self::ByTopology;
        };
        let for_all = value
            .split(';')
            .next()
            .is_some_and(|first| !first.contains(':'));
        let entries = value
            .split(';')
            .filter(|entry| !entry.is_empty())
            .map(|entry| {
                let list = entry.split_once(':').map_or(entry, |(_, list)| list);
                let mut names = list.trim_start_matches('^').split(',');
                let named = names.any(|name| name.eq_ignore_ascii_case("LL128"));
                if named == list.starts_with('^') {
                    Self::Off
                } else {
                    Self::Forced
                }
            });
        entries.fold(
            if for_all { Self::Off } else { Self::ByTopology },
            Self::max,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::Ll128::{self, *};

    #[test]
    fn values_mean_what_they_do_to_nccl() {
        assert_eq!(Ll128::of(None), ByTopology);
        for (value, meaning) in [
            ("^LL128", Off),
            ("simple", Off),
            ("LL,Simple;", Off),
            ("^ll,ll128;broadcast:LL", Off),
            ("allreduce:^LL128", ByTopology),
            ("LL128", Forced),
            ("^LL", Forced),
            ("Simple;allreduce:^LL", Forced),
        ] {
            assert_eq!(Ll128::of(Some(value)), meaning, "{value}");
        }
    }
}
