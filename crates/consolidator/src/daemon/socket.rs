//! The control socket: turns connections into messages for the loop, within limits of size, time
//! and number. Only the daemon's own user and root may connect.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::timeout;

use crate::input::bad;
use crate::protocol::{Envelope, LONGEST_REQUEST, Reply, Request, VERSION};
use crate::runtime;

/// Each `run` and `exec` keeps a connection for as long as its jobs last.
const MOST_CONNECTIONS: usize = 2048;
/// For the rest of a request once it has begun, and for taking a reply.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection(u64);

pub enum Message {
    Request(Connection, Request, oneshot::Sender<Reply<Value>>),
    Closed(Connection),
}

pub struct Listener(UnixListener);

impl Listener {
    /// The caller holds the directory's lock, so any socket there is a dead daemon's.
    pub fn bind(dir: &Path) -> anyhow::Result<Self> {
        let path = dir.join(runtime::SOCKET);
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path).with_context(|| {
            format!("cannot listen on {}; see {}", path.display(), runtime::VARIABLE)
        })?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        Ok(Self(listener))
    }

    pub fn serve(self) -> mpsc::Receiver<Message> {
        let (sender, receiver) = mpsc::channel(64);
        let seats = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        let us = rustix::process::geteuid().as_raw();
        tokio::spawn(async move {
            for connection in (0..).map(Connection) {
                let Ok((stream, _)) = self.0.accept().await else {
                    // Out of descriptors, most likely. Trying again at once would spin.
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let trusted = stream.peer_cred().is_ok_and(|peer| [0, us].contains(&peer.uid()));
                let (true, Ok(seat)) = (trusted, seats.clone().try_acquire_owned()) else {
                    continue;
                };
                let sender = sender.clone();
                tokio::spawn(async move {
                    // However a conversation ends, there is nobody left to tell.
                    let _ = converse(stream, connection, &sender).await;
                    let _ = sender.send(Message::Closed(connection)).await;
                    drop(seat);
                });
            }
        });
        receiver
    }
}

fn parse(line: &[u8]) -> anyhow::Result<Request> {
    if line.len() as u64 > LONGEST_REQUEST {
        return Err(bad(format!(
            "the request is longer than the limit of {LONGEST_REQUEST} bytes"
        )));
    }
    match serde_json::from_slice(line).map_err(|error| bad(format!("bad request: {error}")))? {
        Envelope { version: VERSION, request } => Ok(request),
        Envelope { version, .. } => {
            Err(bad(format!("the request has version {version}, and this daemon speaks {VERSION}")))
        }
    }
}

async fn converse(
    stream: UnixStream,
    connection: Connection,
    daemon: &mpsc::Sender<Message>,
) -> anyhow::Result<()> {
    let mut stream = BufReader::with_capacity(1024, stream);
    while !stream.fill_buf().await?.is_empty() {
        let mut line = Vec::new();
        timeout(PATIENCE, (&mut stream).take(LONGEST_REQUEST + 1).read_until(b'\n', &mut line))
            .await??;
        let reply = match parse(&line) {
            Ok(request) => {
                let (sender, reply) = oneshot::channel();
                daemon.send(Message::Request(connection, request, sender)).await?;
                reply.await?
            }
            Err(error) => Reply::from(Err(error)),
        };
        let text = serde_json::to_string(&reply)? + "\n";
        timeout(PATIENCE, stream.write_all(text.as_bytes())).await??;
        if !line.ends_with(b"\n") {
            break;
        }
    }
    Ok(())
}
