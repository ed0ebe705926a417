//! The page that `--help` prints: the three ways in, and then the other commands by what they are for.

use clap::Command;

const WAYS_IN: [&str; 3] = ["fit", "run", "auto"];
const OTHERS: [(&str, &[&str]); 6] = [
    ("Try it", &["demo", "doctor"]),
    ("Groups", &["exec", "register", "unregister", "off", "on", "restore"]),
    ("Reports", &["status", "top", "explain", "matrix"]),
    ("Service", &["daemon", "check-config", "calibrate", "slurm-agent", "kubernetes"]),
    ("Measure", &["experiment", "stat", "writes"]),
    ("Offline", &["plan", "replay", "simulate"]),
];

/// A template for clap, which cannot group commands itself.
pub fn template(all: &Command) -> String {
    let way_in =
        |name: &str| Some(format!("  {name:<9}{}\n", all.find_subcommand(name)?.get_about()?));
    let others = |(heading, names): (&str, &[&str])| {
        let built = names.iter().copied().filter(|name| all.find_subcommand(name).is_some());
        format!("  {heading:<9}{}\n", built.collect::<Vec<_>>().join(", "))
    };
    format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\nStart with one of these:\n{}\n\
         Other commands, each with its own --help:\n{}\nOptions:\n{{options}}",
        WAYS_IN.into_iter().filter_map(way_in).collect::<String>(),
        OTHERS.map(others).concat(),
    )
}
