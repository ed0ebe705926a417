//! Reads a service's latency and load, on a thread of its own, so that a slow source holds up no
//! switch and a busy loop adds nothing to a probe's times.

use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use api::protocol::source::Source;
use scheduler::{GroupSpec, ServiceReading};
use tokio::sync::mpsc;
use types::GroupId;

use super::http::HttpClient;
use super::scrape::Page;

const PATIENCE: Duration = Duration::from_secs(1);
const PROBE_EVERY: Duration = Duration::from_millis(5);
const TAIL: u64 = 256;

struct Reader {
    source: Source,
    quantile: f64,
    poll: Duration,
    http: Option<HttpClient>,
    page: Option<(Instant, Page)>,
    written: Option<SystemTime>,
    stream: Option<BufReader<TcpStream>>,
}

fn connect(address: &str) -> anyhow::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(
        &address.to_socket_addrs()?.next().context("it has no address")?,
        PATIENCE,
    )?;
    stream.set_read_timeout(Some(PATIENCE)).and(stream.set_nodelay(true))?;
    Ok(stream)
}

impl Reader {
    /// Takes about one period. `None` if there is nothing new.
    fn read(&mut self) -> anyhow::Result<Option<ServiceReading>> {
        match self.source.clone() {
            Source::File(path) => self.read_file(&path),
            Source::Prometheus(url, series) => {
                let page = Page::read(&self.get(&url)?, &series, self.quantile)?;
                let earlier = self.page.take();
                let signal = earlier
                    .and_then(|(at, earlier)| page.since(&earlier, at.elapsed(), self.quantile));
                self.page = Some((Instant::now(), page));
                Ok(signal)
            }
            Source::Http(url) => self.probe(|reader| reader.get(&url).map(drop)),
            Source::Tcp(address) => self.probe(|_| connect(&address).map(drop)),
            Source::Memcached(address) => self.probe(|reader| {
                let mut stream = reader
                    .stream
                    .take()
                    .map_or_else(|| connect(&address).map(BufReader::new), Ok)?;
                stream.get_mut().write_all(b"get consolidator-probe\r\n")?;
                let mut answer = String::new();
                stream.by_ref().take(TAIL).read_line(&mut answer)?;
                ensure!(answer == "END\r\n", "it does not answer as memcached does");
                reader.stream = Some(stream);
                Ok(())
            }),
        }
    }

    fn get(&mut self, url: &str) -> anyhow::Result<String> {
        let http = self.http.take().map_or_else(HttpClient::new, Ok)?;
        self.http.insert(http).get(url, PATIENCE)
    }

    /// The last line is a time with its unit, and perhaps the requests a second: `850us 12000`.
    fn read_file(&mut self, path: &Path) -> anyhow::Result<Option<ServiceReading>> {
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        let mut file =
            std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let (metadata, mut tail) = (file.metadata()?, Vec::new());
        file.seek(SeekFrom::Start(metadata.len().saturating_sub(TAIL)))?;
        file.take(TAIL).read_to_end(&mut tail)?;
        let text = String::from_utf8_lossy(&tail).replace('\u{feff}', "");
        // One that is being rewritten is empty for a moment. What was there before we came is of
        // unknown age.
        let Some(line) = text.trim_end().lines().next_back() else {
            return Ok(None);
        };
        let (mut words, mut signal) = (line.split_whitespace(), ServiceReading::default());
        let form = "its last line must be like `850us` or `850us 12000`";
        signal.latency =
            Some(humantime::parse_duration(words.next().unwrap_or_default()).ok().context(form)?);
        signal.load = words.next().map(str::parse).transpose().ok().context(form)?;
        ensure!(
            words.next().is_none() && signal.load.is_none_or(|load| (0.0..1e15).contains(&load)),
            form
        );
        let written = metadata.modified()?;
        Ok(self.written.replace(written).is_some_and(|before| before != written).then_some(signal))
    }

    fn probe(
        &mut self,
        ask: impl Fn(&mut Self) -> anyhow::Result<()>,
    ) -> anyhow::Result<Option<ServiceReading>> {
        let (began, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || began.elapsed() < self.poll {
            let asked = Instant::now();
            ask(self)?;
            // A slow answer also stands for the probes that it kept from being sent.
            let took = asked.elapsed();
            times.extend(std::iter::successors(Some(took), |time| time.checked_sub(PROBE_EVERY)));
            std::thread::sleep(PROBE_EVERY.saturating_sub(took));
        }
        times.sort();
        let at = ((times.len() - 1) as f64 * self.quantile).round() as usize;
        Ok(Some(ServiceReading { latency: Some(times[at]), load: None, strain: None }))
    }
}

/// What a group's source said, or why it could not be read.
pub type LatencyReading = (GroupId, Result<Option<ServiceReading>, String>);

/// The reading of one group's source. It ends when this is dropped.
pub struct LatencyPoller {
    terms: (String, f64, Duration),
    /// Why the last reading failed.
    pub fault: Option<String>,
    _alive: Arc<()>,
}

impl LatencyPoller {
    /// The one that `spec` calls for, which is `old` if that will do.
    pub fn renew(
        old: Option<Self>,
        id: GroupId,
        spec: &GroupSpec,
        poll: Duration,
        inbox: &mpsc::Sender<LatencyReading>,
    ) -> Option<Self> {
        let terms = (
            spec.slo_source.clone()?,
            spec.slo_quantile.unwrap_or(api::protocol::options::QUANTILE),
            poll,
        );
        if old.as_ref().is_some_and(|old| old.terms == terms) {
            return old;
        }
        let (source, (http, page, written, stream)) = (terms.0.parse().ok()?, Default::default());
        let mut reader = Reader { source, quantile: terms.1, poll, http, page, written, stream };
        let (alive, inbox) = (Arc::new(()), inbox.clone());
        let wanted = Arc::downgrade(&alive);
        let thread = std::thread::Builder::new().name("cons-slo".into()).spawn(move || {
            while wanted.strong_count() > 0 {
                // Held among the batch work, a probe would time its own wait for a CPU.
                host::keep_off(&types::CpuSet::default());
                let began = Instant::now();
                let reading = reader.read().map_err(|error| format!("{error:#}"));
                if wanted.strong_count() > 0 && inbox.blocking_send((id, reading)).is_err() {
                    return;
                }
                std::thread::sleep(poll.saturating_sub(began.elapsed()));
            }
        });
        Some(Self { terms, fault: thread.err().map(|error| error.to_string()), _alive: alive })
    }
}
