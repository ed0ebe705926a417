//! Where a service's latency is read from, as `slo_source` gives it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::LazyLock;

use regex_lite::Regex;

/// `nom-openmetrics` refuses pages that exporters write, with timestamps or a comma after the last label. These
/// patterns also read a selector.
#[allow(clippy::unwrap_used, reason = "the patterns are constant")]
static PATTERNS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    [
        r#"^([a-zA-Z_:][\w:]*)\s*(?:\{((?:[^"}]|"(?:[^"\\]|\\.)*")*)\})?\s*(\S*)"#,
        r#"(\w+)\s*=\s*"((?:[^"\\]|\\.)*)""#,
    ]
    .map(|pattern| Regex::new(pattern).unwrap())
});

/// A metric's name and labels. As a selector, it matches the series that have at least those.
#[derive(Clone, Debug, PartialEq)]
pub struct Series {
    pub name: String,
    pub labels: BTreeMap<String, String>,
}

impl Series {
    /// With the word that follows it.
    pub fn parse(line: &str) -> Option<(Self, &str)> {
        let parts = PATTERNS[0].captures(line)?;
        let labels = PATTERNS[1].captures_iter(parts.get(2).map_or("", |labels| labels.as_str()));
        let labels = labels.map(|label| (label[1].into(), label[2].into())).collect();
        Some((Self { name: parts[1].into(), labels }, parts.get(3)?.as_str()))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    File(PathBuf),
    Prometheus(String, Series),
    Http(String),
    Tcp(String),
    Memcached(String),
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let has_port = |address: &str| {
            address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
        };
        let source = match text.split_once("://") {
            None if text.starts_with('/') => Some(Self::File(text.into())),
            Some(("tcp", address)) if has_port(address) => Some(Self::Tcp(address.into())),
            Some(("memcached", address)) if has_port(address) => {
                Some(Self::Memcached(address.into()))
            }
            Some(("http", _)) => {
                let (url, metric) =
                    text.split_once('#').map_or((text, None), |(url, metric)| (url, Some(metric)));
                let source = match metric.map(Series::parse) {
                    None => Some(Self::Http(url.into())),
                    Some(Some((series, ""))) => Some(Self::Prometheus(url.into(), series)),
                    Some(_) => None,
                };
                source.filter(|_| url.parse::<http::Uri>().is_ok())
            }
            _ => None,
        };
        source.ok_or_else(|| {
            "slo_source must be an absolute path, http://ADDRESS/PATH with or without #METRIC, \
             tcp://HOST:PORT or memcached://HOST:PORT"
                .into()
        })
    }
}
