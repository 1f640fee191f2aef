//! Reads what NCCL passes. Each version's type is read at its own width, and selects one body.

use std::ffi::{CStr, c_char, c_int};

use fabtrace_sink::Text;
use fabtrace_sink::event::{Direction, Func, SpanKind, StepState, Transport};
use nccl_abi::profiler::{self as abi, Handle, kind, state};

use crate::join;
use crate::report::{Call, Communicator, ProxyOp, Start, State, Task, Transfer, What};

/// Reads the arguments of `init`.
///
/// # Safety
/// `name` must be null or a C string.
pub unsafe fn communicator(
    id: u64,
    name: *const c_char,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
) -> Communicator {
    Communicator {
        id,
        // SAFETY: by the contract above.
        name: Text::from_bytes(unsafe { bytes(name) }),
        nodes: unsigned(nodes),
        ranks: unsigned(ranks),
        rank,
        ..Communicator::default()
    }
}

/// Reads a v4 descriptor, unless it is of no use to us.
///
/// # Safety
/// Its body must be the one that its type selects, with each pointer null or as NCCL documents.
#[inline(always)]
pub unsafe fn v4(descriptor: &abi::DescriptorV4) -> Option<Start<'_>> {
    // SAFETY: by the contract above.
    let what = unsafe { common(descriptor.kind.into(), &descriptor.body) }?;
    Some(Start {
        parent: descriptor.parent,
        what,
    })
}

/// Reads a descriptor of v5 to v7, unless it is of no use to us.
///
/// # Safety
/// As for [`v4`].
#[inline(always)]
pub unsafe fn v5(descriptor: &abi::DescriptorV5) -> Option<Start<'_>> {
    // SAFETY: by the contract above.
    unsafe { from_v5(descriptor.kind, descriptor.parent, &descriptor.body) }
}

/// Reads a v8 descriptor, unless it is of no use to us.
///
/// # Safety
/// As for [`v4`].
#[inline(always)]
pub unsafe fn v8(descriptor: &abi::DescriptorV8) -> Option<Start<'_>> {
    // SAFETY: by the contract above.
    unsafe { from_v5(descriptor.kind, descriptor.parent, &descriptor.body.inner) }
}

#[inline(always)]
unsafe fn from_v5(kind: u64, parent: Handle, body: &abi::BodyV5) -> Option<Start<'_>> {
    let call = |kind, captured: u8| Call {
        kind,
        captured: captured != 0,
        ..Call::default()
    };
    // SAFETY: each arm reads the body that its type selects.
    let what = unsafe {
        match kind {
            kind::GROUP_API => What::Call(call(SpanKind::GroupApi, body.group_api.graph_captured)),
            kind::COLL_API => What::Call(Call {
                func: text(body.coll_api.func),
                count: body.coll_api.count as u64,
                datatype: text(body.coll_api.datatype),
                root: body.coll_api.root,
                ..call(SpanKind::CollApi, body.coll_api.graph_captured)
            }),
            kind::P2P_API => What::Call(Call {
                func: text(body.p2p_api.func),
                count: body.p2p_api.count as u64,
                ..call(SpanKind::P2pApi, body.p2p_api.graph_captured)
            }),
            kind::KERNEL_LAUNCH => What::Call(call(SpanKind::KernelLaunch, 0)),
            other => common(other, &body.v4)?,
        }
    };
    // SAFETY: as above.
    let parent: Handle = unsafe {
        match (parent, kind) {
            (0, kind::COLL) => body.coll.parent_group,
            (0, kind::P2P) => body.p2p.parent_group,
            (parent, _) => parent,
        }
    };
    Some(Start { parent, what })
}

/// Reads a state, unless it is of no use to us.
///
/// # Safety
/// `args` must be null, or set if the state has any.
#[inline(always)]
pub unsafe fn state(state: c_int, args: *const abi::StateArgs) -> Option<State> {
    // SAFETY: called only for the states that have arguments.
    let argument = || unsafe { args.as_ref() }.copied().unwrap_or(0);
    Some(match state {
        state::PROXY_OP_IN_PROGRESS => State::InProgress,
        state::SEND_GPU_WAIT => State::Step(StepState::SendGpuWait, 0),
        state::SEND_PEER_WAIT => State::Step(StepState::SendPeerWait, 0),
        state::SEND_WAIT => State::Step(StepState::SendWait, argument()),
        state::RECV_WAIT => State::Step(StepState::RecvWait, 0),
        state::RECV_FLUSH_WAIT => State::Step(StepState::RecvFlushWait, argument()),
        state::RECV_GPU_WAIT => State::Step(StepState::RecvGpuWait, 0),
        state::KERNEL_CH_STOP => State::KernelEnd(argument()),
        _ => return None,
    })
}

