//! libfabric with no protocol, as the floor: sends for small messages, writes for the others.
//!
//! Where a write carries no immediate data, a packet follows it once it has landed.

use anyhow::{Context, Result, bail};
use fabtrace_driver::Memory;
use fabtrace_fabric::{
    Access, Buffer, Completion, Fabric, Location, Packet, Refusal, RegionId, Remote, Route, Write,
};
use fabtrace_settings::Loaded;

use crate::pipe::Pipe;
use crate::worker::{Trial, spin};

/// The largest message that is sent and not written. Every fabric can send this much.
const PACKET: usize = 1024;
/// Packets in each direction.
const PACKETS: usize = 64;
const SEND: u64 = 0;
const RECEIVE: u64 = 1;
/// A write that a packet must follow.
const SILENT_WRITE: u64 = 2;

pub(crate) struct RawPipe {
    // Declared first, so that it is closed before its memory is freed.
    fabric: Box<dyn Fabric>,
    route: Route,
    source: (Buffer, RegionId),
    target: Remote,
    free: Vec<Packet>,
    to_post: Vec<Packet>,
    completions: Vec<Completion>,
    has_immediates: bool,
    open_sends: usize,
    /// How many writes have landed and await their packet.
    unannounced: usize,
    arrived: usize,
    _memory: [Memory; 2],
}

impl RawPipe {
    pub(crate) fn open(trial: &Trial, size: usize) -> Result<Self> {
        let mut memory = [Memory::new(size)?, Memory::new(size)?];
        let [source, target] = memory.each_mut().map(|memory| {
            let bytes = memory.bytes_mut();
            bytes.fill(1);
            // SAFETY: the memory outlives the fabric, and only the fabric touches it from here on.
            unsafe { Buffer::new(bytes.as_mut_ptr(), size, Location::Host) }
        });
        let mut fabric = fabtrace_ofi::discover(&Loaded::from_env().settings)?.open(0, None)?;
        let caps = fabric.caps();
        let port = fabric.open_port()?;
        let source = (source, fabric.register(source, Access::Source, None)?);
        let region = fabric.register(target, Access::Target, None)?;

        let Remote { address, key } = fabric.prepare_target(region, 0, target.address());
        let (endpoint, address, key) =
            trial.swap(&(fabric.address(port, 0).to_vec(), address, key))?;
        let mut pipe = Self {
            route: Route {
                port,
                rail: 0,
                peer: fabric.add_peer(port, 0, &endpoint)?,
            },
            source,
            target: Remote { address, key },
            free: fabric.packets(PACKETS, PACKET)?,
            to_post: fabric.packets(PACKETS.min(caps.max_posted), PACKET)?,
            completions: Vec::new(),
            has_immediates: caps.immediate,
            open_sends: 0,
            unannounced: 0,
            arrived: 0,
            fabric,
            _memory: memory,
        };
        pipe.poll()?;
        trial.swap(&())?;
        Ok(pipe)
    }

    /// Says whether the fabric took the message.
    fn post(&mut self, size: usize) -> Result<bool> {
        let posted = if size <= PACKET {
            let packet = self
                .free
                .pop()
                .context("the window is wider than the packets")?;
            (self.fabric.post_send(self.route, packet, size, SEND)).map_err(|(refusal, packet)| {
                self.free.push(packet);
                refusal
            })
        } else {
            let ((source, region), target) = (self.source, self.target);
            self.fabric.post_write(
                self.route,
                Write {
                    source,
                    region,
                    target,
                    immediate: self.has_immediates.then_some(0),
                },
                if self.has_immediates {
                    SEND
                } else {
                    SILENT_WRITE
                },
            )
        };
        accepted(posted)
    }

    fn poll(&mut self) -> Result<()> {
        while let Some(packet) = self.to_post.pop() {
            if let Err((refusal, packet)) =
                self.fabric.post_recv(self.route.port, 0, packet, RECEIVE)
            {
                self.to_post.push(packet);
                accepted(Err(refusal))?;
                break;
            }
        }
        self.fabric.poll(&mut self.completions);
        for completion in self.completions.drain(..) {
            match completion {
                Completion::Done {
                    result: Err(error), ..
                }
                | Completion::Stray(error) => bail!(error),
                Completion::Done {
                    token: SEND,
                    packet,
                    ..
                } => {
                    self.open_sends -= 1;
                    self.free.extend(packet);
                }
                Completion::Done {
                    token: SILENT_WRITE,
                    ..
                } => self.unannounced += 1,
                Completion::Done { packet, .. } => {
                    self.arrived += 1;
                    self.to_post.extend(packet);
                }
                Completion::Landed { .. } => self.arrived += 1,
            }
        }
        while self.unannounced > 0 && self.post(1)? {
            self.unannounced -= 1;
        }
        Ok(())
    }

    fn poll_until(&mut self, mut condition: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        spin(|| {
            if condition(self)? {
                Ok(Some(()))
            } else {
                self.poll().map(|()| None)
            }
        })
    }
}

fn accepted(posted: Result<(), Refusal>) -> Result<bool> {
    match posted {
        Ok(()) => Ok(true),
        Err(Refusal::Busy) => Ok(false),
        Err(Refusal::Failed(error)) => bail!(error),
    }
}

impl Pipe for RawPipe {
    fn send(&mut self, size: usize, window: usize) -> Result<()> {
        self.poll_until(|pipe| Ok(pipe.open_sends < window && pipe.post(size)?))?;
        self.open_sends += 1;
        Ok(())
    }

    fn receive(&mut self, _ahead: usize) -> Result<()> {
        self.poll_until(|pipe| Ok(pipe.arrived > 0))?;
        self.arrived -= 1;
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        self.poll_until(|pipe| Ok(pipe.open_sends == 0))
    }
}
