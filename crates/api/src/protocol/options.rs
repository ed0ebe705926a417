//! The options that protect a group. The command line, a registration and a rule all have them,
//! under the same names.

use std::time::Duration;

use scheduler::{Class, GroupSpec, Secure};
use types::Cpus;

use super::source::Source;
use crate::base::BadKey;

/// Declares a structure with these options after its own fields.
macro_rules! with_options {
    ($(#[$about:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$about])*
        pub struct $name {
            $($fields)*
            #[serde(skip_serializing_if = "Option::is_none")]
            pub class: Option<scheduler::Class>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub cpus: Option<u32>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub cpu_cap: Option<f64>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub helpers: Option<Vec<String>>,
            #[serde(skip_serializing_if = "Option::is_none", with = "humantime_serde")]
            pub slo: Option<std::time::Duration>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub slo_source: Option<String>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub slo_quantile: Option<f64>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub peak_load: Option<f64>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub secure: Option<scheduler::Secure>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub tenant: Option<String>,
        }
        $crate::protocol::options::with_options!(
            $name: class, cpus, cpu_cap, helpers, slo, slo_source, slo_quantile, peak_load, secure, tenant
        );
    };
    ($name:ident: $($option:ident),+) => {
        impl $name {
            pub fn options(&self) -> $crate::protocol::options::Options {
                $crate::protocol::options::Options { $($option: self.$option.clone()),+ }
            }

            /// Takes the options that `newer` gives.
            pub fn take_options(&mut self, newer: $crate::protocol::options::Options) {
                $(self.$option = newer.$option.or(self.$option.take());)+
            }
        }
    };
}
pub(crate) use with_options;

/// What an SLO is for, unless it says otherwise.
pub const QUANTILE: f64 = 0.95;

#[derive(clap::Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Protection (for root, admin_group, and a daemon of your own)")]
pub struct Options {
    /// A latency group is never paused [default: batch, or with --slo, latency]
    #[arg(long, value_parser = crate::base::word::<Class>(&["latency", "batch"]))]
    pub class: Option<Class>,
    /// Reserve this many CPUs, rounded up to whole cores; 0 gives them back
    #[arg(long, value_name = "N")]
    pub cpus: Option<u32>,
    /// Hold its own and its offloaded work to this many CPUs, such as 1.5; 0 lifts the cap
    #[arg(long, value_name = "CPUS")]
    pub cpu_cap: Option<f64>,
    /// Charge it for a process that works on its behalf: a name or a PID
    #[arg(long = "helper", value_name = "PROCESS")]
    pub helpers: Option<Vec<String>>,
    /// Hold its latency under this, such as 2ms, at the cost of batch work; 0s ends that
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub slo: Option<Duration>,
    /// Where its latency comes from: FILE, http://ADDRESS/metrics#METRIC, or a probe of
    /// http://ADDRESS/PATH, tcp://ADDRESS or memcached://ADDRESS
    #[arg(long, value_name = "SOURCE")]
    pub slo_source: Option<String>,
    /// The quantile that --slo is for [default: 0.95]
    #[arg(long, value_name = "Q")]
    pub slo_quantile: Option<f64>,
    /// The most requests a second that it can serve; 0 if that is unknown
    #[arg(long, value_name = "RATE")]
    pub peak_load: Option<f64>,
    /// Never run it at the same time as another tenant; or share no core and no cache with one
    #[arg(long, value_parser = crate::base::word::<Secure>(&["time", "full", "off"]))]
    pub secure: Option<Secure>,
    /// The groups of one tenant trust each other [default: it trusts none]
    #[arg(long, value_name = "NAME")]
    pub tenant: Option<String>,
}

impl Options {
    /// Applies those that are given. The others stay as they are.
    pub fn onto(self, spec: &mut GroupSpec) {
        spec.cpus = self.cpus.or(spec.cpus).filter(|cpus| *cpus != 0);
        spec.cpu_cap = self.cpu_cap.map(Cpus).or(spec.cpu_cap).filter(|cap| cap.0 != 0.0);
        spec.helpers = self.helpers.unwrap_or(std::mem::take(&mut spec.helpers));
        spec.slo_source = self.slo_source.or(spec.slo_source.take());
        if self.slo == Some(Duration::ZERO) {
            spec.class = spec.slo.take().map_or(spec.class, |_| Class::Batch);
            spec.slo_source = None;
        } else {
            spec.slo = self.slo.or(spec.slo);
        }
        spec.slo_quantile = self.slo_quantile.or(spec.slo_quantile);
        spec.peak_load = self.peak_load.or(spec.peak_load).filter(|rate| *rate != 0.0);
        spec.secure = self.secure.unwrap_or(spec.secure);
        spec.tenant = self.tenant.or(spec.tenant.take());
        spec.class = self.class.or(spec.slo.map(|_| Class::Latency)).unwrap_or(spec.class);
    }

    /// Each takes from other groups, escapes what they are held to, or has the daemon read something.
    pub fn are_an_operators(&self) -> bool {
        *self
            != Self { class: self.class.filter(|class| *class == Class::Batch), ..Self::default() }
    }
}

/// Checks a whole specification.
pub fn check(spec: &GroupSpec) -> Result<(), BadKey> {
    spec.check()?;
    match (spec.slo, &spec.slo_source) {
        (Some(_), Some(source)) => {
            source.parse::<Source>().map(drop).map_err(|e| BadKey::new("slo_source", e))
        }
        (None, None) => Ok(()),
        (slo, _) => Err(BadKey::new(
            if slo.is_some() { "slo" } else { "slo_source" },
            "slo and slo_source go together",
        )),
    }
}
