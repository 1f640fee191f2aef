//! NCCL's lists of interfaces and cards, as in `NCCL_SOCKET_IFNAME` and `NCCL_IB_HCA`.

/// Reads `filter` as NCCL does: a list of prefixes, of whole names after `=`, and negated after `^`.
///
/// An item may go on with `:PORT`, which counts only if `port` is given. A rail and a plane may follow
/// that, and choose nothing.
pub(crate) fn matches(filter: &str, name: &str, port: Option<u32>) -> bool {
    let negated = filter.strip_prefix('^');
    let filter = negated.unwrap_or(filter);
    let exact = filter.strip_prefix('=');
    let is_listed = items(exact.unwrap_or(filter)).any(|item| {
        let mut fields = item.split(':');
        let prefix = fields.next().unwrap_or_default();
        let asked = fields.next().and_then(|port| port.parse().ok());
        (name == prefix || exact.is_none() && name.starts_with(prefix))
            && asked
                .zip(port)
                .is_none_or(|(asked, port): (u32, _)| asked == port)
    });
    is_listed == negated.is_none()
}

/// The items of a comma list.
pub(crate) fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
}
