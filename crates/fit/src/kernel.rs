//! Reads the text of the kernel's files.

/// A whole number in decimal.
pub fn number(text: &[u8]) -> Option<u64> {
    core::str::from_utf8(text).ok()?.trim_ascii().parse().ok()
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// From `/proc/loadavg`: the machine's threads that want a CPU now. The reader is one of them, so a
/// sandbox that shows none is hiding the count.
pub fn runnable(loadavg: &[u8]) -> Option<u32> {
    let count = number(words(loadavg).nth(3)?.split(|byte| *byte == b'/').next()?)?;
    (count > 0).then_some(count as u32)
}

/// One CPU's line of `/proc/stat`.
#[derive(Debug, PartialEq)]
pub struct CpuTimes {
    /// The CPU's number.
    pub cpu: u32,
    /// Microseconds in which it ran nothing.
    pub idle: u64,
    /// Microseconds in which the hypervisor took it.
    pub stolen: u64,
    /// Microseconds in which it ran work of low priority.
    pub nice: u64,
}

impl CpuTimes {
    /// `None` for the other lines.
    pub fn parse(line: &[u8]) -> Option<Self> {
        const MICROS_PER_TICK: u64 = 10_000;
        let cpu = number(words(line).next()?.strip_prefix(b"cpu")?)? as u32;
        let column = |at| Some(number(words(line).nth(at)?)? * MICROS_PER_TICK);
        let (nice, idle, waiting_for_io, stolen) = (column(2)?, column(4)?, column(5)?, column(8)?);
        Some(Self { cpu, idle: idle + waiting_for_io, stolen, nice })
    }
}

/// From `/proc/PID/stat`: the CPU of a process whose first thread is runnable.
pub fn running_on(stat: &[u8]) -> Option<u32> {
    let mut fields = words(stat.rsplit(|byte| *byte == b')').next()?);
    fields.next().filter(|state| *state == b"R")?;
    Some(number(fields.nth(35)?)? as u32)
}

/// From `/proc/PID/stat`: a process's group, and how many threads it has.
pub fn group_and_threads(stat: &[u8]) -> Option<(u32, u32)> {
    let mut fields = words(stat.rsplit(|byte| *byte == b')').next()?);
    Some((number(fields.nth(2)?)? as u32, number(fields.nth(14)?)? as u32))
}

/// A cgroup that may have a quota.
#[derive(Debug, PartialEq)]
pub enum CpuCgroup<'a> {
    /// Its path in version 1's `cpu` hierarchy.
    V1(&'a [u8]),
    /// Its path in version 2's hierarchy.
    V2(&'a [u8]),
}

impl<'a> CpuCgroup<'a> {
    /// From `/proc/PID/cgroup`. A controller that version 1 has is missing from version 2.
    pub fn parse(listing: &'a [u8]) -> Option<Self> {
        let path_under = |controller: &[u8]| {
            listing.split(|byte| *byte == b'\n').find_map(|line| {
                let mut fields = line.splitn(3, |byte| *byte == b':').skip(1);
                fields.next()?.split(|byte| *byte == b',').find(|name| *name == controller)?;
                fields.next()
            })
        };
        path_under(b"cpu").map(Self::V1).or_else(|| path_under(b"").map(Self::V2))
    }
}

/// What the priority gate gives a paused job: the kernel's least quota in its longest period, in microseconds.
pub const GATE_QUOTA: (u64, u64) = (1000, 1_000_000);

/// A quota in thousandths of a CPU, from the quota and the period. `None` if there is no limit. A pause is none.
pub fn quota(quota_and_period: &[u8]) -> Option<u32> {
    let mut words = words(quota_and_period);
    let (quota, period) = (number(words.next()?)?, number(words.next()?)?);
    ((quota, period) != GATE_QUOTA).then_some(())?;
    quota.saturating_mul(1000).checked_div(period)?.try_into().ok()
}

/// A cgroup's CPU time in microseconds, from version 2's `cpu.stat` or version 1's `cpuacct.usage`.
pub fn usage(text: &[u8]) -> Option<u64> {
    match words(text).position(|word| word == b"usage_usec") {
        Some(at) => number(words(text).nth(at + 1)?),
        None => Some(number(text)? / 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotas_of_both_versions_are_read() {
        let texts =
            ["150000 100000\n", "50000\n100000\n", "max 100000\n", "-1\n100000\n", "1 0", ""];
        let quotas = texts.map(|text| quota(text.as_bytes()));
        assert_eq!(quotas, [Some(1500), Some(500), None, None, None, None]);
        assert_eq!([usage(b"usage_usec 7\nuser_usec 5\n"), usage(b"7000\n")], [Some(7); 2]);
        let hybrid = b"3:cpuset:/x\n2:cpu,cpuacct:/a:b\n0::/c\n";
        assert_eq!(CpuCgroup::parse(hybrid), Some(CpuCgroup::V1(b"/a:b")));
        assert_eq!(CpuCgroup::parse(b"1:name=systemd:/x\n0::/c\n"), Some(CpuCgroup::V2(b"/c")));
    }

    #[test]
    fn load_is_read() {
        assert_eq!(runnable(b"0.1 0.2 0.3 4/99 1234\n"), Some(4));
        assert_eq!(runnable(b"0.00 0.00 0.00 0/0 0\n"), None);
        let times = CpuTimes::parse(b"cpu12 1 2 3 4 5 6 7 8 0 0");
        assert_eq!(times, Some(CpuTimes { cpu: 12, idle: 90_000, stolen: 80_000, nice: 20_000 }));
        assert_eq!(CpuTimes::parse(b"cpu  1 2 3 4 5 6 7 8 0 0"), None);
        let fields: String = (4..=52).map(|field| format!(" {field}")).collect();
        assert_eq!(running_on(format!("1 (a) S b) R{fields}").as_bytes()), Some(39));
        assert_eq!(running_on(format!("1 (a) R b) S{fields}").as_bytes()), None);
    }
}
