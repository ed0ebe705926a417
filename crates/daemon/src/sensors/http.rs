//! Fetches pages over plain HTTP, from a thread that may block. It follows no redirect and uses no proxy, since
//! the operator named one address and no other is to be reached.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use http_body_util::{BodyExt, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::runtime::{Builder, Runtime};

const LARGEST_PAGE: usize = 8 << 20;

/// It keeps its connection open from one page to the next.
pub struct HttpClient {
    client: Client<HttpConnector, String>,
    runtime: Runtime,
}

impl HttpClient {
    pub fn new() -> std::io::Result<Self> {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let client = Client::builder(TokioExecutor::new()).build(connector);
        Ok(Self { client, runtime: Builder::new_current_thread().enable_all().build()? })
    }

    pub fn get(&self, url: &str, patience: Duration) -> anyhow::Result<String> {
        let fetch = async {
            let answer = self.client.get(url.parse()?).await?;
            ensure!(answer.status().as_u16() < 400, "http status: {}", answer.status().as_u16());
            let body = Limited::new(answer.into_body(), LARGEST_PAGE).collect().await;
            Ok(String::from_utf8_lossy(&body.map_err(|error| anyhow!(error))?.to_bytes()).into())
        };
        let limited = async { tokio::time::timeout(patience, fetch).await };
        self.runtime.block_on(limited).context("it does not answer")?
    }
}
