//! Checked access to what NCCL passes by pointer.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use nccl_abi::net::Opaque;

use crate::plugin::{Error, Kind, Token};

#[cold]
fn null(what: &str) -> Error {
    Error::invalid(format_args!("the pointer to the {what} is null"))
}

/// The place for a result.
///
/// # Safety
///
/// `pointer` is null, or valid for writes during `'a`.
#[inline]
pub(super) unsafe fn out<'a, T>(
    pointer: *mut T,
    what: &str,
) -> Result<&'a mut MaybeUninit<T>, Error> {
    // SAFETY: the caller's promise; `MaybeUninit` asks nothing of the present contents.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| null(what))
}

/// The place for a handle, set to null so that a retry or an error never leaves a stale one.
///
/// # Safety
///
/// As for [`out`].
#[inline]
pub(super) unsafe fn out_handle<'a>(
    pointer: *mut Opaque,
    what: &str,
) -> Result<&'a mut Opaque, Error> {
    // SAFETY: the caller's promise.
    Ok(unsafe { out(pointer, what) }?.write(std::ptr::null_mut()))
}

/// An array.
///
/// # Safety
///
/// `pointer` is null, or valid for reading `count` values during `'a`.
#[inline]
pub(super) unsafe fn array<'a, T>(
    pointer: *const T,
    count: usize,
    what: &str,
) -> Result<&'a [T], Error> {
    if pointer.is_null() {
        return Err(null(what));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// The handle that NCCL keeps for a token, or null for "call again".
#[inline]
pub(super) fn opaque(token: Option<Token>) -> Opaque {
    std::ptr::without_provenance_mut(token.map_or(0, Token::bits))
}

/// The token in a handle, which is never followed as a pointer.
#[inline]
pub(super) fn token(handle: Opaque, kind: Kind) -> Result<Token, Error> {
    Token::from_bits(handle.addr(), kind)
}

/// The integer type of sizes, which older versions have as `int`.
pub(super) trait Size: Copy {
    fn checked(self, what: &str) -> Result<usize, Error>;
}

impl Size for usize {
    #[inline]
    fn checked(self, _: &str) -> Result<usize, Error> {
        Ok(self)
    }
}

impl Size for c_int {
    #[inline]
    fn checked(self, what: &str) -> Result<usize, Error> {
        usize::try_from(self)
            .map_err(|_| Error::invalid(format_args!("the {what} is negative: {self}")))
    }
}
