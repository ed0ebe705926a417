//! The ways to run a command or a batch, each with the line that a user would type for it.

use std::ffi::OsString;
use std::path::Path;

use api::base::{bad, tame_line};
use api::config::preferences::Preferences;
use launch::jobs::shell::{self, Shell};

/// More jobs than this are a sweep, of which a sample is enough to compare.
const MOST_JOBS: usize = 64;

type Variables = &'static [(&'static str, &'static str)];

/// These two are what an expert would set by hand. They need nothing of ours.
const ONE_THREAD: Variables = &[
    ("OMP_NUM_THREADS", "1"),
    ("OPENBLAS_NUM_THREADS", "1"),
    ("MKL_NUM_THREADS", "1"),
    ("NUMBA_NUM_THREADS", "1"),
    ("ORT_INTRA_OP_NUM_THREADS", "1"),
    ("LLAMA_ARG_THREADS", "1"),
];
const CALM: Variables = &[
    ("OMP_WAIT_POLICY", "passive"),
    ("OPENBLAS_THREAD_TIMEOUT", "4"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
    (fit::settings::MPICH_THROTTLE, "1"),
    ("MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "10"),
];

pub struct Way {
    pub name: &'static str,
    /// What a sentence calls it.
    pub title: &'static str,
    /// It is not much slower than the best, whatever the work.
    pub is_safe: bool,
    pub variables: Variables,
    pub argv: Vec<OsString>,
    pub line: String,
}

/// Quotes each word for a shell.
fn typed(words: &[OsString]) -> String {
    let quote = |word: &OsString| {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "%+,-./:=@_".contains(c);
        let spelt = |byte: &u8| match byte {
            b'\n' => "\\n".into(),
            b' '..=b'~' if !b"\\'".contains(byte) => char::from(*byte).to_string(),
            _ => format!("\\{byte:03o}"),
        };
        match word.to_str().filter(|text| !text.contains(char::is_control)) {
            Some(text) if !text.is_empty() && text.chars().all(is_plain) => text.into(),
            // Unlike `shlex`'s choice of quotes, these are safe from an interactive shell's `!`.
            Some(text) => format!("'{}'", text.replace('\'', "'\\''")),
            None => format!("$'{}'", word.as_encoded_bytes().iter().map(spelt).collect::<String>()),
        }
    };
    Vec::from_iter(words.iter().map(quote)).join(" ")
}

fn words<const N: usize>(words: [&str; N]) -> Vec<OsString> {
    words.map(OsString::from).into()
}

/// Starts this very program.
fn ours(arguments: Vec<OsString>) -> Vec<OsString> {
    [vec![format!("/proc/{}/exe", std::process::id()).into()], arguments].concat()
}

fn of_command(command: &[OsString]) -> anyhow::Result<Vec<Way>> {
    let command = match command {
        [program, ..] if shell::find(Path::new(program)).is_some() => command.to_vec(),
        [line] if line.as_encoded_bytes().contains(&b' ') => Shell::choose(None)?.command(line),
        _ => return Err(bad(format!("{} is not a program", tame_line(&typed(&command[..1]))))),
    };
    let line = typed(&command);
    let by_hand = |name, title, variables: Variables| {
        let settings = variables.iter().map(|(name, value)| format!("{name}={value} "));
        let line = settings.collect::<String>() + &line;
        Way { name, title, is_safe: false, variables, argv: command.clone(), line }
    };
    let dashes = if line.starts_with('-') { "-- " } else { "" };
    let fitted = Way {
        is_safe: true,
        argv: ours([words(["fit", "--"]), command.clone()].concat()),
        line: format!("consolidator fit {dashes}{line}"),
        ..by_hand("fit", "`fit`", &[])
    };
    Ok(vec![
        by_hand("plain", "the command as it is", &[]),
        fitted,
        by_hand("one-thread", "one thread for each pool", ONE_THREAD),
        by_hand("calm", "calm waiting", CALM),
    ])
}

fn of_batch(jobs: &[OsString]) -> anyhow::Result<Vec<Way>> {
    if !(2..=MOST_JOBS).contains(&jobs.len()) {
        return Err(bad(format!("--batch takes from 2 to {MOST_JOBS} commands, each in quotes")));
    }
    let is_flag = |job: &&OsString| job.as_encoded_bytes().starts_with(b"-") || *job == ":::";
    if let Some(word) = jobs.iter().find(is_flag) {
        return Err(bad(format!("{word:?} would be run as a job; put flags before the commands")));
    }
    let shell = Shell::choose(None)?.command("".as_ref());
    let (program, start) = (&shell[0], typed(&shell[..shell.len() - 1]));
    let lines = Vec::from_iter(jobs.iter().map(|job| {
        let job = job.to_string_lossy();
        // A list needs brackets to be one job, and a comment would hide what follows it.
        match job.contains(|c: char| c == '#' || c.is_control()) {
            true => format!("{start} {}", typed(&words([&job]))),
            false if job.contains([';', '&']) => format!("( {job} )"),
            false => job.into_owned(),
        }
    }));
    let by_shell = |name, title, is_safe, script: String, line| {
        let argv = [words(["/bin/sh", "-c", &script, "sh"]), jobs.to_vec()].concat();
        Way { name, title, is_safe, variables: &[], argv, line }
    };
    let by_run = |name, title, flag, shown: &str| Way {
        name,
        title,
        is_safe: false,
        variables: &[],
        // It has a daemon of its own, so no run learns from an earlier one.
        argv: ours(
            [
                &words(["run", flag, "--no-memory", "--shell"])[..],
                std::slice::from_ref(program),
                jobs,
            ]
            .concat(),
        ),
        line: format!("consolidator run {shown}{}", typed(jobs)),
    };
    let at_once = format!(
        "all=; for job; do {start} \"$job\" & all=\"$all $!\"; done; for job in $all; do wait $job || exit; done"
    );
    let in_turn = format!("for job; do {start} \"$job\" || exit; done");
    Ok(vec![
        by_shell(
            "plain",
            "starting them all with `&`",
            false,
            at_once,
            lines.join(" & ") + " & wait",
        ),
        by_shell("loop", "one job after another", true, in_turn, lines.join("; ")),
        by_run("run", "`run`", "--no-fit", if Preferences::load()?.fit { "--no-fit " } else { "" }),
        by_run("fit", "`run --fit`", "--fit", "--fit "),
    ])
}

/// The library is then in every program, and does nothing once this variable is unset.
pub fn is_in_fitted_shell() -> bool {
    std::env::var_os(fit::settings::MODE).is_some_and(|mode| mode != "off")
}

/// The first is `plain`, against which the others are judged.
pub fn list(is_batch: bool, command: &[OsString], skip: &[String]) -> anyhow::Result<Vec<Way>> {
    let mut ways = if is_batch { of_batch(command) } else { of_command(command) }?;
    let others = Vec::from_iter(ways[1..].iter().map(|way| way.name));
    if is_in_fitted_shell() {
        for way in ways.iter_mut().filter(|way| way.name != "fit") {
            way.line = format!("(unset {}; {})", fit::settings::MODE, way.line);
        }
    }
    ways.retain(|way| !skip.iter().any(|name| name == way.name));
    match ways.len() > 1 && skip.iter().all(|name| others.contains(&&**name)) {
        true => Ok(ways),
        false => Err(bad(format!("--skip takes one or two of {}", others.join(", ")))),
    }
}
