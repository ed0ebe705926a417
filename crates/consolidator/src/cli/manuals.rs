//! Writes the man pages and the shell completions for a package, and the manual's reference.

use std::fs;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::command::Cli;

/// A section for this command, with what its `--help` prints, and one for each that is below it.
fn describe(command: &mut clap::Command, page: &mut String) {
    let name = command.get_bin_name().unwrap_or_default().to_owned();
    let help = command.render_help().to_string();
    let lines = help.lines().map(|line| format!("    {line}").trim_end().to_owned() + "\n");
    *page += &format!("\n## {name}\n\n{}", lines.collect::<String>());
    let below =
        command.get_subcommands_mut().filter(|it| !it.is_hide_set() && it.get_name() != "help");
    below.for_each(|command| describe(command, page));
}

fn reference() -> String {
    let mut page = String::from(
        "# Reference\n\nThis is each command's `--help`. `consolidator manuals DIR` writes this page, so do not edit it.\n",
    );
    let mut all = Cli::command();
    all.build();
    all.get_subcommands_mut().filter(|it| !it.is_hide_set()).for_each(|it| describe(it, &mut page));
    page
}

pub fn main(dir: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(dir)?;
    clap_mangen::generate_to(Cli::command(), dir)?;
    fs::write(dir.join("reference.md"), reference())?;
    // The generators would offer the hidden helpers too.
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let bare = clap::Command::new("consolidator").version(env!("CARGO_PKG_VERSION"));
    let mut command = bare.disable_help_subcommand(true).subcommands(shown);
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command, "consolidator", dir)?;
    }
    Ok(())
}
