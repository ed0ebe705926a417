//! Fetches pages over plain HTTP, from a thread that may block. It follows no redirect and uses no proxy, since
//! the operator named one address and no other is to be reached.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_body_util::{BodyExt, Limited};
use hyper::header::AUTHORIZATION;
use hyper::{Request, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::runtime::{Builder, Runtime};

const LARGEST_PAGE: usize = 8 << 20;

/// A user and a password may come before the host.
fn request(url: &str) -> anyhow::Result<Request<String>> {
    let (uri, mut request): (Uri, _) = (url.parse()?, Request::get(url));
    if let Some((login, _)) = uri.authority().and_then(|it| it.as_str().rsplit_once('@')) {
        request = request.header(AUTHORIZATION, format!("Basic {}", STANDARD.encode(login)));
    }
    Ok(request.body(String::new())?)
}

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
            // The server may have closed the connection since the last page, which shows only now.
            let answer = match self.client.request(request(url)?).await {
                Err(error) if !error.is_connect() => self.client.request(request(url)?).await?,
                answer => answer?,
            };
            ensure!(answer.status().as_u16() < 400, "http status: {}", answer.status().as_u16());
            let body = Limited::new(answer.into_body(), LARGEST_PAGE).collect().await;
            Ok(String::from_utf8_lossy(&body.map_err(|error| anyhow!(error))?.to_bytes()).into())
        };
        let limited = async { tokio::time::timeout(patience, fetch).await };
        self.runtime.block_on(limited).context("it does not answer")?
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};

    use super::*;

    #[test]
    fn it_logs_in_and_outlasts_a_connection_that_the_server_has_closed() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://a:b@{}/", listener.local_addr().unwrap());
        let http = HttpClient::new().unwrap();
        for _ in 0..2 {
            let listener = listener.try_clone().unwrap();
            let server = std::thread::spawn(move || {
                let mut stream = listener.accept().unwrap().0;
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi").unwrap();
                head
            });
            assert_eq!(http.get(&url, Duration::from_secs(20)).unwrap(), "hi");
            assert!(server.join().unwrap().contains(&"authorization: Basic YTpi".into()));
        }
    }
}
