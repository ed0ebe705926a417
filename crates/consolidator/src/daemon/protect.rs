//! The daemon's part in the policies: it admits what they can serve, and brings them their readings.

use engine::{Event, GroupId, GroupSpec, Sample, Secure, Shuffle, Signal};

use super::detection::Watch;
use super::slo::Listener;
use super::state::Daemon;
use crate::input::bad;
use crate::options::Options;

/// Refuses an ordinary user the options that are an operator's.
pub fn permit(options: &Options, user: Option<u32>) -> anyhow::Result<()> {
    match user.is_some() && options.are_an_operators() {
        true => Err(bad(
            "those options bear on other users' groups, so they are for root and admin_group",
        )),
        false => Ok(()),
    }
}

impl Daemon {
    /// Refuses what the policies could not give this group.
    pub fn admit(&mut self, id: GroupId, spec: &GroupSpec) -> anyhow::Result<()> {
        super::trust::check_means(spec)?;
        if spec.cpus.is_some() || spec.secure == Secure::Full {
            self.follow_machine(true);
        }
        self.engine.admit(id, spec).map_err(bad)
    }

    /// Tells the engine of hotplug. With `closely` it looks now, and at the topology too.
    pub fn follow_machine(&mut self, closely: bool) {
        let machine = self.instruments.changed_machine(closely);
        let topology = (closely || machine.is_some()).then(|| self.host.topology());
        machine.into_iter().for_each(|machine| self.step(Event::Machine(machine)));
        if let Some(topology) = topology.filter(|topology| *topology != self.topology) {
            self.topology = topology.clone();
            self.step(Event::Topology(topology));
            self.renew_survey();
            self.watch = Watch::open(&self.config.detector, &self.instruments.machine.cpus);
        }
    }

    pub fn listen_to(&mut self, id: GroupId) {
        if let Some(group) = self.groups.get_mut(&id) {
            let poll = self.config.protect.poll;
            group.listener =
                Listener::renew(group.listener.take(), id, &group.spec, poll, &self.inbox);
        }
    }

    pub fn hear(&mut self, id: GroupId, reading: Result<Option<Signal>, String>) {
        let Some(listener) = self.groups.get_mut(&id).and_then(|group| group.listener.as_mut())
        else {
            return;
        };
        listener.fault = reading.as_ref().err().cloned();
        let before = self.engine.plan().shares.clone();
        self.step(Event::Latency(id, reading.ok().flatten()));
        if self.engine.plan().shares != before {
            self.enforce();
        }
    }

    /// Adds what only the policies need to a sample, if any does.
    pub fn read_for_policies(&mut self, sample: &mut Sample) {
        let specs = || self.groups.values().map(|group| &group.spec);
        if self.config.protect.accounting
            || specs().any(|spec| spec.cpu_cap.is_some() || !spec.helpers.is_empty())
        {
            self.host.read_offload(sample, |id| {
                self.groups.get(&id).map_or(&[], |group| &group.spec.helpers)
            });
        } else {
            self.host.forget_offload();
        }
        if specs().any(|spec| spec.slo.is_some()) {
            self.host.read_bandwidth(sample);
        }
        if self.config.protect.shuffle == Shuffle::On {
            let mut bytes = [0; 8];
            let drawn = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK);
            sample.entropy = (drawn == Ok(bytes.len())).then(|| u64::from_ne_bytes(bytes));
        }
        let now = self.host.handovers();
        let (count, seconds) =
            std::mem::replace(&mut self.sanitised, (now.sanitised, now.sanitising_s));
        let each = (now.sanitising_s - seconds) / (now.sanitised - count) as f64;
        sample.sanitising = std::time::Duration::try_from_secs_f64(each).ok();
        self.host.read_forks(self.config.protect.placement.then_some(sample));
    }

    /// What keeps a group from having its share, or its signal from being read.
    pub fn protection_faults(&self, id: GroupId) -> Vec<String> {
        let Some(group) = self.groups.get(&id) else { return Vec::new() };
        let (name, faults) = (&group.spec.name, self.host.limit_faults(id).into_iter().flatten());
        let unread = group.listener.iter().flat_map(|listener| &listener.fault);
        let unread = unread.map(|fault| format!("cannot read the latency of {name}: {fault}"));
        faults
            .map(|fault| format!("{name} is not held to its share: {fault}"))
            .chain(unread)
            .collect()
    }

    /// Puts a group's share in force. Fails if it cannot have something that it asks for itself,
    /// and did not `before`.
    pub fn check_share(&mut self, id: GroupId, before: &GroupSpec) -> anyhow::Result<()> {
        let spec = &self.groups[&id].spec;
        let full = spec.secure == Secure::Full && before.secure != Secure::Full;
        let needs = [
            full || spec.cpus.is_some() && spec.cpus != before.cpus,
            spec.cpu_cap.is_some() && spec.cpu_cap != before.cpu_cap,
            full,
        ];
        if !needs.contains(&true) {
            return Ok(());
        }
        self.enforce();
        let faults = self.host.limit_faults(id).into_iter().zip(needs);
        let fault = faults.filter(|(_, needed)| *needed).find_map(|(fault, _)| fault);
        fault.map(bad).map_or(Ok(()), Err)
    }

    /// As [`Self::check_share`]. On failure a group gets its options of `before` back, and one that
    /// had none leaves.
    pub fn confirm_share(&mut self, id: GroupId, before: Option<GroupSpec>) -> anyhow::Result<()> {
        let outcome = self.check_share(id, &before.clone().unwrap_or_default());
        outcome.inspect_err(|_| match before {
            Some(spec) => drop(self.respecify([(id, spec)])),
            None => self.remove(id),
        })
    }
}
