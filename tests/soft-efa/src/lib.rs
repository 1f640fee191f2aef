//! EFA cards in software, under libfabric's real efa provider. They move host memory only.
//!
//! A process with the variables of [`Network::variables`] preloads the C library in `verbs/`, which
//! takes the place of rdma-core. It gets cards of its own, as if it were a host. A thread of the
//! [`Network`] plays them all, and reaches each process's memory through `/proc`. So, as on hardware,
//! a process that is stopped or killed holds no other up, and writes land without the target's help.
//!
//! Like EFA, the cards
//! - deliver work out of order, and a write as pieces in any order;
//! - refuse work when a send queue is full, and fail or retry a send that finds no receive;
//! - check every key, and refuse a write or a read from a peer that has no address handle;
//! - keep trying for [`TIMEOUT`] when a link is [cut](Network::cut). Work may then fail though it
//!   has landed, or land after its queue pair has gone.

mod cards;
mod host;
mod protocol;
mod server;
mod wire;

use std::ffi::OsString;
use std::net::{Ipv6Addr, Shutdown};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, io};

use socket2::{Domain, SockAddr, Socket, Type};
use tempfile::TempDir;

use crate::cards::Cards;
use crate::wire::Wire;

/// How long a card sends again before it fails the work.
pub const TIMEOUT: Duration = Duration::from_secs(2);

/// A kind of card, and how many each process has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Model {
    /// How many each process has.
    pub cards: usize,
    /// The PCI device id.
    pub part: u16,
    /// Whether it can write to a peer's memory. All can read.
    pub writes: bool,
    /// Whether a write with immediate data can do without a receive.
    pub unsolicited: bool,
    /// Whether each aligned 128 bytes of a write land together.
    pub ordered: bool,
    /// The entries of a send queue.
    pub send_depth: u32,
    /// The entries of a receive queue.
    pub receive_depth: u32,
    /// The least time that work takes to arrive.
    pub latency: Duration,
}

impl Model {
    /// Like the cards of an EC2 p5.
    pub const P5: Self = Self {
        cards: 2,
        part: 0xefa1,
        writes: true,
        unsolicited: true,
        ordered: true,
        send_depth: 4096,
        receive_depth: 32768,
        latency: Duration::ZERO,
    };

    /// Like the cards of an EC2 p4d, for which libfabric emulates writes.
    pub const P4D: Self = Self {
        part: 0xefa0,
        writes: false,
        unsolicited: false,
        ordered: false,
        send_depth: 512,
        receive_depth: 2048,
        ..Self::P5
    };

    /// As the library's `struct model`.
    fn words(&self, subnet: u64, host: usize) -> [u64; 9] {
        [
            subnet,
            (host * self.cards) as u64,
            self.cards as u64,
            self.part.into(),
            self.writes.into(),
            self.unsolicited.into(),
            self.ordered.into(),
            self.send_depth.into(),
            self.receive_depth.into(),
        ]
    }
}

/// What a card's link loses. No one is told.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cut {
    /// Everything.
    BothWays,
    /// What comes to the card. Its own work lands, but is not acknowledged.
    Inbound,
}

/// How often the cards have done each thing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Seen {
    /// Work arrived after later work of its queue pair.
    pub reordered: u64,
    /// A send queue refused work.
    pub full_send_queues: u64,
    /// Work found no receive.
    pub missing_receives: u64,
    /// A completion was lost, because its queue was full. That breaks a real card's queue for good.
    pub overruns: u64,
}

/// The cards of any number of processes, and the network between them. They stop when this drops.
#[derive(Debug)]
pub struct Network {
    folder: TempDir,
    listener: Arc<Socket>,
    wire: Arc<Mutex<Wire>>,
    server: Option<JoinHandle<io::Result<()>>>,
}

