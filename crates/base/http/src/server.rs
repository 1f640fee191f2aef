//! A read-only server. Each connection carries one request.
//!
//! A client first *waits*, until it has sent a request that we accept, and is then *admitted*. The two
//! have separate bounds, so that strangers who connect and say nothing crowd out only each other.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use crate::{Identity, Token};

/// How long a client may wait, and how long it may then take to read its reply.
const TO_ASK: Duration = Duration::from_secs(5);
const TO_READ: Duration = Duration::from_secs(20);
const MAX_WAITING: usize = 64;
const MAX_ADMITTED: usize = 32;
const MAX_REQUEST_BYTES: usize = 8 << 10;
/// The replies that are under way take at most so many units of so many bytes, beyond the first unit
/// of each.
const MEMORY: (usize, usize) = (256, 64 << 10);
/// The pause after a failure that may last, such as a lack of descriptors.
const BACK_OFF: Duration = Duration::from_millis(100);

/// A socket that listens.
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    /// What every request must show.
    pub token: Option<Token>,
    /// With one, it speaks TLS alone.
    pub identity: Option<Identity>,
}

/// A `GET` that was admitted.
#[derive(Debug)]
pub struct Request(hyper::Uri);

/// What to answer.
#[derive(Debug)]
pub struct Reply(Response<Full<Bytes>>, usize);

/// What all connections share.
struct Shared<H> {
    handler: H,
    token: Option<Token>,
    identity: Option<Identity>,
    seats: Arc<Semaphore>,
    memory: Arc<Semaphore>,
}

/// Ends when the client has waited too long, or must make room.
type Dismissal = oneshot::Receiver<Infallible>;

impl Request {
    /// Its path.
    pub fn path(&self) -> &str {
        self.0.path()
    }

    /// The value of a parameter of its query.
    pub fn parameter(&self, name: &str) -> Option<String> {
        let mut pairs = form_urlencoded::parse(self.0.query()?.as_bytes());
        pairs.find_map(|(key, value)| (key == name).then(|| value.into_owned()))
    }
}

impl Reply {
    /// A page.
    pub fn page(content_type: &'static str, body: Vec<u8>) -> Self {
        let size = body.len();
        let mut response = Response::new(Full::from(body));
        (response.headers_mut()).insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        Self(response, size)
    }

    /// A line that says why there is none.
    pub fn refusal(status: StatusCode, why: &str) -> Self {
        let mut reply = Self::page("text/plain; charset=utf-8", format!("{why}\n").into_bytes());
        *reply.0.status_mut() = status;
        if status == StatusCode::UNAUTHORIZED {
            (reply.0.headers_mut()).insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        reply
    }
}

impl Server {
    /// Listens, open to all. It starts no thread.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let explain = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot listen on {address}: {error}"))
        };
        let listener = TcpListener::bind(address).map_err(explain)?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            token: None,
            identity: None,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves on this thread for ever.
    pub fn run<H, F>(self, handler: H) -> io::Result<Infallible>
    where
        H: Fn(Request) -> F + Send + Sync + 'static,
        F: Future<Output = Reply> + Send + 'static,
    {
        let shared = Arc::new(Shared {
            handler,
            token: self.token,
            identity: self.identity,
            seats: Arc::new(Semaphore::new(MAX_ADMITTED)),
            memory: Arc::new(Semaphore::new(MEMORY.0)),
        });
        crate::runtime()?.block_on(async {
            let listener = tokio::net::TcpListener::from_std(self.listener)?;
            let mut waiting = VecDeque::<oneshot::Sender<Infallible>>::new();
            loop {
                let Ok((stream, _)) = listener.accept().await else {
                    sleep(BACK_OFF).await;
                    continue;
                };
                waiting.retain(|client| !client.is_closed());
                if waiting.len() == MAX_WAITING {
                    waiting.pop_front();
                }
                let (place, dismissal) = oneshot::channel();
                waiting.push_back(place);
                tokio::spawn(Arc::clone(&shared).greet(stream, dismissal));
                // A client whose request has come is admitted before others can push it out.
                tokio::task::yield_now().await;
            }
        })
    }
}

