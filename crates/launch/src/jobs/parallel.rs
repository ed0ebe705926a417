//! What GNU parallel takes and `run` does not: its flags and placeholders, each with what to write instead. This also
//! tells whether standard input holds values.

use std::io::stdin;
use std::time::Duration;

use api::base::bad;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat, tell};
use rustix::io::ioctl_fionread;

use crate::foreground::terminal::is_in_pipeline;

const COMMANDS_IN_A_FILE: &str =
    "write a whole command on each line of a file, and give that as --file";

const FLAGS: [(&[&str], &str); 13] = [
    (&["-d", "--delimiter"], "end the values with newlines, or with NULs and -0"),
    (&["--xapply"], "write --link"),
    (&["--group"], "write -k"),
    (
        &["--line-buffer", "--linebuffer", "--lb", "-u", "--ungroup"],
        "leave it out, since output comes a line at a time",
    ),
    (&["--bar", "--eta", "--progress"], "leave it out, since progress is shown at a terminal"),
    (&["--joblog", "--resume-failed", "--retry-failed"], "use --results DIR, with --resume"),
    (&["-P", "--max-procs"], "write -j"),
    (&["--memfree"], "write --min-free"),
    (&["--dryrun"], "write --dry-run"),
    (&["--tagstring", "--tag-string"], "write --tag"),
    (
        &["-I", "-i", "--replace", "--plus", "--rpl"],
        "use {}, {1}, {.}, {/}, {//}, {/.}, {#} and {%}",
    ),
    (
        &["-X", "-m", "--xargs", "-n", "-N", "-L", "--max-args", "--pipe", "--pipepart"],
        COMMANDS_IN_A_FILE,
    ),
    (
        &["-q", "--quote", "--wd", "--workdir", "-S", "--sshlogin"],
        "write the quotes, the cd or the ssh in the template",
    ),
];

fn refusal(what: &str, instead: &str) -> anyhow::Error {
    bad(format!("{what} is GNU parallel's, and run lacks it; {instead}"))
}

pub fn refuse_flag(flag: &str) -> Option<anyhow::Error> {
    FLAGS.iter().find(|(names, _)| names.contains(&flag)).map(|(_, instead)| refusal(flag, instead))
}

/// For a flag that both have, as clap names it.
pub fn refuse_value(flag: &str, value: &str) -> Option<anyhow::Error> {
    let (flag, instead) = match flag.split([' ', '[', '=']).next()? {
        "--jobs" if value == "0" || value.starts_with(['+', '-']) => {
            ("-j", "give a number from 1 to 512, or leave it out")
        }
        "--timeout" if value.trim_end_matches('%').parse::<f64>().is_ok() => {
            ("--timeout", "give a unit, as in 10s")
        }
        "--halt" if is_policy(value) => ("--halt", "write --halt or --halt=now"),
        _ => return None,
    };
    Some(refusal(&format!("{flag} {value}"), instead))
}

/// Whether a word is one that GNU parallel's `--halt` takes.
pub fn is_policy(word: &str) -> bool {
    ["now", "soon", "never"].contains(&word.split(',').next().unwrap_or_default())
        || word.trim_end_matches('%').parse::<i8>().is_ok()
}

/// What to write for a placeholder that has no value.
pub fn instead_of(placeholder: &str, lists: usize) -> String {
    let has_number = placeholder[1..].starts_with(|c: char| c.is_ascii_digit() || c == '-');
    match placeholder {
        _ if lists == 0 => {
            "give values after :::, by --csv or through a pipe; they are not read from --file"
                .into()
        }
        _ if placeholder.contains('=') => {
            "let the shell change the value, as in: v={}; CMD \"${v%.gz}\"".into()
        }
        _ if has_number => format!("the lists after ::: are numbered from 1 to {lists}"),
        _ => "the placeholders are {}, {1}, {.}, {/}, {//}, {/.}, {#} and {%}".into(),
    }
}

/// Whether standard input has something for us. A pipe is given this long to show that.
pub fn has_values(patience: Duration) -> bool {
    let (stdin, Ok(file)) = (stdin(), fstat(stdin())) else { return false };
    match FileType::from_raw_mode(file.st_mode) {
        // Whoever has read a part of it, as a `while read` loop does, means the rest for itself.
        FileType::RegularFile => file.st_size > 0 && tell(&stdin) == Ok(0),
        FileType::Fifo => {
            let patience = Timespec::try_from(patience).ok();
            match poll(&mut [PollFd::new(&stdin, PollFlags::IN)], patience.as_ref()) {
                Ok(0) => is_in_pipeline(),
                _ => ioctl_fionread(&stdin).is_ok_and(|waiting| waiting > 0),
            }
        }
        _ => false,
    }
}
