//! The control socket: turns connections into messages for the loop, within limits of size, time,
//! rate and number.

use std::cell::RefCell;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use api::base::{bad, runtime};
use api::protocol::{Envelope, LONGEST_REQUEST, Reply, Report, Request};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{spawn_local, yield_now};
use tokio::time::timeout;

use super::access::{Peer, Quotas};
use crate::groups::registry::is_owner;
use crate::groups::sessions::Connection;

/// For a connection's first request, for the rest of any once it has begun, and for taking a reply.
const PATIENCE: Duration = Duration::from_secs(10);

/// Where the reply to a request goes.
pub type Answer = oneshot::Sender<Reply<Value>>;

pub enum Message {
    Request(Connection, Arc<Peer>, Box<Request>, Answer),
    Closed(Connection),
    Scrape(oneshot::Sender<Report>),
}

pub struct Listener {
    socket: UnixListener,
    public: bool,
}

impl Listener {
    /// The caller holds the directory's lock, so any socket there is a dead daemon's. Unless it is
    /// `public`, only root and this user may connect.
    pub fn bind(dir: &Path, public: bool) -> anyhow::Result<Self> {
        let path = dir.join(runtime::SOCKET);
        let _ = fs::remove_file(&path);
        let socket = UnixListener::bind(&path).with_context(|| {
            format!("cannot listen on {}; see {}", path.display(), runtime::VARIABLE)
        })?;
        fs::set_permissions(&path, fs::Permissions::from_mode(if public { 0o666 } else { 0o600 }))?;
        if public {
            // Others may pass through but not open it: whoever can open it can take its lock.
            fs::set_permissions(dir, fs::Permissions::from_mode(0o711))?;
        }
        Ok(Self { socket, public })
    }

    pub async fn serve(self, daemon: mpsc::Sender<Message>) {
        let quotas = Rc::new(RefCell::new(Quotas::default()));
        for connection in (0..).map(Connection) {
            yield_now().await;
            let Ok((stream, _)) = self.socket.accept().await else {
                // Out of descriptors, most likely. Trying again at once would spin.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let peer = Peer::of(&stream).ok().filter(|peer| self.public || is_owner(peer.uid));
            let Some(peer) = peer.map(Arc::new) else { continue };
            if let Err(cause) = quotas.borrow_mut().connect(&peer) {
                // It does not block, and a new socket has room for a line.
                let _ = stream
                    .into_std()
                    .and_then(|mut stream| stream.write(&line(&Reply::Refused(cause))?));
                continue;
            }
            let (daemon, quotas) = (daemon.clone(), quotas.clone());
            spawn_local(async move {
                // However a conversation ends, there is nobody left to tell.
                let _ = converse(stream, connection, &peer, &quotas, &daemon).await;
                let _ = daemon.send(Message::Closed(connection)).await;
                quotas.borrow_mut().disconnect(&peer);
            });
        }
    }
}

fn line(reply: &Reply<Value>) -> std::io::Result<Vec<u8>> {
    Ok((serde_json::to_string(reply)? + "\n").into_bytes())
}

fn parse(line: &[u8]) -> anyhow::Result<Request> {
    if line.len() as u64 > LONGEST_REQUEST {
        return Err(bad(format!(
            "the request is longer than the limit of {LONGEST_REQUEST} bytes"
        )));
    }
    let Envelope { version, request } =
        serde_json::from_slice(line).map_err(|error| bad(format!("bad request: {error}")))?;
    match request.version() {
        newest if (1..=newest).contains(&version) => Ok(request),
        newest => Err(bad(format!(
            "the request has version {version}, and this daemon knows that request only up to version {newest}"
        ))),
    }
}

async fn converse(
    stream: UnixStream,
    connection: Connection,
    peer: &Arc<Peer>,
    quotas: &RefCell<Quotas>,
    daemon: &mpsc::Sender<Message>,
) -> anyhow::Result<()> {
    let mut stream = BufReader::with_capacity(1024, stream);
    timeout(PATIENCE, stream.fill_buf()).await??;
    while !stream.fill_buf().await?.is_empty() {
        let mut text = Vec::new();
        timeout(PATIENCE, (&mut stream).take(LONGEST_REQUEST + 1).read_until(b'\n', &mut text))
            .await??;
        let allowed = quotas.borrow_mut().request(peer).map_err(bad);
        let (over_rate, whole) = (allowed.is_err(), text.ends_with(b"\n"));
        let reply = match allowed.and_then(|()| parse(&text)) {
            Ok(request) => {
                let (sender, reply) = oneshot::channel();
                let message = Message::Request(connection, peer.clone(), request.into(), sender);
                daemon.send(message).await.ok().context("the daemon is ending")?;
                reply.await?
            }
            Err(error) => Reply::from(Err(error)),
        };
        let text = line(&reply)?;
        drop(reply);
        timeout(PATIENCE, stream.write_all(&text)).await??;
        if !whole {
            break;
        }
        // Refusals cost time too, and a slot switch must not wait behind a flood of them.
        match over_rate {
            true => tokio::time::sleep(Duration::from_millis(100)).await,
            false => yield_now().await,
        }
    }
    Ok(())
}