impl<H: Fn(Request) -> F, F: Future<Output = Reply>> Shared<H> {
    async fn greet(self: Arc<Self>, stream: TcpStream, dismissal: Dismissal) {
        let _ = stream.set_nodelay(true);
        let mut dismissal = Box::pin(async { timeout(TO_ASK, dismissal).await.is_ok() });
        match &self.identity {
            None => self.serve(stream, dismissal).await,
            Some(identity) => tokio::select! {
                _ = &mut dismissal => {}
                stream = identity.acceptor().accept(stream) => if let Ok(stream) = stream {
                    self.serve(stream, dismissal).await;
                }
            },
        }
    }

    /// `dismissal` gives whether the client must make room, as against having been too slow.
    async fn serve(
        &self,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
        dismissal: impl Future<Output = bool>,
    ) {
        let (admitted, held) = (
            tokio::sync::Notify::new(),
            [OnceLock::new(), OnceLock::new()],
        );
        let service = service_fn(|request| async {
            let reply = self.answer(request, &admitted, &held).await;
            Ok::<_, Infallible>(reply.unwrap_or_else(|refusal| refusal).0)
        });
        let is_crowded = {
            let mut builder = http1::Builder::new();
            builder
                .keep_alive(false)
                .half_close(true)
                .max_buf_size(MAX_REQUEST_BYTES);
            let mut connection = pin!(builder.serve_connection(TokioIo::new(&mut stream), service));
            let dismissed = tokio::select! {
                biased;
                _ = &mut connection => return,
                () = admitted.notified() => None,
                is_crowded = dismissal => Some(is_crowded),
            };
            match dismissed {
                Some(is_crowded) => is_crowded,
                None => return drop(timeout(TO_READ, connection).await),
            }
        };
        let (status, why) = match is_crowded {
            true => (
                StatusCode::SERVICE_UNAVAILABLE,
                "too many clients have yet to send a request",
            ),
            false => (
                StatusCode::REQUEST_TIMEOUT,
                "a request must arrive within 5 s",
            ),
        };
        let farewell = format!("HTTP/1.1 {status}\r\nconnection: close\r\n\r\n{why}\n");
        let leave = async {
            stream.write_all(farewell.as_bytes()).await?;
            stream.shutdown().await
        };
        let _ = timeout(BACK_OFF, leave).await;
    }

    /// `held` takes the seat and the memory, which last as long as the connection.
    async fn answer(
        &self,
        request: hyper::Request<Incoming>,
        admitted: &tokio::sync::Notify,
        held: &[OnceLock<OwnedSemaphorePermit>; 2],
    ) -> Result<Reply, Reply> {
        self.check(&request)?;
        let take = |from: &Arc<Semaphore>, count: usize, slot: &OnceLock<_>| {
            let why = "too many replies are under way; ask again";
            let permit = Arc::clone(from).try_acquire_many_owned(count as u32);
            let permit =
                permit.map_err(|_| Reply::refusal(StatusCode::SERVICE_UNAVAILABLE, why))?;
            slot.get_or_init(|| permit);
            Ok(())
        };
        take(&self.seats, 1, &held[0])?;
        admitted.notify_one();
        let reply = (self.handler)(Request(request.uri().clone())).await;
        take(&self.memory, MEMORY.0.min(reply.1 / MEMORY.1), &held[1])?;
        Ok(reply)
    }

    fn check(&self, request: &hyper::Request<Incoming>) -> Result<(), Reply> {
        let (status, why) = match (&self.token, request.headers().get(AUTHORIZATION)) {
            (Some(_), None) => (
                StatusCode::UNAUTHORIZED,
                "a token is needed; give --token-file",
            ),
            (Some(token), Some(shown)) if !token.admits(shown) => {
                (StatusCode::UNAUTHORIZED, "the token is wrong")
            }
            _ if request.method() != Method::GET => {
                (StatusCode::METHOD_NOT_ALLOWED, "only GET is served")
            }
            _ => return Ok(()),
        };
        Err(Reply::refusal(status, why))
    }
}
