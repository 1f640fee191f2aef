//! Registering the application's memory, and checking buffers against it.

use fabtrace_fabric::{Access, Buffer, DmaBuf, Location};
use fabtrace_sink::event::{Deregister, Direction, Memory, Register};

use super::{Engine, Post};
use crate::regions::Hold;
use crate::transfer::{Lent, Status};
use crate::{Error, Key};

#[derive(Debug)]
pub(super) struct Registration {
    pub(super) conn: Key,
    buffer: Buffer,
    /// `None` for an empty buffer.
    hold: Option<Hold>,
}

fn memory(buffer: Buffer) -> Memory {
    match buffer.location() {
        Location::Host => Memory::Host,
        Location::Cuda => Memory::Cuda,
    }
}

#[cold]
fn outside(post: &Post, whole: &Buffer) -> Error {
    Error::invalid(format_args!(
        "the {} bytes at {:#x} are not within their registration of {} bytes at {:#x}",
        post.len,
        post.address,
        whole.len(),
        whole.address()
    ))
}

impl Engine {
    /// Lets a connection use `buffer`. Only a receiving end opens it to remote writes.
    pub fn register(
        &mut self,
        conn: Key,
        buffer: Buffer,
        dmabuf: Option<DmaBuf>,
    ) -> Result<Key, Error> {
        let access = match self.any_conn(conn)?.direction {
            Direction::Send => Access::Source,
            _ => Access::Target,
        };
        let acquired = (!buffer.is_empty())
            .then(|| {
                self.regions
                    .acquire(self.links.fabric(), buffer, access, dmabuf)
            })
            .transpose()?;
        let (dev, cached) = (self.dev(), acquired.is_some_and(|(_, cached)| cached));
        self.events.advance();
        self.events.emit(|| Register {
            dev,
            bytes: buffer.len() as u64,
            memory: memory(buffer),
            cached,
        });
        self.conns[conn].registrations += 1;
        Ok(self.registrations.insert(Registration {
            conn,
            buffer,
            hold: acquired.map(|(hold, _)| hold),
        }))
    }

    /// Ends a registration. Nothing touches its memory afterwards.
    pub fn deregister(&mut self, conn: Key, registration: Key) -> Result<(), Error> {
        if self.withdraw(conn, Some(registration))? {
            self.force_close_port(conn);
        }
        self.release_registration(registration);
        Ok(())
    }

    pub(super) fn release_registration(&mut self, key: Key) {
        let Some(Registration { conn, buffer, hold }) = self.registrations.remove(key) else {
            return;
        };
        self.conns[conn].registrations -= 1;
        if let Some(hold) = hold {
            self.regions.release(self.links.fabric(), hold);
        }
        let dev = self.dev();
        self.events.advance();
        self.events.emit(|| Deregister {
            dev,
            bytes: buffer.len() as u64,
            memory: memory(buffer),
        });
    }

    #[inline]
    pub(super) fn registration(&self, conn: Key, key: Key) -> Result<&Registration, Error> {
        let found = self
            .registrations
            .get(key)
            .filter(|registration| registration.conn == conn);
        found.ok_or_else(|| {
            Error::invalid("the memory handle is not an open one of this connection")
        })
    }

    /// Whether an unfinished request uses a registration.
    pub(super) fn is_in_use(&self, key: Key) -> bool {
        self.sends.iter().any(|(_, send)| send.transfer.uses(key))
            || self.recvs.iter().any(|(_, recv)| recv.transfer.uses(key))
            || (self.flushes.iter())
                .any(|(_, flush)| flush.status == Status::Open && flush.registration == key)
    }

    /// The memory of a post, if its registration covers it.
    #[inline(always)]
    pub(super) fn lend(&self, conn: Key, post: &Post) -> Result<Lent, Error> {
        if post.len == 0 {
            return Ok(Lent {
                buffer: Buffer::EMPTY,
                source: None,
            });
        }
        let key = post
            .registration
            .ok_or_else(|| Error::invalid("a buffer has no memory handle"))?;
        let Registration {
            buffer: whole,
            hold,
            ..
        } = self.registration(conn, key)?;
        match (whole.part(post.address, post.len), hold) {
            (Some(buffer), Some(hold)) => Ok(Lent {
                buffer,
                source: Some((key, hold.region)),
            }),
            _ => Err(outside(post, whole)),
        }
    }
}
