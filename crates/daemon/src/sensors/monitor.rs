//! Asks a QEMU whose threads have no names whether it is migrating. A QMP socket serves one client
//! at a time, so each question is a connection of its own.

use std::cell::Cell;
use std::path::PathBuf;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::rights::{self, Rights};

const ASK_EVERY: Duration = Duration::from_millis(500);
/// A paused QEMU answers in its next turn.
const PATIENCE: Duration = Duration::from_secs(1);
const LONGEST_ANSWER: u64 = 64 * 1024;
const QUESTION: &[u8] = br#"{"execute":"qmp_capabilities"}{"execute":"query-migrate","id":1}"#;

/// A QMP socket, and the process that must be behind it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Qmp {
    #[serde(with = "api::base::any_path")]
    pub socket: PathBuf,
    pub pid: i32,
}

pub struct Monitor {
    pub qmp: Qmp,
    at_rest: Rc<Cell<bool>>,
    task: JoinHandle<()>,
}

/// The next message, which a pretty monitor spreads over several lines.
async fn message(lines: &mut Lines<impl AsyncBufRead + Unpin>) -> Option<Value> {
    let mut text = String::new();
    loop {
        text += &lines.next_line().await.ok()??;
        match serde_json::from_str(&text) {
            Err(error) if error.is_eof() => {}
            parsed => return parsed.ok(),
        }
    }
}

/// It waits for as long as another client has the socket. `user` is the ordinary user who named the
/// socket, and whose it must be.
async fn is_at_rest(qmp: &Qmp, user: Option<&Rights>) -> Option<bool> {
    let (_place, same) = rights::locate(&qmp.socket, user)?;
    let mut stream = UnixStream::connect(same).await.ok()?;
    stream.peer_cred().ok()?.pid().filter(|pid| *pid == qmp.pid)?;
    let (reader, mut writer) = stream.split();
    let mut lines = BufReader::new(reader.take(LONGEST_ANSWER)).lines();
    message(&mut lines).await?;
    writer.write_all(QUESTION).await.ok()?;
    loop {
        let answer = message(&mut lines).await?;
        if answer["id"] == 1 {
            let status = answer.get("return")?["status"].as_str().unwrap_or("none");
            return Some(["none", "completed", "failed", "cancelled"].contains(&status));
        }
    }
}

impl Monitor {
    pub fn start(qmp: Qmp, user: Option<u32>) -> Self {
        let user = user.map(|uid| Rights::of(uid, [qmp.pid]));
        let at_rest = Rc::new(Cell::new(false));
        let (asked, answer) = (qmp.clone(), at_rest.clone());
        let task = spawn_local(async move {
            loop {
                // The question stays open. QEMU queues only two connections, even closed ones, and then turns all away.
                let mut question = pin!(is_at_rest(&asked, user.as_ref()));
                let timely = timeout(PATIENCE, &mut question).await;
                answer.set(timely == Ok(Some(true)));
                if timely.is_err() {
                    answer.set(question.await == Some(true));
                }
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
