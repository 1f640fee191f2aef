//! One operation, and what can be known about its end.
//!
//! NCCL's stop means only "enqueued", and nothing says how many children will follow. But the
//! proxy starts all of a collective's proxy operations before it works on any; a P2p operation has
//! at most one for each channel; and with kernel events on, each channel reports.

use fabtrace_sink::event::Func;

use crate::report::{Communicator, Task};
use crate::skew::Channels;

/// Whether an operation will have proxy operations in this process.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Network {
    /// Each rank is alone on its host.
    Certain,
    /// So it is here, but NCCL reports them only for the first P2p operation in each direction.
    Batched,
    /// It depends on where the rank lies in the ring or tree, and on PXN.
    #[default]
    Possible,
    /// It is a copy within the rank, which has no kernel channels either.
    Never,
    /// They belong to CollNet, for which NCCL reports starts but no ends.
    Hidden,
}

/// The children of one kind.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Children {
    pub(crate) started: u32,
    pub(crate) open: u32,
}

impl Children {
    pub(crate) fn start(&mut self) {
        self.started = self.started.saturating_add(1);
        self.open = self.open.saturating_add(1);
    }

    pub(crate) fn end(&mut self) {
        self.open = self.open.saturating_sub(1);
    }
}

/// An open operation. A time of 0 has not come yet.
#[derive(Debug, Default)]
pub(crate) struct Operation {
    pub(crate) func: Func,
    pub(crate) seq: u64,
    pub(crate) bytes: u64,
    pub(crate) network: Network,
    /// The most proxy operations that it can have, or 1 if they all start together.
    pub(crate) proxy_ops_due: u8,
    pub(crate) kernels_due: u8,
    /// Its first send needs nothing from the network.
    pub(crate) sends_first: bool,
    pub(crate) graph: bool,
    /// Counts the communicator's kernels, which run in this order.
    pub(crate) launch: u64,
    /// The serial number of the last operation of the launch before.
    pub(crate) after: u32,
    /// The channels whose times were already wrong when it was enqueued.
    pub(crate) skewed: Channels,

    pub(crate) start_ns: u64,
    pub(crate) enqueued: bool,
    /// Its `op_begin` has been emitted.
    pub(crate) begun: bool,
    pub(crate) active_ns: u64,
    /// When it was enqueued, and then when a child last ended.
    pub(crate) end_ns: u64,
    /// When the data arrived that its first send may have needed.
    pub(crate) fed_ns: u64,
    pub(crate) gpu_wait_ns: Option<u64>,
    pub(crate) proxy_ops: Children,
    pub(crate) kernels: Children,
    /// Channels that reported another operation's times, and so are not its children.
    pub(crate) skewed_kernels: u32,
    /// A child's end was not seen.
    pub(crate) lost_child: bool,
    /// For how many ticks in a row only doubt has kept it open.
    pub(crate) quiet_ticks: u8,
}

impl Operation {
    pub(crate) fn new(task: &Task<'_>, comm: &Communicator, kernel_events: bool) -> Self {
        let is_p2p = task.seq.is_none();
        // Symmetric-memory kernels have no protocol or proxy operations, and may report no channels.
        let is_symmetric = !is_p2p && (task.channels == 0 || task.protocol.is_empty());
        let network = match task.algorithm {
            _ if is_p2p && task.peer == comm.rank => Network::Never,
            "COLLNET_DIRECT" | "COLLNET_CHAIN" | "NVLS" => Network::Hidden,
            _ if is_symmetric || comm.nodes <= 1 || comm.nodes != comm.ranks => Network::Possible,
            _ if is_p2p && comm.nccl.hides_batched_p2p() => Network::Batched,
            _ => Network::Certain,
        };
        let channels = task.channels.max(1);
        let has_kernels = kernel_events && network != Network::Never && !is_symmetric;
        Self {
            func: task.func,
            bytes: task.bytes(),
            network,
            proxy_ops_due: if is_p2p { channels } else { 1 },
            kernels_due: if has_kernels { channels } else { 0 },
            sends_first: match task.func {
                Func::AllReduce | Func::AllGather | Func::ReduceScatter => task.algorithm == "RING",
                func => func == Func::Send,
            },
            ..Self::default()
        }
    }

    pub(crate) fn children(&self) -> u32 {
        self.proxy_ops.started.saturating_add(self.kernels.started)
    }

    pub(crate) fn has_open_children(&self) -> bool {
        self.proxy_ops.open > 0 || self.kernels.open > 0
    }

    /// It had children, and every one that it can have has ended.
    pub(crate) fn is_over(&self) -> bool {
        self.children() > 0
            && !self.has_open_children()
            && match self.kernels_due {
                0 => self.proxy_ops.started >= self.proxy_ops_due.into(),
                due => self.channels_heard() >= due.into(),
            }
    }

    /// A child is bound to start. A P2p operation may leave its last channels unused.
    pub(crate) fn awaits_child(&self) -> bool {
        match (self.kernels_due, self.func) {
            (0, _) => self.network == Network::Certain && self.proxy_ops.started == 0,
            (_, Func::Send | Func::Recv) => self.channels_heard() == 0,
            (due, _) => self.channels_heard() < due.into(),
        }
    }

    /// Whether its kernel cannot end before NCCL has reported it: a graph's kernel waits for that,
    /// and one that receives waits for the proxy.
    pub(crate) fn kernel_follows_start(&self) -> bool {
        use Func::{AllGather, AllReduce, Recv, ReduceScatter};
        let receives = matches!(self.func, AllReduce | AllGather | ReduceScatter | Recv);
        self.graph || (receives && self.proxy_ops.started > 0)
    }

    fn channels_heard(&self) -> u32 {
        self.kernels.started.saturating_add(self.skewed_kernels)
    }

    pub(crate) fn became_active(&mut self, time_ns: u64) {
        if self.active_ns == 0 || time_ns < self.active_ns {
            self.active_ns = time_ns;
        }
    }
}