impl Network {
    /// Compiles the library against the `headers` of rdma-core 53 or later, and starts the cards.
    /// The processes must be descendants of this one, or it may not reach their memory.
    pub fn start(model: Model, headers: &Path) -> io::Result<Self> {
        let folder = TempDir::with_prefix("soft-efa-")?;
        compile(headers, &folder.path().join("library.so"))?;
        lay_out_sysfs(folder.path(), model.cards)?;
        let listener = Arc::new(Socket::new(Domain::UNIX, Type::SEQPACKET, None)?);
        listener.bind(&SockAddr::unix(folder.path().join("socket"))?)?;
        listener.listen(128)?;
        let wire = Arc::new(Mutex::new(Wire::new(Cards::new(model))));
        let shared = (Arc::clone(&listener), Arc::clone(&wire));
        Ok(Self {
            folder,
            listener,
            wire,
            server: Some(thread::spawn(move || server::serve(&shared.0, &shared.1))),
        })
    }

    /// What a process needs in its environment. Its other traffic stays on loopback.
    pub fn variables(&self) -> [(&'static str, OsString); 5] {
        let folder = self.folder.path();
        [
            ("LD_PRELOAD", folder.join("library.so").into()),
            ("SOFT_EFA", folder.into()),
            ("SYSFS_PATH", folder.into()),
            ("FI_PROVIDER", "efa".into()),
            ("NCCL_SOCKET_IFNAME", "lo".into()),
        ]
    }

    /// Breaks the link of one card of the process `pid`.
    pub fn cut(&self, pid: u32, card: usize, cut: Cut) {
        lock(&self.wire).cuts.insert((pid, card), cut);
    }

    /// Undoes [`cut`](Self::cut).
    pub fn mend(&self, pid: u32, card: usize) {
        lock(&self.wire).cuts.remove(&(pid, card));
    }

    /// Takes away the queue pair at which work finds no receive for the `nth` time, as if its
    /// process closed it just then.
    pub fn close_at_missing_receive(&self, nth: u64) {
        lock(&self.wire).fatal_miss = Some(nth);
    }

    /// What has happened so far.
    pub fn seen(&self) -> Seen {
        lock(&self.wire).cards.seen
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = self.listener.shutdown(Shutdown::Both);
        let served = self.server.take().map(JoinHandle::join);
        remove_shared_memory(lock(&self.wire).cards.subnet);
        if !thread::panicking() {
            assert!(matches!(served, Some(Ok(Ok(())))), "the cards: {served:?}");
        }
    }
}

fn lock(wire: &Mutex<Wire>) -> MutexGuard<'_, Wire> {
    wire.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Killed processes leave files of libfabric 1.17's behind, named after their cards' addresses.
fn remove_shared_memory(subnet: u64) {
    for file in fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
        let name = file.file_name();
        let address = name
            .to_str()
            .and_then(|it| it.split('_').next()?.parse().ok());
        if address.is_some_and(|it: Ipv6Addr| it.to_bits() >> 64 == subnet.into()) {
            let _ = fs::remove_file(file.path());
        }
    }
}

fn compile(headers: &Path, library: &Path) -> io::Result<()> {
    let mut cc = Command::new("cc");
    cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/verbs"))
        .args([
            "-shared", "-fPIC", "-Wall", "-Werror", "device.c", "queues.c",
        ])
        .arg("-isystem")
        .arg(headers)
        .arg("-o")
        .arg(library);
    let output = cc.output()?;
    let failure = || io::Error::other(String::from_utf8_lossy(&output.stderr));
    output.status.success().then_some(()).ok_or_else(failure)
}

/// Makes what libfabric reads in sysfs: the kernel's ABI, and each card's PCI address and driver.
fn lay_out_sysfs(root: &Path, cards: usize) -> io::Result<()> {
    fs::create_dir_all(root.join("class/infiniband_verbs"))?;
    fs::write(root.join("class/infiniband_verbs/abi_version"), "6\n")?;
    fs::create_dir_all(root.join("drivers/efa"))?;
    for index in 0..cards {
        let function = root.join(format!("pci/ffff:{index:02x}:00.0"));
        let card = root.join(format!("efa{index}"));
        fs::create_dir_all(&function)?;
        fs::create_dir(&card)?;
        symlink(&function, card.join("device"))?;
        symlink(root.join("drivers/efa"), function.join("driver"))?;
    }
    Ok(())
}
