//! The commands that the manual shows, so that tests can type them.

pub const README: &str = include_str!("../../README.md");
pub const RECIPES: &str = include_str!("../../docs/recipes.md");

/// The indented lines between this heading and the next, as a script.
#[track_caller]
pub fn commands(page: &str, heading: &str) -> String {
    let below =
        page.lines().skip_while(|line| line.trim_start_matches(['#', ' ']) != heading).skip(1);
    let section = below.take_while(|line| !line.starts_with('#'));
    let lines: Vec<&str> = section.filter_map(|line| line.strip_prefix("    ")).collect();
    assert!(!lines.is_empty(), "there are no commands under {heading:?}");
    lines.join("\n")
}
