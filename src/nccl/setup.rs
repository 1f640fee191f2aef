//! The entry points for the plugin's life, connections and memory.

use std::ffi::{c_int, c_void};

use fabtrace_fabric::{Buffer, DmaBuf, Location};
use nccl_abi::net::{CommConfig, HANDLE_SIZE, Opaque, PTR_CUDA, PTR_HOST};
use nccl_abi::{Logger, NcclResult, ProfilerCallback};

use super::pointers::{Size, array, opaque, out, out_handle, token};
use super::{alias, guard};
use crate::plugin::{self, Client, Error, Kind, Session};

/// # Safety
///
/// `config` is null or valid.
unsafe fn traffic_class(config: *mut CommConfig) -> Option<u8> {
    // SAFETY: the caller's promise.
    unsafe { config.as_ref() }.and_then(|config| config.traffic_class.try_into().ok())
}

/// Runs an `init`, whose error must be logged before its session lets go of the logger.
fn in_session(
    logger: Option<Logger>,
    init: impl FnOnce(&Session) -> Result<(), Error>,
) -> NcclResult {
    let mut result = NcclResult::SUCCESS;
    let opened = guard(|| {
        let session = Session::open(logger);
        result = guard(|| init(&session));
        Ok(())
    });
    if opened == NcclResult::SUCCESS {
        result
    } else {
        opened
    }
}

pub(super) unsafe extern "C" fn init_v6(logger: Option<Logger>) -> NcclResult {
    // SAFETY: the same contract.
    unsafe { init_v10(logger, None) }
}

pub(super) unsafe extern "C" fn init_v10(
    logger: Option<Logger>,
    profiler: Option<ProfilerCallback>,
) -> NcclResult {
    in_session(logger, |session| {
        plugin::init_for_ever(
            session,
            Client {
                traffic_class: None,
                profiler,
                needs_started_steps: true,
            },
        )
    })
}

pub(super) unsafe extern "C" fn init_v11(
    context: *mut Opaque,
    comm_id: u64,
    config: *mut CommConfig,
    logger: Option<Logger>,
    profiler: Option<ProfilerCallback>,
) -> NcclResult {
    // SAFETY: the same contract.
    let result = unsafe { init_v12(context, comm_id, config, logger, profiler) };
    if result != NcclResult::SUCCESS {
        return result;
    }
    guard(|| {
        alias::install();
        Ok(())
    })
}

