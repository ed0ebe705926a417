//! Finds loops that only poll, in x86-64 code.
//!
//! Such a loop reads memory, writes none, and carries nothing in a register from one pass to the next. So each
//! pass repeats the last until another thread writes, and that is waiting, whatever program it is in.

use std::ops::Range;

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess,
};

/// The instructions from the target of a short jump backwards at `at` to that jump, if there is one.
fn loop_ending_at(code: &[u8], at: usize) -> Option<Vec<Instruction>> {
    let &[0x70..=0x7f | 0xeb, distance @ 0x80..=0xfd] = code.get(at..at + 2)? else { return None };
    let start = (at + 2).checked_add_signed((distance as i8).into())?;
    let decoder = Decoder::with_ip(64, &code[start..at + 2], start as u64, DecoderOptions::NONE);
    let body = Vec::from_iter(decoder);
    // Otherwise those two bytes are part of another instruction.
    body.last().is_some_and(|last| last.ip() == at as u64).then_some(body)
}

fn only_polls(body: &[Instruction]) -> bool {
    let (mut factory, mut reads_memory) = (InstructionInfoFactory::new(), false);
    // What a pass reads before it has written it, and what it writes: registers, and flags.
    let (mut inputs, mut written) = (Vec::new(), Vec::new());
    let (mut input_flags, mut written_flags) = (0, 0);
    for (at, instruction) in body.iter().enumerate() {
        let stays = match instruction.flow_control() {
            FlowControl::Next | FlowControl::ConditionalBranch => true,
            flow => flow == FlowControl::UnconditionalBranch && at + 1 == body.len(),
        };
        let info = factory.info(instruction);
        if !stays || info.used_memory().iter().any(|it| it.access() != OpAccess::Read) {
            return false;
        }
        reads_memory |= !info.used_memory().is_empty();
        let used =
            || info.used_registers().iter().map(|it| (it.register().full_register(), it.access()));
        let read = used().filter(|(_, access)| *access != OpAccess::Write).map(|(it, _)| it);
        inputs.extend(read.filter(|register| !written.contains(register)));
        let changed =
            used().filter(|(_, access)| !matches!(access, OpAccess::Read | OpAccess::CondRead));
        written.extend(changed.map(|(register, _)| register));
        input_flags |= instruction.rflags_read() & !written_flags;
        written_flags |= instruction.rflags_modified();
    }
    reads_memory
        && input_flags & written_flags == 0
        && !inputs.iter().any(|it| written.contains(it))
}

/// Whether some of these bytes of `code` are in such a loop.
pub(crate) fn is_polling(code: &[u8], bytes: Range<usize>) -> bool {
    let loops =
        (bytes.start.saturating_sub(1)..code.len()).filter_map(|at| loop_ending_at(code, at));
    loops.filter(|body| body[0].ip() < bytes.end as u64).any(|body| only_polls(&body))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// The machine code of a C function's body.
    fn compiled(body: &str, level: &str) -> Vec<u8> {
        let dir = tempfile::tempdir().unwrap();
        let start = "struct node { struct node *next; long value; };
            long f(volatile long *p, long n, struct node *list, double *x) { long sum = 0;";
        std::fs::write(dir.path().join("f.c"), format!("{start} {body} return sum; }}")).unwrap();
        let script = format!("cc {level} -c f.c && objcopy -O binary -j .text f.o code");
        assert!(
            Command::new("sh").args(["-c", &script]).current_dir(&dir).status().unwrap().success()
        );
        std::fs::read(dir.path().join("code")).unwrap()
    }

    #[test]
    fn loops_that_wait_for_memory_are_told_from_loops_that_read_it() {
        for (body, waits) in [
            ("while (*p < n);", true),
            ("while (!p[0] && p[1] != n);", true),
            ("while (__atomic_load_n(p + n, __ATOMIC_ACQUIRE) & 4);", true),
            ("while (p[sum] != n) sum++;", false),
            ("while (list->next) list = list->next; sum = list->value;", false),
            ("while (*p < n) ++*p;", false),
            ("double y = 0; while (y < n) y += *(volatile double *)x; sum = y;", false),
            ("for (long at = 0; at < n; at++) sum += *p;", false),
        ] {
            for level in ["-O0", "-Os", "-O2"] {
                let code = compiled(body, level);
                assert_eq!(is_polling(&code, 0..code.len()), waits, "{level} {body}");
            }
        }
    }

    #[test]
    fn the_code_beside_such_a_loop_is_not_in_it() {
        let code = [&[0x90; 16][..], &[0x48, 0x39, 0x37, 0x7c, 0xfb], &[0x90; 16]].concat();
        let found = [0..16, 1..17, 20..36, 21..37].map(|bytes| is_polling(&code, bytes));
        assert_eq!(found, [false, true, true, false]);
    }
}
