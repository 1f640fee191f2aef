//! The entry points of the data path.

use std::ffi::{c_int, c_void};
use std::ptr;

use arrayvec::ArrayVec;
use fabtrace_profiler::join::Request;
use fabtrace_transport::{Key, MAX_GROUP, Post};
use nccl_abi::NcclResult;
use nccl_abi::net::{OPTIONAL_RECV_COMPLETION, Opaque};

use super::pointers::{Size, array, opaque, out, out_handle, token};
use super::{guard, join};
use crate::plugin::{Error, Kind, Token};

/// A connection's registration. An empty buffer may come with none, or with the wrong one.
#[inline]
fn registration(conn: Token, region: Opaque, len: usize) -> Result<Option<Key>, Error> {
    if len == 0 || region.is_null() {
        return Ok(None);
    }
    token(region, Kind::Registration)?
        .key_beside(conn)
        .map(Some)
}

/// Copies the parallel arrays of `irecv` or `iflush`.
///
/// # Safety
///
/// Each array is null or has `count` values. `tags` is `None` where there are none.
#[inline]
unsafe fn gather<S: Size>(
    posts: &mut ArrayVec<Post, MAX_GROUP>,
    conn: Token,
    count: c_int,
    (data, sizes, tags, regions): (*mut *mut c_void, *mut S, Option<*mut c_int>, *mut Opaque),
) -> Result<(), Error> {
    let Some(count) = usize::try_from(count)
        .ok()
        .filter(|count| (1..=MAX_GROUP).contains(count))
    else {
        return Err(Error::invalid(format_args!(
            "a receive takes 1 to {MAX_GROUP} buffers, not {count}"
        )));
    };
    // SAFETY: the caller's promise.
    let (data, sizes, tags, regions) = unsafe {
        (
            array(data, count, "buffers")?,
            array(sizes, count, "sizes")?,
            tags.map(|tags| array(tags, count, "tags")).transpose()?,
            array(regions, count, "memory handles")?,
        )
    };
    for index in 0..count {
        let len = sizes[index].checked("size")?;
        let (tag, registration) = (
            tags.map_or(0, |tags| tags[index]),
            registration(conn, regions[index], len)?,
        );
        posts.push(Post {
            address: data[index].addr(),
            len,
            tag,
            registration,
        });
    }
    Ok(())
}

pub(super) unsafe extern "C" fn isend<S: Size>(
    comm: Opaque,
    data: *mut c_void,
    size: S,
    tag: c_int,
    region: Opaque,
    step: Opaque,
    request: *mut Opaque,
) -> NcclResult {
    guard(|| {
        // SAFETY: NCCL's contract.
        let request = unsafe { out_handle(request, "request") }?;
        let (conn, len) = (token(comm, Kind::Connection)?, size.checked("size")?);
        let post = Post {
            address: data.addr(),
            len,
            tag,
            registration: registration(conn, region, len)?,
        };
        let entry = &mut *conn.enter()?;
        let client = &entry.client;
        let accepted = entry.engine.send(conn.key(), &post, |conn, msg| {
            // SAFETY: the step is this call's, and the client its connection's.
            unsafe {
                join::start(
                    client,
                    step,
                    Request {
                        conn,
                        msg,
                        bytes: len as u64,
                        op: 0,
                        is_send: 1,
                    },
                )
            }
        })?;
        *request = opaque(accepted.map(|accepted| conn.request(accepted)));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn isend_v6<S: Size>(
    comm: Opaque,
    data: *mut c_void,
    size: S,
    tag: c_int,
    region: Opaque,
    request: *mut Opaque,
) -> NcclResult {
    // SAFETY: the same contract.
    unsafe { isend(comm, data, size, tag, region, ptr::null_mut(), request) }
}

/// `OPTIONAL` says whether this version's `*request` is an input too.
pub(super) unsafe extern "C" fn irecv<S: Size, const OPTIONAL: bool>(
    comm: Opaque,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut S,
    tags: *mut c_int,
    regions: *mut Opaque,
    steps: *mut Opaque,
    request: *mut Opaque,
) -> NcclResult {
    guard(|| {
        // SAFETY: NCCL's contract, by which these versions initialise `*request`.
        let optional = OPTIONAL
            && unsafe { request.as_ref() }.is_some_and(|r| r.addr() == OPTIONAL_RECV_COMPLETION);
        // SAFETY: NCCL's contract.
        let request = unsafe { out_handle(request, "request") }?;
        let (conn, mut posts) = (token(comm, Kind::Connection)?, ArrayVec::new());
        // SAFETY: NCCL's contract.
        unsafe { gather(&mut posts, conn, count, (data, sizes, Some(tags), regions)) }?;
        let entry = &mut *conn.enter()?;
        let client = Some(&entry.client).filter(|_| !steps.is_null());
        let accepted = entry
            .engine
            .recv(conn.key(), &posts, optional, |index, conn, msg| {
                let request = Request {
                    conn,
                    msg,
                    bytes: posts[index].len as u64,
                    op: 0,
                    is_send: 0,
                };
                // SAFETY: `steps` has a value for each buffer; the rest is as in `isend`.
                client.map_or_else(Default::default, |client| unsafe {
                    join::start(client, *steps.add(index), request)
                })
            })?;
        *request = opaque(accepted.map(|accepted| conn.request(accepted)));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn irecv_v6<S: Size, const OPTIONAL: bool>(
    comm: Opaque,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut S,
    tags: *mut c_int,
    regions: *mut Opaque,
    request: *mut Opaque,
) -> NcclResult {
    // SAFETY: the same contract.
    unsafe {
        irecv::<S, OPTIONAL>(
            comm,
            count,
            data,
            sizes,
            tags,
            regions,
            ptr::null_mut(),
            request,
        )
    }
}

pub(super) unsafe extern "C" fn iflush(
    comm: Opaque,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut c_int,
    regions: *mut Opaque,
    request: *mut Opaque,
) -> NcclResult {
    guard(|| {
        // SAFETY: NCCL's contract.
        let request = unsafe { out_handle(request, "request") }?;
        let (conn, mut posts) = (token(comm, Kind::Connection)?, ArrayVec::new());
        // SAFETY: NCCL's contract.
        unsafe { gather(&mut posts, conn, count, (data, sizes, None, regions)) }?;
        let accepted = conn.enter()?.engine.flush(conn.key(), &posts)?;
        *request = opaque(accepted.map(|accepted| conn.request(accepted)));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn test(
    request: Opaque,
    done: *mut c_int,
    sizes: *mut c_int,
) -> NcclResult {
    guard(|| {
        // SAFETY: NCCL's contract.
        let done = unsafe { out(done, "result") }?.write(0);
        let (token, request) = Token::request_from_bits(request.addr())?;
        let (entry, mut finished) = (&mut *token.enter()?, ArrayVec::new());
        *done = entry.engine.test(request, &mut finished)?.into();
        for (index, buffer) in finished.iter().enumerate() {
            if !sizes.is_null() {
                // SAFETY: NCCL gives room for a size per buffer of the request.
                unsafe { sizes.add(index).write(buffer.size as c_int) };
            }
            // SAFETY: the engine gives each cookie back once, and its entry's callback is fixed.
            unsafe { join::stop(entry.client.profiler, buffer.cookie) };
        }
        Ok(())
    })
}
