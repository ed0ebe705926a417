//! Serves the metrics over HTTP, within limits of size, time, rate and number.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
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
use crate::base::input::bad;

const MOST_CONNECTIONS: usize = 256;
const LONGEST_REQUEST: usize = 16 * 1024;
/// For a whole exchange.
const PATIENCE: Duration = Duration::from_secs(5);
/// The least time between two connections.
const PACE: Duration = Duration::from_millis(10);

/// It stops listening when it is dropped.
pub struct Exporter(JoinHandle<()>, std::net::TcpListener);

impl Exporter {
    pub fn start(
        address: Option<SocketAddr>,
        daemon: &mpsc::Sender<Message>,
    ) -> anyhow::Result<Option<Self>> {
        let Some(address) = address else { return Ok(None) };
        let listener = std::net::TcpListener::bind(address).map_err(|error| {
            bad(format!("cannot serve metrics on {address}: {error}; change metrics.listen"))
        })?;
        listener.set_nonblocking(true)?;
        tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        let task =
            spawn_local(serve(TcpListener::from_std(listener.try_clone()?)?, daemon.clone()));
        Ok(Some(Self(task, listener)))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.0.abort();
        // The task ends later, and the port may be wanted now.
        let _ = rustix::net::shutdown(&self.1, rustix::net::Shutdown::Read);
    }
}

async fn serve(listener: TcpListener, daemon: mpsc::Sender<Message>) {
    let seats = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    loop {
        if let (Ok((stream, _)), Ok(seat)) =
            (listener.accept().await, seats.clone().try_acquire_owned())
        {
            let daemon = daemon.clone();
            spawn_local(async move {
                let service = hyper::service::service_fn(|request| answer(request, &daemon));
                let mut http = http1::Builder::new();
                http.keep_alive(false).half_close(true).max_buf_size(LONGEST_REQUEST);
                // However an exchange ends, there is nobody left to tell.
                let _ = tokio::time::timeout(
                    PATIENCE,
                    http.serve_connection(TokioIo::new(stream), service),
                )
                .await;
                drop(seat);
            });
        }
        tokio::time::sleep(PACE).await;
    }
}

async fn answer(
    request: Request<Incoming>,
    daemon: &mpsc::Sender<Message>,
) -> anyhow::Result<Response<String>> {
    if request.uri().path() != "/metrics" || ![Method::GET, Method::HEAD].contains(request.method())
    {
        return Ok(Response::builder()
            .status(StatusCode::NOT_FOUND)
            .body("GET /metrics\n".into())?);
    }
    let (sender, report) = oneshot::channel();
    daemon.send(Message::Scrape(sender)).await.ok().context("the daemon is ending")?;
    let text = metrics::render(&report.await?)?;
    Ok(Response::builder().header(CONTENT_TYPE, prometheus::TEXT_FORMAT).body(text)?)
}
