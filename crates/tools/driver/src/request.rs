//! A send, receive or flush that was accepted.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use nccl_abi::net::Opaque;

use crate::buffer::Region;
use crate::error::check;
use crate::{Part, Result, poll};

/// Most buffers in one grouped receive, which is NCCL's own limit.
pub const MAX_GROUP: usize = 8;

/// An accepted request. It holds its buffers until it is done.
///
/// Dropping it sooner is what NCCL does after an error or an abort: its buffers can then be
/// deregistered and its connection closed, and their memory is kept until then.
#[derive(Debug)]
pub struct Request {
    raw: Opaque,
    /// Empty once it is done.
    regions: ArrayVec<Arc<Region>, MAX_GROUP>,
    sizes: [c_int; MAX_GROUP],
}

impl Request {
    #[inline]
    pub(crate) fn new(raw: Opaque, parts: &[Part<'_>]) -> Option<Self> {
        (!raw.is_null()).then(|| Self {
            raw,
            regions: parts
                .iter()
                .map(|part| Arc::clone(&part.buffer.0))
                .collect(),
            sizes: [-1; MAX_GROUP],
        })
    }

    /// The plugin's handle for the request.
    pub fn as_raw(&self) -> Opaque {
        self.raw
    }

    /// Whether it is done. Calls `test` once, unless it was done before.
    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        let Some(region) = self.regions.first() else {
            return Ok(true);
        };
        let connection = &region.connection;
        let sizes = if connection.is_bootstrap() {
            null_mut()
        } else {
            self.sizes.as_mut_ptr()
        };
        let mut done = 0;
        // SAFETY: the request is open, and `sizes` has room for any group.
        check("test", unsafe {
            (connection.entries().test)(self.raw, &mut done, sizes)
        })?;
        if done != 0 {
            self.regions.clear();
        }
        Ok(done != 0)
    }

    /// Tests until it is done, for at most `limit`.
    pub fn wait(&mut self, limit: Duration) -> Result<()> {
        poll(limit, "a request to complete", || {
            Ok(self.test()?.then_some(()))
        })
    }

    /// The bytes that `test` reported for one buffer of the group.
    ///
    /// # Panics
    /// If it has reported none.
    #[inline]
    pub fn size(&self, index: usize) -> usize {
        usize::try_from(self.sizes[index]).expect("test has reported a size")
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        self.regions.iter().for_each(|region| region.abandon());
    }
}
