//! Writes the man pages and the shell completions, for a package.

use std::fs;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::command::Cli;

pub fn main(dir: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(dir)?;
    clap_mangen::generate_to(Cli::command(), dir)?;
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