/// The types that every version has.
#[inline(always)]
unsafe fn common(kind: u64, body: &abi::BodyV4) -> Option<What<'_>> {
    // SAFETY: each arm reads the body that its type selects.
    Some(unsafe {
        match kind {
            kind::GROUP => What::Call(Call {
                kind: SpanKind::Group,
                ..Call::default()
            }),
            kind::COLL => What::Task(collective(&body.coll)),
            kind::P2P => What::Task(p2p(&body.p2p)),
            kind::PROXY_OP => What::ProxyOp(proxy_op(&body.proxy_op)),
            kind::PROXY_STEP => What::Step(unsigned(body.proxy_step)),
            kind::NET_PLUGIN => What::Transfer(transfer(&body.net_plugin)?),
            kind::KERNEL_CH => What::Kernel {
                channel: body.kernel_ch.channel_id,
                gpu_ns: body.kernel_ch.p_timer,
            },
            _ => return None,
        }
    })
}

#[inline(never)]
unsafe fn collective(coll: &abi::Coll) -> Task<'_> {
    let names = [coll.func, coll.datatype, coll.algo, coll.proto];
    // SAFETY: each is null or a C string.
    let [func, datatype, algorithm, protocol] = names.map(|name| unsafe { text(name) });
    Task {
        func: Func::from_name(func),
        seq: Some(coll.seq_number),
        count: coll.count as u64,
        peer: coll.root,
        channels: coll.n_channels,
        datatype,
        algorithm,
        protocol,
    }
}

#[inline(never)]
unsafe fn p2p(p2p: &abi::P2p) -> Task<'_> {
    // SAFETY: each is null or a C string.
    let [func, datatype] = [p2p.func, p2p.datatype].map(|name| unsafe { text(name) });
    Task {
        func: Func::from_name(func),
        count: p2p.count as u64,
        peer: p2p.peer,
        channels: p2p.n_channels,
        datatype,
        ..Task::default()
    }
}

fn proxy_op(op: &abi::ProxyOp) -> ProxyOp {
    ProxyOp {
        pid: unsigned(op.pid),
        direction: direction(op.is_send != 0),
        channel: op.channel_id,
        peer: op.peer,
        steps: unsigned(op.n_steps),
        chunk_bytes: unsigned(op.chunk_size),
    }
}

/// Follows the data only if both the plugin's type and its version are known.
#[inline(always)]
unsafe fn transfer(event: &abi::NetPlugin) -> Option<Transfer<'_>> {
    match event.id {
        join::PLUGIN_ID => {
            // SAFETY: the id says what the data is, and the transport lends it for this call.
            let request = unsafe { event.data.cast::<join::Request>().as_mut() }?;
            Some(Transfer {
                transport: Transport::Fabtrace,
                direction: direction(request.is_send != 0),
                conn: request.conn,
                msg: request.msg,
                bytes: request.bytes,
                op: Some(&mut request.op),
            })
        }
        abi::NET_IB_V1 => {
            // SAFETY: the id says what the data is.
            let ib = unsafe { event.data.cast::<abi::NetIbV1>().as_ref() }?;
            (ib.kind == abi::NET_EVENT_TRANSFER).then(|| Transfer {
                transport: Transport::Ib,
                direction: Direction::Unknown,
                conn: unsigned(ib.qp.qp_num).into(),
                msg: ib.qp.wr_id,
                bytes: ib.qp.length as u64,
                op: None,
            })
        }
        abi::NET_SOCKET_V1 => {
            // SAFETY: the id says what the data is.
            let socket = unsafe { event.data.cast::<abi::NetSocketV1>().as_ref() }?;
            (socket.kind == abi::NET_EVENT_TRANSFER).then(|| Transfer {
                transport: Transport::Socket,
                direction: direction(socket.sock.op == 0),
                conn: unsigned(socket.sock.fd).into(),
                msg: 0,
                bytes: socket.sock.length as u64,
                op: None,
            })
        }
        _ => None,
    }
}

fn direction(is_send: bool) -> Direction {
    if is_send {
        Direction::Send
    } else {
        Direction::Recv
    }
}

fn unsigned(number: c_int) -> u32 {
    number.try_into().unwrap_or(0)
}

unsafe fn bytes<'a>(string: *const c_char) -> &'a [u8] {
    if string.is_null() {
        return &[];
    }
    // SAFETY: it is a C string that outlives the call.
    unsafe { CStr::from_ptr(string) }.to_bytes()
}

unsafe fn text<'a>(string: *const c_char) -> &'a str {
    // SAFETY: it is null or a C string that outlives the call.
    str::from_utf8(unsafe { bytes(string) }).unwrap_or_default()
}
