//! Serves the metrics over HTTP, within limits of size, time, rate and number.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use api::base::bad;
use api::config::Config;
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::{JoinHandle, spawn_local};

use super::metrics;
use super::socket::Message;

const MOST_CONNECTIONS: usize = 256;
const LONGEST_REQUEST: usize = 16 * 1024;
/// For a whole exchange.
const PATIENCE: Duration = Duration::from_secs(5);
/// The least time between two connections.
const PACE: Duration = Duration::from_millis(10);

pub struct MetricsServer {
    /// Where its questions go.
    inbox: mpsc::Sender<Message>,
    listening: Option<(JoinHandle<()>, std::net::TcpListener)>,
}

impl MetricsServer {
    pub fn new(inbox: mpsc::Sender<Message>) -> Self {
        Self { inbox, listening: None }
    }

    /// Listens where the config says, unless it is listening already.
    pub fn start(&mut self, config: &Config, is_serving: &mut bool) -> anyhow::Result<()> {
        *is_serving = self.listening.is_some();
        let Some(address) = config.metrics.address().filter(|_| !*is_serving) else {
            return Ok(());
        };
        let listener = std::net::TcpListener::bind(address).map_err(|error| {
            bad(format!("cannot serve metrics on {address}: {error}; change metrics.listen"))
        })?;
        listener.set_nonblocking(true)?;
        tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        let task = serve(TcpListener::from_std(listener.try_clone()?)?, self.inbox.clone());
        (self.listening, *is_serving) = (Some((spawn_local(task), listener)), true);
        Ok(())
    }

    pub fn stop(&mut self) {
        if let Some((task, listener)) = self.listening.take() {
            task.abort();
            // The task ends later, and the port may be wanted now.
            let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Read);
        }
    }
}

async fn serve(listener: TcpListener, inbox: mpsc::Sender<Message>) {
    let permits = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    loop {
        if let (Ok((stream, _)), Ok(permit)) =
            (listener.accept().await, permits.clone().try_acquire_owned())
        {
            let inbox = inbox.clone();
            spawn_local(async move {
                let service = hyper::service::service_fn(|request| answer(request, &inbox));
                let mut http = http1::Builder::new();
                http.keep_alive(false).half_close(true).max_buf_size(LONGEST_REQUEST);
                // However an exchange ends, there is nobody left to tell.
                let _ = tokio::time::timeout(
                    PATIENCE,
                    http.serve_connection(TokioIo::new(stream), service),
                )
                .await;
                drop(permit);
            });
        }
        tokio::time::sleep(PACE).await;
    }
}

async fn answer(
    request: Request<Incoming>,
    inbox: &mpsc::Sender<Message>,
) -> anyhow::Result<Response<String>> {
    if request.uri().path() != "/metrics" || ![Method::GET, Method::HEAD].contains(request.method())
    {
        return Ok(Response::builder()
            .status(StatusCode::NOT_FOUND)
            .body("GET /metrics\n".into())?);
    }
    let (sender, report) = oneshot::channel();
    inbox.send(Message::Scrape(sender)).await.ok().context("the daemon is ending")?;
    let text = metrics::render(&report.await?)?;
    Ok(Response::builder().header(CONTENT_TYPE, prometheus::TEXT_FORMAT).body(text)?)
}
