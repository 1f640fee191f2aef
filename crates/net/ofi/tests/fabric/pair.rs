//! Two fabrics on one thread, with a route each way on every rail.

use std::time::Instant;

use fabtrace_fabric::{
    Access, Buffer, Completion, Fabric, Location, Network, Packet, PortId, Refusal, RegionId,
    Remote, Route, Token, Write,
};

pub(crate) struct End {
    pub(crate) fabric: Box<dyn Fabric>,
    pub(crate) port: PortId,
    pub(crate) routes: Vec<Route>,
    pub(crate) seen: Vec<Completion>,
}

impl End {
    fn open(network: &mut dyn Network) -> Self {
        let mut fabric = network.open(0, None).unwrap();
        let port = fabric.open_port().unwrap();
        Self {
            fabric,
            port,
            routes: Vec::new(),
            seen: Vec::new(),
        }
    }

    pub(crate) fn route(&mut self, rail: u8, address: &[u8]) -> Route {
        let peer = self.fabric.add_peer(self.port, rail, address).unwrap();
        Route {
            port: self.port,
            rail,
            peer,
        }
    }

    /// Registers memory that is never freed, filled with `byte`.
    pub(crate) fn lend(&mut self, len: usize, byte: u8, access: Access) -> (Buffer, RegionId) {
        let memory = vec![byte; len].leak();
        // SAFETY: the memory is leaked, and only the fabric and `contents` touch it.
        let buffer = unsafe { Buffer::new(memory.as_mut_ptr(), len, Location::Host) };
        (buffer, self.fabric.register(buffer, access, None).unwrap())
    }

    pub(crate) fn packet(&mut self, bytes: &[u8]) -> Packet {
        let mut packet = self.fabric.packets(1, bytes.len()).unwrap().remove(0);
        packet.copy_from_slice(bytes);
        packet
    }

    /// Takes the end of an operation, if it has been seen.
    pub(crate) fn done(
        &mut self,
        wanted: Token,
    ) -> Option<(Option<Packet>, Result<usize, String>)> {
        let is_it = |seen: &_| matches!(seen, Completion::Done { token, .. } if *token == wanted);
        match self.seen.remove(self.seen.iter().position(is_it)?) {
            Completion::Done { packet, result, .. } => {
                Some((packet, result.map_err(|e| e.to_string())))
            }
            _ => unreachable!(),
        }
    }
}

pub(crate) fn contents(buffer: Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    buffer.read(&mut bytes);
    bytes
}

pub(crate) struct Pair {
    pub(crate) a: End,
    pub(crate) b: End,
}

impl Pair {
    pub(crate) fn new(network: &mut dyn Network) -> Self {
        let (mut a, mut b) = (End::open(network), End::open(network));
        for rail in 0..a.fabric.caps().rails {
            let to_b = a.route(rail, &b.fabric.address(b.port, rail));
            let to_a = b.route(rail, &a.fabric.address(a.port, rail));
            a.routes.push(to_b);
            b.routes.push(to_a);
        }
        Self { a, b }
    }

    /// Polls both ends until `step` gives a value.
    #[track_caller]
    pub(crate) fn until<T>(&mut self, mut step: impl FnMut(&mut End, &mut End) -> Option<T>) -> T {
        let deadline = Instant::now() + support::limit();
        loop {
            if let Some(value) = step(&mut self.a, &mut self.b) {
                return value;
            }
            assert!(
                Instant::now() < deadline,
                "stuck: {:?} {:?}",
                self.a.seen,
                self.b.seen
            );
            self.poll();
        }
    }

    pub(crate) fn poll(&mut self) {
        self.a.fabric.poll(&mut self.a.seen);
        self.b.fabric.poll(&mut self.b.seen);
        std::thread::yield_now();
    }

    /// Posts on end `a` through any back-pressure.
    #[track_caller]
    pub(crate) fn post(&mut self, mut post: impl FnMut(&mut dyn Fabric) -> Result<(), Refusal>) {
        let result =
            self.until(|a, _| Some(post(&mut *a.fabric)).filter(|r| *r != Err(Refusal::Busy)));
        result.unwrap();
    }

    /// Starts a write from `a`, with token 1.
    #[track_caller]
    pub(crate) fn write(
        &mut self,
        route: Route,
        (source, region): (Buffer, RegionId),
        target: Remote,
        immediate: Option<u32>,
    ) {
        let write = Write {
            source,
            region,
            target,
            immediate,
        };
        self.post(|fabric| fabric.post_write(route, write, 1));
    }

    /// As [`Self::post`], for an operation that takes a packet of `bytes`.
    #[track_caller]
    pub(crate) fn post_packet(
        &mut self,
        bytes: &[u8],
        post: impl Fn(&mut dyn Fabric, Packet) -> Result<(), (Refusal, Packet)>,
    ) {
        let mut packet = Some(self.a.packet(bytes));
        self.post(|fabric| {
            post(fabric, packet.take().unwrap()).map_err(|(refusal, back)| {
                packet = Some(back);
                refusal
            })
        });
    }

    /// Sends `bytes` from `a` and checks that `b` gets them.
    #[track_caller]
    pub(crate) fn exchange(&mut self, route: Route, bytes: &[u8]) {
        let room = self.b.packet(&vec![0; bytes.len() + 9]);
        self.b
            .fabric
            .post_recv(self.b.port, route.rail, room, 100)
            .unwrap();
        self.post_packet(bytes, |fabric, packet| {
            fabric.post_send(route, packet, bytes.len(), 101)
        });
        let (packet, len) = self.until(|_, b| b.done(100));
        assert_eq!(&packet.unwrap()[..len.unwrap()], bytes);
        let (packet, result) = self.until(|a, _| a.done(101));
        assert!(packet.is_some() && result.is_ok(), "{result:?}");
    }
}
