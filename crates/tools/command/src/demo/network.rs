//! A network of the demo's own, in which one rail can be made slow or dead.
//!
//! Each rank gets a network namespace with a TUN interface per rail. A thread of the command is the
//! switch between them, and holds back or drops some packets. That needs no privileges where user
//! namespaces are allowed, no other program, and no `netem` in the kernel. No packet can leave.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{mem, thread};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};

const MTU: usize = 32_000;
/// Where an IPv4 header has its destination.
const DESTINATION: std::ops::Range<usize> = 16..20;
const REFUSED: &str = "a faulty rail needs network namespaces and /dev/net/tun, and this system does \
    not give them to this user. Run it as root, allow unprivileged user namespaces, or try another \
    fault";

/// The packets of one rail of one rank that are held back or dropped.
#[derive(Debug, Clone)]
pub(super) struct Damage {
    pub(super) rank: usize,
    pub(super) rail: usize,
    /// Whether those to the rank are, as well as those from it.
    pub(super) both_ways: bool,
    pub(super) delay: Duration,
    /// Set when they are to be dropped from then on.
    pub(super) is_dead: Arc<AtomicBool>,
}

#[derive(Debug)]
pub(super) struct Network {
    rails: usize,
    /// The switch's side of each interface, by rank and then rail.
    ports: Vec<File>,
}

impl Network {
    /// Must be called before the process has a second thread.
    pub(super) fn new(rails: usize) -> Result<Self> {
        if unshare(UnshareFlags::NEWNET).is_err() {
            enter_user_namespace().context(REFUSED)?;
        }
        let ports = Vec::new();
        Ok(Self { rails, ports })
    }

    /// Moves this thread into the next rank's namespace, so that `command` will start there.
    pub(super) fn add_rank(&mut self, command: &mut Command) -> Result<()> {
        unshare(UnshareFlags::NEWNET).context(REFUSED)?;
        let rank = self.ports.len() / self.rails;
        let names: Vec<String> = (0..self.rails).map(|rail| format!("net{rail}")).collect();
        for (rail, name) in names.iter().enumerate() {
            let port = add_interface(name, address(rank, rail)).context(REFUSED)?;
            self.ports.push(port);
        }
        let names = names.join(",");
        command
            .env("FI_TCP_IFACE", &names)
            .env("FI_NET_IFACE", &names);
        Ok(())
    }

    /// Forwards packets for as long as the process lives.
    pub(super) fn start_switch(self, damage: Damage) -> io::Result<()> {
        let switch = move || {
            if let Err(error) = self.switch(&damage) {
                let _ = writeln!(io::stderr(), "fabtrace: the demo's switch failed: {error}");
            }
        };
        thread::Builder::new().spawn(switch).map(drop)
    }

    fn switch(&self, damage: &Damage) -> io::Result<()> {
        let bad = damage.rank * self.rails + damage.rail;
        let mut held = VecDeque::<(Instant, usize, Vec<u8>)>::new();
        let mut buffer = vec![0; MTU];
        let watch = |port| PollFd::new(port, PollFlags::IN);
        let mut watched: Vec<PollFd<'_>> = self.ports.iter().map(watch).collect();
        loop {
            let rest = held
                .front()
                .map(|(due, ..)| due.saturating_duration_since(Instant::now()));
            let rest = rest.and_then(|rest| Timespec::try_from(rest).ok());
            rustix::io::retry_on_intr(|| poll(&mut watched, rest.as_ref()))?;
            for from in (0..watched.len()).filter(|&at| !watched[at].revents().is_empty()) {
                let size = (&self.ports[from]).read(&mut buffer)?;
                match self.route(&buffer[..size]) {
                    Some(to) if from == bad || (damage.both_ways && to == bad) => {
                        let packet = (Instant::now() + damage.delay, to, buffer[..size].to_vec());
                        held.extend((!damage.is_dead.load(Relaxed)).then_some(packet));
                    }
                    Some(to) => (&self.ports[to]).write_all(&buffer[..size])?,
                    None => {}
                }
            }
            while let Some((_, to, packet)) = held.pop_front_if(|(due, ..)| *due <= Instant::now())
            {
                (&self.ports[to]).write_all(&packet)?;
            }
        }
    }

    fn route(&self, packet: &[u8]) -> Option<usize> {
        let destination = packet.get(DESTINATION).filter(|_| packet[0] >> 4 == 4)?;
        (0..self.ports.len())
            .find(|port| address(port / self.rails, port % self.rails).octets() == destination)
    }
}

/// Each rail is a subnet.
fn address(rank: usize, rail: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, rail as u8, rank as u8 + 1)
}

fn unshare(what: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsound, and no caller asks for that.
    Ok(unsafe { unshare_unsafe(what) }?)
}

/// Gains the right to make networks, and stays the same user.
fn enter_user_namespace() -> io::Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

/// Makes a TUN interface in this thread's namespace, and returns its other side.
fn add_interface(name: &str, ip: Ipv4Addr) -> io::Result<File> {
    let port = File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")?;
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
    configure(&port, libc::TUNSETIFF, name, |request| {
        request.ifr_ifru.ifru_flags = flags
    })?;
    let netmask = Ipv4Addr::new(255, 255, 255, 0);
    for (what, ip) in [(libc::SIOCSIFADDR, ip), (libc::SIOCSIFNETMASK, netmask)] {
        let mut sa_data = [0; 14];
        // The port comes first.
        sa_data[2..6].copy_from_slice(&ip.octets().map(|octet| octet as libc::c_char));
        let sa_family = libc::AF_INET as libc::sa_family_t;
        configure(&socket, what, name, |request| {
            request.ifr_ifru.ifru_addr = libc::sockaddr { sa_family, sa_data };
        })?;
    }
    configure(&socket, libc::SIOCSIFMTU, name, |request| {
        request.ifr_ifru.ifru_mtu = MTU as libc::c_int
    })?;
    let up = libc::IFF_UP as libc::c_short;
    configure(&socket, libc::SIOCSIFFLAGS, name, |request| {
        request.ifr_ifru.ifru_flags = up
    })?;
    Ok(port)
}

/// Makes one of the `ioctl` calls that take an `ifreq`.
fn configure(
    through: &impl AsFd,
    what: libc::Ioctl,
    name: &str,
    fill: impl FnOnce(&mut libc::ifreq),
) -> io::Result<()> {
    // SAFETY: an `ifreq` is integers and a pointer, for which zero is valid.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    for (to, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *to = byte as libc::c_char;
    }
    fill(&mut request);
    // SAFETY: each request made here reads and writes one `ifreq`, and follows no pointer in it.
    match unsafe { libc::ioctl(through.as_fd().as_raw_fd(), what, &raw mut request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
