//! Fetches one page over one connection.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;
use std::{io, iter};

use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::header::{AUTHORIZATION, HOST};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::rustls::pki_types::ServerName;

use crate::{Authority, Token};

const MAX_REPLY_BYTES: usize = 64 << 20;
/// A host whose kernel answers nothing for this long is gone. That of a busy server still answers.
const HOST_SILENCE: Duration = Duration::from_secs(3);
const KEEPALIVE: Duration = Duration::from_secs(1);
/// How much of a refusal is quoted.
const QUOTED: usize = 200;

/// What a client shows, and whom it trusts.
#[derive(Debug, Clone, Default)]
pub struct Client {
    /// What it shows with every request.
    pub token: Option<Token>,
    /// With one, it speaks TLS alone.
    pub authority: Option<Authority>,
}

/// Why there is no page.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// Nothing listens, or no way leads there.
    #[error("cannot connect to {0}: {1}")]
    Unreachable(SocketAddr, io::Error),
    /// The connection was made, and the exchange was not over in time.
    #[error("{0} did not answer within {1:?}")]
    Late(SocketAddr, Duration),
    /// The connection was made, and then not even the host's kernel answered.
    #[error("its host stopped answering")]
    Vanished,
    /// The handshake failed.
    #[error("TLS failed: {0}")]
    Tls(io::Error),
    /// The server said no.
    #[error("it refused with {0}: {1}")]
    Refused(StatusCode, String),
    /// No reply began.
    #[error("it gave no HTTP reply ({0}); if it uses TLS, give --tls-ca")]
    NoReply(String),
    /// The reply began, and did not end.
    #[error("its reply is cut short")]
    Cut,
    /// The reply is over the limit.
    #[error("its reply is larger than the limit of 64 MiB")]
    TooLarge,
}

impl Client {
    /// Fetches `path` with `query` from `address`, whose certificate must be for `name`.
    pub async fn get(
        &self,
        (name, address): (&str, SocketAddr),
        (path, query): (&str, &[(&str, String)]),
        limit: Duration,
    ) -> Result<Bytes, Failure> {
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(query)
            .finish();
        let mut request = Request::get(format!("{path}?{query}")).header(HOST, address.to_string());
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, token.header());
        }
        let request = request
            .body(Empty::new())
            .expect("a path and an encoded query make a URI");
        let deadline = Instant::now() + limit;
        let stream = timeout(limit.min(HOST_SILENCE), connect(address)).await;
        let stream = stream.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        let stream = stream.map_err(|error| Failure::Unreachable(address, error))?;
        let fetch = async {
            let Some(authority) = &self.authority else {
                return exchange(stream, request).await;
            };
            let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other);
            let stream = authority
                .connector()
                .connect(name.map_err(Failure::Tls)?, stream);
            match stream.await {
                Ok(stream) => exchange(stream, request).await,
                Err(error) if has_vanished(&error) => Err(Failure::Vanished),
                Err(error) => Err(Failure::Tls(error)),
            }
        };
        (timeout_at(deadline, fetch).await).unwrap_or(Err(Failure::Late(address, limit)))
    }
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    let (socket, probes) = (SockRef::from(&stream), TcpKeepalive::new());
    // These only save time, and some sandboxes lack them.
    let _ = socket.set_tcp_nodelay(true);
    let _ = socket.set_tcp_keepalive(&probes.with_time(KEEPALIVE).with_interval(KEEPALIVE));
    let _ = socket.set_tcp_user_timeout(Some(HOST_SILENCE));
    Ok(stream)
}

/// Whether `error` comes of the kernel giving the connection up.
fn has_vanished(error: &(dyn Error + 'static)) -> bool {
    iter::successors(Some(error), |&error| error.source())
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::TimedOut)
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Empty<Bytes>>,
) -> Result<Bytes, Failure> {
    let no_reply = |error: hyper::Error| match has_vanished(&error) {
        true => Failure::Vanished,
        false => Failure::NoReply(error.source().unwrap_or(&error).to_string()),
    };
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream))
        .await
        .map_err(no_reply)?;
    let ask = async move {
        let (head, body) = sender
            .send_request(request)
            .await
            .map_err(no_reply)?
            .into_parts();
        let body = match Limited::new(body, MAX_REPLY_BYTES).collect().await {
            Ok(body) => body.to_bytes(),
            Err(error) if error.is::<LengthLimitError>() => return Err(Failure::TooLarge),
            Err(error) if has_vanished(&*error) => return Err(Failure::Vanished),
            Err(_) => return Err(Failure::Cut),
        };
        if head.status != StatusCode::OK {
            let why = String::from_utf8_lossy(&body[..body.len().min(QUOTED)]);
            return Err(Failure::Refused(head.status, why.trim().to_owned()));
        }
        Ok(body)
    };
    // The connection's own errors reach `ask` too.
    let drive = async {
        let _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        reply = ask => reply,
        never = drive => never,
    }
}
