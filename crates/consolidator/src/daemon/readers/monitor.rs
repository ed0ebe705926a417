//! Asks a QEMU whose threads have no names whether it is migrating. A QMP socket serves one client
//! at a time, so each question is a connection of its own.

use std::cell::Cell;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

const ASK_EVERY: Duration = Duration::from_millis(500);
/// A paused QEMU answers in its next turn.
const PATIENCE: Duration = Duration::from_secs(1);
const LONGEST_ANSWER: u64 = 64 * 1024;
const QUESTION: &[u8] = br#"{"execute":"qmp_capabilities"}{"execute":"query-migrate","id":1}"#;

/// A QMP socket, and the process that must be behind it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Qmp {
    pub socket: PathBuf,
    pub pid: i32,
}

pub struct Monitor {
    pub qmp: Qmp,
    at_rest: Rc<Cell<bool>>,
    task: JoinHandle<()>,
}

/// `user` is the ordinary user who named the socket, and whose it must be.
async fn connect(socket: &Path, user: Option<u32>) -> Option<UnixStream> {
    let place = File::options().read(true).custom_flags(libc::O_PATH).open(socket).ok()?;
    place.metadata().ok().filter(|file| user.is_none_or(|uid| uid == file.uid()))?;
    let same = crate::base::paths::proc_root().join(format!("self/fd/{}", place.as_raw_fd()));
    UnixStream::connect(same).await.ok()
}

async fn is_at_rest(qmp: &Qmp, user: Option<u32>) -> Option<bool> {
    let mut stream = connect(&qmp.socket, user).await?;
    stream.peer_cred().ok()?.pid().filter(|pid| *pid == qmp.pid)?;
    let (reader, mut writer) = stream.split();
    let mut lines = BufReader::new(reader.take(LONGEST_ANSWER)).lines();
    lines.next_line().await.ok()??;
    writer.write_all(QUESTION).await.ok()?;
    loop {
        let answer: Value = serde_json::from_str(&lines.next_line().await.ok()??).ok()?;
        if answer["id"] == 1 {
            let status = answer.get("return")?["status"].as_str().unwrap_or("none");
            return Some(["none", "completed", "failed", "cancelled"].contains(&status));
        }
    }
}

impl Monitor {
    pub fn start(qmp: Qmp, user: Option<u32>) -> Self {
        let at_rest = Rc::new(Cell::new(false));
        let (asked, answer) = (qmp.clone(), at_rest.clone());
        let task = spawn_local(async move {
            loop {
                answer.set(timeout(PATIENCE, is_at_rest(&asked, user)).await == Ok(Some(true)));
                sleep(ASK_EVERY).await;
            }
        });
        Self { qmp, at_rest, task }
    }

    /// Without an answer it may be: whoever holds the socket could be migrating it.
    pub fn may_be_migrating(&self) -> bool {
        !self.at_rest.get()
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.task.abort();
    }
}
