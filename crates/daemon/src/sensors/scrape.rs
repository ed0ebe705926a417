//! A service's latency and load, from a page of Prometheus metrics: a histogram, a summary or a
//! gauge, in seconds.

use std::time::Duration;

use anyhow::{Context, ensure};
use api::protocol::source::Series;
use scheduler::ServiceReading;

/// What one page says, summed over the series that match.
#[derive(Debug, Default)]
pub struct Page {
    /// Upper bounds and counts, ascending.
    buckets: Vec<(f64, f64)>,
    count: Option<f64>,
    value: Option<f64>,
}

impl Page {
    pub fn read(text: &str, wanted: &Series, quantile: f64) -> anyhow::Result<Self> {
        let mut page = Self::default();
        let lines =
            text.lines().filter(|line| line.starts_with(&wanted.name)).filter_map(Series::parse);
        for (series, value) in lines.filter(|(series, _)| {
            wanted.labels.iter().all(|(k, v)| series.labels.get(k) == Some(v))
        }) {
            let value: f64 =
                value.parse().with_context(|| format!("{} is no number", series.name))?;
            let label = |name| series.labels.get(name).and_then(|text| text.parse::<f64>().ok());
            match (&series.name[wanted.name.len()..], label("le")) {
                ("_bucket", Some(bound)) => {
                    match page.buckets.iter_mut().find(|(other, _)| *other == bound) {
                        Some((_, count)) => *count += value,
                        None => page.buckets.push((bound, value)),
                    }
                }
                ("_count", _) => *page.count.get_or_insert(0.0) += value,
                ("", _) if label("quantile").is_none_or(|other| other == quantile) => {
                    page.value = Some(page.value.map_or(value, |other| other.max(value)));
                }
                _ => {}
            }
        }
        page.buckets.sort_by(|a, b| a.0.total_cmp(&b.0));
        ensure!(
            page.value.is_some() || !page.buckets.is_empty(),
            "the page has no {} for the quantile {quantile}",
            wanted.name
        );
        Ok(page)
    }

    /// What happened between two pages. `None` if the service has restarted.
    pub fn since(&self, earlier: &Self, time: Duration, quantile: f64) -> Option<ServiceReading> {
        let grown =
            self.buckets.iter().zip(&earlier.buckets).map(|(now, then)| (now.0, now.1 - then.1));
        let grown: Vec<(f64, f64)> = grown.collect();
        let requests = grown
            .last()
            .map(|(_, all)| *all)
            .or(self.count.zip(earlier.count).map(|(now, then)| now - then));
        if requests.is_some_and(|requests| requests < 0.0)
            || self.buckets.len() != earlier.buckets.len()
        {
            return None;
        }
        let rank = requests.unwrap_or(0.0) * quantile;
        let seconds = match grown.iter().position(|(_, count)| *count >= rank) {
            _ if requests == Some(0.0) => None,
            Some(at) => {
                let ((low, below), (high, count)) =
                    (at.checked_sub(1).map_or((0.0, 0.0), |at| grown[at]), grown[at]);
                // Past the last bound it could be anything, and to say that bound might hide a miss.
                Some(if high.is_finite() {
                    low + (high - low) * (rank - below) / (count - below)
                } else {
                    low * 2.0
                })
            }
            None => self.value,
        };
        let latency = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let load = requests.map(|count| count / time.as_secs_f64()).filter(|load| load.is_finite());
        Some(ServiceReading { latency, load, strain: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn between(selector: &str, first: &str, second: &str) -> Option<(Option<u128>, Option<f64>)> {
        let read = |text| Page::read(text, &Series::parse(selector).unwrap().0, 0.95).unwrap();
        let signal = read(second).since(&read(first), Duration::from_secs(2), 0.95)?;
        Some((signal.latency.map(|latency| (latency.as_nanos() + 500) / 1000), signal.load))
    }

    #[test]
    fn a_histogram_gives_the_quantile_of_the_latest_requests() {
        let page = |[a, b, c]: [u32; 3]| {
            format!(
                "# HELP t x\r\nt_bucket{{op=\"a}} \\\"\",le=\"0.001\"}} {a}\r\nt_bucket{{le=\"+Inf\",op=\"a}} \\\"\"}} {c} 17\r\n\
                 t_bucket{{op=\"a}} \\\"\",le=\"0.003\"}} {b}\r\nt_bucket{{op=\"b\",le=\"+Inf\"}} {c}000\r\ntime_bucket{{le=\"1\"}} 9\r\n"
            )
        };
        let from = |counts| between(r#"t{op="a} \""}"#, &page([10, 500, 900]), &page(counts));
        assert_eq!(from([100, 600, 1000]), Some((Some(2000), Some(50.0))));
        assert_eq!(from([10, 500, 1000]), Some((Some(6000), Some(50.0))));
        assert_eq!((from([10, 500, 900]), from([1, 1, 1])), (Some((None, Some(0.0))), None));
    }

    #[test]
    fn a_summary_or_a_gauge_gives_its_value() {
        let summary = |count| {
            format!("t{{quantile=\"0.5\"}} 1\nt{{quantile=\"0.95\"}} 2e-3\nt_count {count}\n")
        };
        assert_eq!(between("t", &summary(0), &summary(8)), Some((Some(2000), Some(4.0))));
        assert_eq!(between("t", "t 1", "t 0.5"), Some((Some(500_000), None)));
        assert!(Page::read(&summary(0), &Series::parse("t").unwrap().0, 0.99).is_err());
    }
}