pub(super) unsafe extern "C" fn init_v12(
    context: *mut Opaque,
    _comm_id: u64,
    config: *mut CommConfig,
    logger: Option<Logger>,
    profiler: Option<ProfilerCallback>,
) -> NcclResult {
    in_session(logger, |session| {
        // SAFETY: NCCL's contract.
        let (context, traffic_class) =
            unsafe { (out_handle(context, "context")?, traffic_class(config)) };
        *context = opaque(Some(plugin::init(
            session,
            Client {
                traffic_class,
                profiler,
                needs_started_steps: false,
            },
        )?));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn finalize(context: Opaque) -> NcclResult {
    // NCCL also finalizes after an `init` that failed, whose warning must stay the last.
    if context.is_null() {
        return NcclResult::SUCCESS;
    }
    guard(|| plugin::finalize(token(context, Kind::Context)?))
}

fn context_client(context: Opaque) -> Result<Client, Error> {
    plugin::client(Some(token(context, Kind::Context)?))
}

/// # Safety
///
/// NCCL's contract for `listen`.
unsafe fn listen(
    client: impl FnOnce() -> Result<Client, Error>,
    device: c_int,
    handle: *mut c_void,
    listener: *mut Opaque,
) -> NcclResult {
    guard(|| {
        // SAFETY: the caller's promise.
        let (listener, handle) = unsafe {
            (
                out_handle(listener, "listener")?,
                out(handle.cast(), "handle")?,
            )
        };
        let (token, bytes) = plugin::listen(client()?, device.checked("device")?)?;
        handle.write(bytes);
        *listener = opaque(Some(token));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn listen_v6(
    device: c_int,
    handle: *mut c_void,
    listener: *mut Opaque,
) -> NcclResult {
    // SAFETY: the same contract.
    unsafe { listen(|| plugin::client(None), device, handle, listener) }
}

pub(super) unsafe extern "C" fn listen_v11(
    context: Opaque,
    device: c_int,
    handle: *mut c_void,
    listener: *mut Opaque,
) -> NcclResult {
    // SAFETY: the same contract.
    unsafe { listen(|| context_client(context), device, handle, listener) }
}

/// # Safety
///
/// NCCL's contract for `connect`.
unsafe fn connect(
    client: impl FnOnce() -> Result<Client, Error>,
    device: c_int,
    handle: *mut c_void,
    comm: *mut Opaque,
) -> NcclResult {
    guard(|| {
        // SAFETY: the caller's promise.
        let (comm, handle) = unsafe {
            (
                out_handle(comm, "connection")?,
                array::<[u8; HANDLE_SIZE]>(handle.cast(), 1, "handle")?,
            )
        };
        *comm = opaque(plugin::connect(
            client()?,
            device.checked("device")?,
            &handle[0],
        )?);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn connect_v6(
    device: c_int,
    handle: *mut c_void,
    comm: *mut Opaque,
) -> NcclResult {
    // SAFETY: the same contract.
    unsafe { connect(|| plugin::client(None), device, handle, comm) }
}

pub(super) unsafe extern "C" fn connect_v7(
    device: c_int,
    handle: *mut c_void,
    comm: *mut Opaque,
    _offload: *mut Opaque,
) -> NcclResult {
    // SAFETY: the same contract.
    unsafe { connect_v6(device, handle, comm) }
}

pub(super) unsafe extern "C" fn connect_v10(
    device: c_int,
    config: *mut CommConfig,
    handle: *mut c_void,
    comm: *mut Opaque,
    _offload: *mut Opaque,
) -> NcclResult {
    // SAFETY: NCCL's contract.
    let traffic_class = unsafe { traffic_class(config) };
    // SAFETY: the same contract.
    unsafe {
        connect(
            || {
                Ok(Client {
                    traffic_class,
                    ..plugin::client(None)?
                })
            },
            device,
            handle,
            comm,
        )
    }
}

pub(super) unsafe extern "C" fn connect_v11(
    context: Opaque,
    device: c_int,
    handle: *mut c_void,
    comm: *mut Opaque,
    _offload: *mut Opaque,
) -> NcclResult {
    // SAFETY: the same contract.
    unsafe { connect(|| context_client(context), device, handle, comm) }
}

pub(super) unsafe extern "C" fn accept_v6(listener: Opaque, comm: *mut Opaque) -> NcclResult {
    guard(|| {
        // SAFETY: NCCL's contract.
        let comm = unsafe { out_handle(comm, "connection") }?;
        *comm = opaque(plugin::accept(token(listener, Kind::Listener)?)?);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn accept_v7(
    listener: Opaque,
    comm: *mut Opaque,
    _offload: *mut Opaque,
) -> NcclResult {
    // SAFETY: the same contract.
    unsafe { accept_v6(listener, comm) }
}

pub(super) unsafe extern "C" fn close_listen(listener: Opaque) -> NcclResult {
    guard(|| plugin::close_listener(token(listener, Kind::Listener)?))
}

pub(super) unsafe extern "C" fn close_comm(comm: Opaque) -> NcclResult {
    guard(|| plugin::close(token(comm, Kind::Connection)?))
}

/// # Safety
///
/// NCCL's contract for `regMr`: it lends the memory until it deregisters it.
unsafe fn register(
    comm: Opaque,
    (data, size, kind): (*mut c_void, usize, c_int),
    dmabuf: Option<DmaBuf>,
    region: *mut Opaque,
) -> Result<(), Error> {
    // SAFETY: the caller's promise.
    let region = unsafe { out_handle(region, "memory handle") }?;
    let location = match kind {
        PTR_HOST => Location::Host,
        PTR_CUDA => Location::Cuda,
        _ => {
            return Err(Error::invalid(format_args!(
                "{kind} is no known kind of memory"
            )));
        }
    };
    if size > 0 && (data.is_null() || data.addr().checked_add(size).is_none()) {
        return Err(Error::invalid(format_args!(
            "there cannot be {size} bytes at {data:?}"
        )));
    }
    // SAFETY: the range does not wrap, and the rest is the caller's promise.
    let buffer = unsafe { Buffer::new(data.cast(), size, location) };
    *region = opaque(Some(plugin::register(
        token(comm, Kind::Connection)?,
        buffer,
        dmabuf,
    )?));
    Ok(())
}

pub(super) unsafe extern "C" fn reg_mr<S: Size>(
    comm: Opaque,
    data: *mut c_void,
    size: S,
    kind: c_int,
    region: *mut Opaque,
) -> NcclResult {
    // SAFETY: the same contract.
    guard(|| unsafe { register(comm, (data, size.checked("size")?, kind), None, region) })
}

pub(super) unsafe extern "C" fn reg_mr_dma_buf(
    comm: Opaque,
    data: *mut c_void,
    size: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    region: *mut Opaque,
) -> NcclResult {
    // NCCL's own transport takes -1 to mean "by address".
    let dmabuf = (fd >= 0).then_some(DmaBuf { fd, offset });
    // SAFETY: the same contract.
    guard(|| unsafe { register(comm, (data, size, kind), dmabuf, region) })
}

pub(super) unsafe extern "C" fn dereg_mr(comm: Opaque, region: Opaque) -> NcclResult {
    guard(|| {
        let conn = token(comm, Kind::Connection)?;
        // NCCL deregisters all of a connection's buffers, including those it never registered.
        if region.is_null() {
            Ok(())
        } else {
            plugin::deregister(conn, token(region, Kind::Registration)?)
        }
    })
}
