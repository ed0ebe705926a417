//! Reads a seccomp filter, to find out whether it could kill a program for one of the library's calls.

use crate::calls;

/// One instruction, as the kernel's `sock_filter`: its code, its two jumps and its constant.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Step(pub u16, pub [u8; 2], pub u32);

const LOAD: u16 = 0x20;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_GREATER: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;
const ERRNO_LOG_AND_ALLOW: [u32; 3] = [0x0005, 0x7ffc, 0x7fff];
const OUR_ARCHITECTURE: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };
/// After so many tests of arguments on the ways through it, a filter is taken to be fatal.
const MOST_BRANCHES: u32 = 64;

/// Follows the filter for one call. Where it tests an argument, both ways are followed.
fn is_harmless(mut steps: &[Step], call: u32, branches: &mut u32) -> Option<()> {
    let mut known = None;
    loop {
        let (Step(code, [yes, no], constant), rest) = steps.split_first()?;
        let skip = match (*code, known) {
            (RETURN, _) => return ERRNO_LOG_AND_ALLOW.contains(&(constant >> 16)).then_some(()),
            (JUMP, _) => *constant,
            (IF_EQUAL, Some(value)) => u32::from(if value == *constant { *yes } else { *no }),
            (IF_GREATER, Some(value)) => u32::from(if value > *constant { *yes } else { *no }),
            (IF_AT_LEAST, Some(value)) => u32::from(if value >= *constant { *yes } else { *no }),
            _ if code & 7 == JUMP => {
                *branches = branches.checked_sub(1)?;
                is_harmless(rest.get(usize::from(*yes)..)?, call, branches)?;
                u32::from(*no)
            }
            _ if code & 7 == RETURN => return None,
            _ => {
                let loaded =
                    [(0, call), (4, OUR_ARCHITECTURE)].into_iter().find(|(at, _)| at == constant);
                known = loaded.filter(|_| *code == LOAD).map(|(_, value)| value);
                0
            }
        };
        steps = rest.get(skip as usize..)?;
    }
}

/// Whether it can do more to a call of ours than make it fail.
pub fn can_kill(filter: &[Step]) -> bool {
    calls::ALL
        .iter()
        .any(|call| is_harmless(filter, *call as u32, &mut { MOST_BRANCHES }).is_none())
}

/// From a line of `/proc/PID/status`: how many filters the process has. Before Linux 5.9 only the
/// first of these lines is there, which tells whether it has any.
pub fn filters(line: &[u8]) -> Option<u64> {
    let mode = line.strip_prefix(b"Seccomp:").and_then(crate::kernel::number);
    mode.map(|mode| mode.min(1))
        .or_else(|| crate::kernel::number(line.strip_prefix(b"Seccomp_filters:")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALLOW: Step = Step(RETURN, [0; 2], 0x7fff_0000);
    const ERRNO: Step = Step(RETURN, [0; 2], 0x0005_0001);
    const KILL: Step = Step(RETURN, [0; 2], 0);

    /// As libseccomp writes one, which kills for any other architecture.
    fn filter(call: usize, then: &[Step]) -> Vec<Step> {
        let start = [
            Step(LOAD, [0; 2], 4),
            Step(IF_EQUAL, [1, 0], OUR_ARCHITECTURE),
            KILL,
            Step(LOAD, [0; 2], 0),
        ];
        [&start[..], &[Step(IF_EQUAL, [0, then.len() as u8], call as u32)], then, &[ALLOW]].concat()
    }

    #[test]
    fn only_what_it_does_to_our_calls_counts() {
        let by_argument = [Step(LOAD, [0; 2], 16), Step(IF_EQUAL, [0, 1], 7), KILL];
        assert!(!can_kill(&filter(calls::UNSHARE, &[ERRNO])) && !can_kill(&filter(999, &[KILL])));
        assert!(
            can_kill(&filter(calls::UNSHARE, &[KILL]))
                && can_kill(&filter(calls::PRCTL, &by_argument))
        );
        assert!(can_kill(&[]) && can_kill(&[Step(0x16, [0; 2], 0x7fff_0000)]));
    }
}
