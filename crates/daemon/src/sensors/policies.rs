//! Takes the readings that only the policies need, if any of them is on.

use std::collections::BTreeMap;
use std::time::Duration;

use host::Host;
use scheduler::{GroupSpec, Protection, Shuffle};
use types::{GroupId, Sample};

#[derive(Default)]
pub struct PolicyReader {
    /// The hand-overs that the scheduler has been told of, and their seconds.
    sanitised: (u64, f64),
}

impl PolicyReader {
    pub fn read(
        &mut self,
        host: &mut Host,
        specs: &BTreeMap<GroupId, &GroupSpec>,
        settings: &Protection,
        sample: &mut Sample,
    ) {
        let offloads = |spec: &&GroupSpec| spec.cpu_cap.is_some() || !spec.helpers.is_empty();
        if settings.accounting || specs.values().any(offloads) {
            host.offload.read_offload(&host.groups, sample, |id| {
                specs.get(&id).map_or(&[], |spec| &spec.helpers)
            });
        } else {
            host.offload.forget_offload();
        }
        if specs.values().any(|spec| spec.slo.is_some()) {
            sample.bandwidth = host.shares.take_bandwidth();
        }
        if settings.shuffle == Shuffle::On {
            let mut bytes = [0; 8];
            let drawn = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK);
            sample.entropy = (drawn == Ok(bytes.len())).then(|| u64::from_ne_bytes(bytes));
        }
        let now = &host.tenants.handovers;
        let (count, seconds) =
            std::mem::replace(&mut self.sanitised, (now.sanitised, now.sanitising_s));
        let each = (now.sanitising_s - seconds) / (now.sanitised - count) as f64;
        sample.sanitising = Duration::try_from_secs_f64(each).ok();
        host.offload.read_forks(&host.groups, settings.placement.then_some(sample));
    }
}
