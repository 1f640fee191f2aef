//! The worker that tests this host's NICs with their partners, all at once.
//!
//! Each direction of each trial has a new thread, and therefore an engine and a link of its own. So
//! one trial cannot spoil the next, and a host must accept a connection as well as make one.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fabtrace_driver::{Handle, Net, Plugin, workers};
use fabtrace_ofi::Survey;
use fabtrace_settings::Loaded;

use super::door::Doors;
use super::exchange::{End, Exchange};
use super::quote;
use crate::messages::{ByNic, Invitation, Nic, Order, Partner, Reply, Seen};
use crate::rounds::{Cause, Failure};

/// How long the second direction waits for the first to end.
const TURN_LIMIT: Duration = Duration::from_millis(600);

/// Takes the NICs from the parent and answers once it is ready. Then it carries out orders.
pub(super) fn serve(plugin: &Plugin) -> Result<()> {
    let net = plugin.init(0).map_err(|error| quote(&error));
    let survey = Survey::take(&Loaded::from_env().settings);
    let Some(nics) = workers::read_unless_dismissed::<Vec<Nic>>()? else {
        return Ok(());
    };
    let mut prober = match net.and_then(|net| Prober::new(net, &survey, &nics)) {
        Ok(prober) => prober,
        Err(why) => return Ok(workers::write(&Reply::Broken(why))?),
    };
    workers::write(&Reply::Listening(ByNic::new()))?;
    while let Some(order) = workers::read_unless_dismissed()? {
        workers::write(&match order {
            Order::Listen(nics) => Reply::Listening(prober.listen(&nics)?),
            Order::Test { partners, limit } => Reply::Tested(prober.test(partners, limit)?),
        })?;
    }
    Ok(())
}

struct Prober {
    net: Net,
    /// The device and the door of each NIC.
    nics: Vec<(c_int, Option<SocketAddr>)>,
    _doors: Doors,
    /// The receiving and the sending side of each NIC in this round.
    sides: ByNic<(Side<u64>, Side<()>)>,
}

impl Prober {
    fn new(net: Net, survey: &Survey, nics: &[Nic]) -> Result<Self, String> {
        let mut doors = Doors::default();
        let find = |Nic { name, .. }: &Nic| {
            let mut devices = (0..).zip(survey.devices.iter().map(|placed| &placed.device));
            let (index, device) = (devices.find(|(_, device)| device.rails[0].name == *name))
                .ok_or_else(|| format!("{name} has gone"))?;
            Ok((index, doors.at(device.lifeline_ip)))
        };
        Ok(Self {
            net,
            nics: nics.iter().map(find).collect::<Result<_, String>>()?,
            _doors: doors,
            sides: ByNic::new(),
        })
    }

    fn listen(&mut self, nics: &[usize]) -> Result<ByNic<Result<Invitation, Failure>>> {
        self.sides.clear();
        for &nic in nics {
            let (device, _) = *self.nics.get(nic).context("there is no such NIC")?;
            let sides = (
                Side::start(&self.net, device)?,
                Side::start(&self.net, device)?,
            );
            self.sides.insert(nic, sides);
        }
        let invite = |(&nic, (receiving, sending)): (&usize, &(Side<_>, Side<_>))| {
            let invitation =
                (sending.listening.recv()?.and(receiving.listening.recv()?)).map(|handle| {
                    Invitation {
                        handle: handle.map(|byte| format!("{byte:02x}")).concat(),
                        door: self.nics[nic].1,
                    }
                });
            Ok((nic, invitation))
        };
        self.sides.iter().map(invite).collect()
    }

    fn test(&self, partners: ByNic<Partner>, limit: Duration) -> Result<ByNic<Seen>> {
        let deadline = Instant::now() + limit;
        let mut under_way = Vec::new();
        for (nic, partner) in partners {
            let (receiving, sending) = self.sides.get(&nic).context("the NIC is not ready")?;
            let Invitation { handle, door } = partner.invitation;
            let handle = parse_handle(&handle).context("a handle is malformed")?;
            // Nothing is sent here: the turn passes when the sending side drops its end.
            let (sending_ends, turn) = mpsc::channel::<()>();
            sending.assign(move |end, kept| {
                let _sending_ends = sending_ends;
                kept.insert(end.dial(handle, door, deadline)?).serve()
            });
            receiving.assign(move |end, kept| {
                let exchange = kept.insert(end.answer(deadline)?);
                if partner.goes_first {
                    let _ = turn.recv_timeout(TURN_LIMIT.min(limit / 4));
                }
                exchange.measure()
            });
            under_way.push((nic, receiving, sending));
        }
        let seen = |(nic, receiving, sending): (_, &Side<_>, &Side<_>)| {
            let (received, sent) = (receiving.outcome.recv()?, sending.outcome.recv()?);
            Ok((nic, Seen { received, sent }))
        };
        under_way.into_iter().map(seen).collect()
    }
}

/// What a side does in a trial. It leaves its connections in the second argument.
type Job<T> = Box<dyn FnOnce(End, &mut Option<Exchange>) -> Result<T, Failure> + Send>;

/// The thread of one direction. It keeps its connections until this is dropped, so that the partner
/// sees the fault itself and not our leaving.
struct Side<T> {
    listening: Receiver<Result<Handle, Failure>>,
    job: Sender<Job<T>>,
    outcome: Receiver<Result<T, Failure>>,
}

impl<T: Send + 'static> Side<T> {
    fn start(net: &Net, device: c_int) -> Result<Self> {
        let (announce, listening) = mpsc::channel();
        let (job, jobs) = mpsc::channel::<Job<T>>();
        let (report, outcome) = mpsc::channel();
        let net = net.clone();
        thread::Builder::new().spawn(move || {
            let end = End::open(net, device).map_err(|error| Failure {
                cause: Cause::Resources,
                quote: Some(quote(&error)),
            });
            let _ = announce.send(end.as_ref().map(End::handle).map_err(Failure::clone));
            if let (Ok(end), Ok(job)) = (end, jobs.recv()) {
                let mut kept = None;
                let _ = report.send(job(end, &mut kept));
                let _ = jobs.recv();
            }
        })?;
        Ok(Self {
            listening,
            job,
            outcome,
        })
    }

    fn assign<F>(&self, job: F)
    where
        F: FnOnce(End, &mut Option<Exchange>) -> Result<T, Failure> + Send + 'static,
    {
        // If the thread has gone, waiting for its outcome says so.
        let _ = self.job.send(Box::new(job));
    }
}

fn parse_handle(hex: &str) -> Option<Handle> {
    let byte = |at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok();
    let bytes: Option<Vec<u8>> = (0..hex.len()).step_by(2).map(byte).collect();
    bytes?.try_into().ok()
}
