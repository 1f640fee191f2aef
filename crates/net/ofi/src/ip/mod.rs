//! This host's IP network: its interfaces, its routes and the ports that are open.

mod choice;
mod host;
mod ports;
mod subnets;

pub(crate) use choice::{Wishes, await_carrier};
pub use host::way_to;
pub(crate) use host::{Interface, up};
pub(crate) use ports::port_range;
pub(crate) use subnets::sharing_warning;

use crate::variable;

/// One of the tcp provider's variables, such as `IFACE`, with its full name. In libfabric 1.17 the
/// native endpoint is the provider `net`, which has variables of its own.
fn tcp_variable(provider: &str, suffix: &str) -> Option<(String, String)> {
    let net = provider.starts_with("net").then_some("NET");
    net.into_iter().chain(["TCP"]).find_map(|prefix| {
        let name = format!("FI_{prefix}_{suffix}");
        variable(&name).map(|value| (name, value))
    })
}
