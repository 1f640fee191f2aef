//! Messages each way between two workers, and a plugin as such a pipe.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use fabtrace_driver::{Buffer, Receiver, Request, Sender};

use crate::worker::spin;

/// Both directions between two workers. Each uses one buffer over and over.
pub(crate) trait Pipe {
    /// Starts sending `size` bytes, once fewer than `window` sends are open.
    fn send(&mut self, size: usize, window: usize) -> Result<()>;

    /// Waits for a message, with receives posted for it and for up to `ahead - 1` more.
    fn receive(&mut self, ahead: usize) -> Result<()>;

    /// Waits until no send is open.
    fn drain(&mut self) -> Result<()>;
}

pub(crate) struct PluginPipe {
    sends: VecDeque<Request>,
    receives: VecDeque<Request>,
    from: Buffer,
    into: Buffer,
    sender: Sender,
    receiver: Receiver,
}

impl PluginPipe {
    pub(crate) fn new(sender: Sender, receiver: Receiver, size: usize) -> Result<Self> {
        let (mut from, into) = (sender.buffer(size)?, receiver.buffer(size)?);
        from.bytes_mut().fill(1);
        Ok(Self {
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            from,
            into,
            sender,
            receiver,
        })
    }

    /// Passes one message each way, while the other side does the same.
    pub(crate) fn send_and_receive(&mut self) -> Result<()> {
        // Some plugins take no send until its receive is posted.
        self.post_receive()?;
        self.send(self.from.size(), 1)?;
        self.receive(1)?;
        self.drain()
    }

    /// Calls `test` once, on a receive that the other side does not answer yet.
    #[inline]
    pub(crate) fn test_unanswered(&mut self) -> Result<()> {
        self.post_receive()?;
        ensure!(
            !reap(&mut self.receives)?,
            "a message arrived that was never sent"
        );
        Ok(())
    }

    #[inline]
    fn post_receive(&mut self) -> Result<()> {
        if self.receives.is_empty() {
            let request = spin(|| Ok(self.receiver.irecv(&[self.into.all()])?))?;
            self.receives.push_back(request);
        }
        Ok(())
    }
}

/// Tests the oldest request only, as NCCL does, and says whether it was done.
#[inline]
fn reap(open: &mut VecDeque<Request>) -> Result<bool> {
    let done = open.front_mut().map_or(Ok(false), Request::test)?;
    if done {
        open.pop_front();
    }
    Ok(done)
}

impl Pipe for PluginPipe {
    #[inline]
    fn send(&mut self, size: usize, window: usize) -> Result<()> {
        spin(|| {
            if self.sends.len() < window
                && let Some(request) = self.sender.isend(self.from.part(0..size))?
            {
                self.sends.push_back(request);
                return Ok(Some(()));
            }
            // Taking every send that is done lets the next ones be posted together, as in NCCL.
            while reap(&mut self.sends)? {}
            Ok(None)
        })
    }

    #[inline]
    fn receive(&mut self, ahead: usize) -> Result<()> {
        spin(|| {
            while self.receives.len() < ahead
                && let Some(request) = self.receiver.irecv(&[self.into.all()])?
            {
                self.receives.push_back(request);
            }
            reap(&mut self.sends)?;
            Ok(reap(&mut self.receives)?.then_some(()))
        })
    }

    fn drain(&mut self) -> Result<()> {
        while !self.sends.is_empty() {
            spin(|| Ok(reap(&mut self.sends)?.then_some(())))?;
        }
        Ok(())
    }
}
