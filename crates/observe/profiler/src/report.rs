//! What NCCL reports, whatever the version of its interface.

use fabtrace_sink::Text;
use fabtrace_sink::event::{Direction, Func, SpanKind, StepState, Transport};
use nccl_abi::profiler::Handle;

use crate::Release;

/// This process's place in a communicator.
#[derive(Debug, Clone, Copy, Default)]
pub struct Communicator {
    /// The id that all its ranks share.
    pub id: u64,
    /// The name that the application gave it.
    pub name: Text<64>,
    /// How many hosts it spans.
    pub nodes: u32,
    /// How many ranks it has.
    pub ranks: u32,
    /// This one.
    pub rank: i32,
    /// The UUID of its GPU, if that is known.
    pub gpu: Text<48>,
    /// The release of NCCL.
    pub nccl: Release,
}

/// An event that is starting. It borrows from NCCL's descriptor.
#[derive(Debug)]
pub struct Start<'a> {
    pub(crate) parent: Handle,
    pub(crate) what: What<'a>,
}

#[derive(Debug)]
pub(crate) enum What<'a> {
    Call(Call<'a>),
    Task(Task<'a>),
    ProxyOp(ProxyOp),
    Step(u32),
    Transfer(Transfer<'a>),
    Kernel { channel: u8, gpu_ns: u64 },
}

/// A group, an API call or a kernel launch.
#[derive(Debug, Default)]
pub(crate) struct Call<'a> {
    pub(crate) kind: SpanKind,
    pub(crate) func: &'a str,
    pub(crate) count: u64,
    /// Only a collective has these two.
    pub(crate) datatype: &'a str,
    pub(crate) root: i32,
    pub(crate) captured: bool,
}

/// A collective or P2p operation.
#[derive(Debug, Default)]
pub(crate) struct Task<'a> {
    pub(crate) func: Func,
    /// NCCL numbers only collectives.
    pub(crate) seq: Option<u64>,
    pub(crate) count: u64,
    pub(crate) peer: i32,
    pub(crate) channels: u8,
    pub(crate) datatype: &'a str,
    pub(crate) algorithm: &'a str,
    pub(crate) protocol: &'a str,
}

impl Task<'_> {
    /// The count times the size of the datatype; 0 for a datatype that this release does not know.
    pub(crate) fn bytes(&self) -> u64 {
        self.count.saturating_mul(match self.datatype {
            // NCCL has a name for every datatype but `ncclUint8`.
            "ncclInt8" | "ncclUint8" | "Unknown" | "ncclFloat8e4m3" | "ncclFloat8e5m2" => 1,
            "ncclFloat16" | "ncclBfloat16" => 2,
            "ncclInt32" | "ncclUint32" | "ncclFloat32" => 4,
            "ncclInt64" | "ncclUint64" | "ncclFloat64" => 8,
            _ => 0,
        })
    }
}

/// The proxy's work for one channel and direction.
#[derive(Debug, Default)]
pub(crate) struct ProxyOp {
    pub(crate) pid: u32,
    pub(crate) direction: Direction,
    pub(crate) channel: u8,
    pub(crate) peer: i32,
    pub(crate) steps: u32,
    pub(crate) chunk_bytes: u32,
}

/// A network transport's work for one step.
#[derive(Debug)]
pub(crate) struct Transfer<'a> {
    pub(crate) transport: Transport,
    /// Unknown where only the step can tell.
    pub(crate) direction: Direction,
    pub(crate) conn: u64,
    pub(crate) msg: u64,
    pub(crate) bytes: u64,
    /// Where our own transport wants the operation's id.
    pub(crate) op: Option<&'a mut u64>,
}

/// News of an event that has started.
#[derive(Debug, Clone, Copy)]
pub enum State {
    /// A proxy operation has left the queue.
    InProgress,
    /// A step waits for something else. The size is 0 where NCCL's may be another step's.
    Step(StepState, u64),
    /// A kernel channel ended, at this time on the GPU's clock.
    KernelEnd(u64),
}
