//! What a newcomer types first: `--help`, and the commands of the README and the recipes. Those that
//! need a machine of their own are in the guest's `release` tests.

use crate::manual::{README, RECIPES, commands};
use crate::sandbox::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
/// Notes its name, its argument, and whether it is fitted.
const PROGRAM: &str = "import os, sys
with open('ran', 'a') as ran:
    print(*sys.argv, 'fitted' if os.environ.get('CONSOLIDATOR_FIT') == 'follow' else 'plain', file=ran)";

/// Types a script, and returns what it printed and the programs that ran.
#[track_caller]
fn typed(sandbox: &Sandbox, script: &str) -> (String, Vec<String>) {
    let path = format!("$(dirname $C):${{CARGO_TARGET_DIR:-{ROOT}/target}}/wheels/bin:$PATH");
    let output =
        sandbox.shell(&format!("set -e; PATH={path}; :>ran\n{script}\nwait")).output().unwrap();
    assert!(output.status.success(), "{script}: {}{}", stdout(&output), stderr(&output));
    let mut ran: Vec<String> = sandbox.read("ran").lines().map(String::from).collect();
    ran.sort();
    (stdout(&output), ran)
}

#[test]
#[ignore = "it needs Python's wheels; `tests/run --all` runs it"]
fn the_readmes_and_the_recipes_commands_work_as_typed() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    for name in ["pool.py", "train.py", "plot.py", "serve.py", "solve.py"] {
        sandbox.write(name, PROGRAM);
    }
    sandbox.write(
        "test_it.py",
        format!("def test_it():\n    exec({:?})", PROGRAM.replace("*sys.argv", "'test'")),
    );
    // Plain `auto` would reach processes that are not this test's.
    let first = commands(README, "Three ways in")
        .replace("consolidator auto", "consolidator auto --dry-run --duration 250ms --below $$");
    for (script, ran) in [
        (first, &["solve.py plain", "test fitted", "train.py plain"][..]),
        (commands(RECIPES, "A process pool"), &["pool.py fitted"]),
        (
            commands(RECIPES, "A test suite") + "\npython plot.py",
            &["plot.py fitted", "test fitted"],
        ),
        (
            commands(RECIPES, "A sweep"),
            &["train.py 0.1 fitted", "train.py 0.3 fitted", "train.py 1 fitted"],
        ),
        (commands(RECIPES, "A sweep"), &[]),
        (
            commands(RECIPES, "PyTorch and ONNX Runtime workers"),
            &["serve.py fitted", "train.py 1 fitted", "train.py 2 fitted"],
        ),
        (commands(RECIPES, "An urgent job"), &["plot.py plain", "train.py plain"]),
    ] {
        assert_eq!(typed(&sandbox, &script).1, ran, "{script}");
    }
}

#[test]
fn the_readmes_experiment_needs_nothing_installed_and_opens_with_a_verdict() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let command = commands(README, "Try it on your own work");
    let (text, _) = typed(&sandbox, &format!("{command} --quick --set STEPS=20"));
    sandbox.refuses("experiment init", "File exists");
    assert!(text.lines().nth(1).unwrap().starts_with("In a single round, "), "{text}");
    assert!(
        sandbox
            .read("first-quick-results/report.html")
            .contains("</h1><p class=\"verdict\">In a single")
    );
}

#[test]
fn help_fits_a_screen_and_names_every_command_with_the_three_ways_in_first() {
    let sandbox = Sandbox::new();
    let help = stdout(&sandbox.ok("--help"));
    assert!(help.lines().count() <= 24 && help.lines().all(|line| line.len() <= 100), "{help}");
    let listed = help.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    assert_eq!(listed.take(3).collect::<Vec<_>>(), ["fit", "run", "auto"]);
    sandbox.ok("manuals man");
    let pages = stdout(&sandbox.shell("cd man; ls consolidator-*.1").output().unwrap());
    let names = pages.lines().map(|page| &page["consolidator-".len()..page.len() - ".1".len()]);
    let names: Vec<&str> = names.filter(|name| !name.starts_with("experiment-")).collect();
    let missing = |name: &&&str| !help.split([' ', ',', '\n']).any(|word| word == **name);
    assert_eq!((names.len() > 20, names.iter().find(missing)), (true, None));
}

#[test]
fn the_reference_is_what_the_program_writes() {
    let sandbox = Sandbox::new();
    sandbox.ok("manuals man");
    // A build without the agent has one section fewer.
    let sections = |page: &str| -> Vec<String> {
        let is_built =
            |it: &&str| cfg!(feature = "kubernetes") || !it.starts_with("consolidator kubernetes");
        page.split("\n## ").filter(is_built).map(String::from).collect()
    };
    let (written, kept) =
        (sandbox.read("man/reference.md"), include_str!("../../docs/reference.md"));
    assert!(
        sections(&written) == sections(kept),
        "write docs/reference.md again, as its first lines say"
    );
}

/// The words of a line up to the first that may differ between runs. Numbers are all alike.
fn opening(line: &str) -> String {
    let stable = line.split([',', '(']).next().unwrap().split(". ").next().unwrap();
    let digits = regex_lite::Regex::new(r"(over )?\b[\d.]+").unwrap();
    let words = digits.replace_all(stable, "N");
    words.split_whitespace().take(7).collect::<Vec<_>>().join(" ")
}

#[test]
#[ignore = "it needs Python's wheels; `tests/run --all` runs it"]
fn the_guides_output_is_what_its_commands_print() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    if crate::fit::support::several_cpus().is_none() {
        return;
    }
    sandbox.write("solve.py", include_str!("../../docs/guide/solve.py"));
    for heading in ["Will anything help?", "What does `fit` do?", "Many runs"] {
        let shown = commands(include_str!("../../docs/guide.md"), heading);
        let (command, output) = shown.strip_prefix("$ ").unwrap().split_once('\n').unwrap();
        let printed = typed(&sandbox, &format!("{command} 2>&1")).0;
        for line in output.lines() {
            let is_there = match line {
                // Either of two ways may win.
                _ if line.contains("was fastest") => {
                    printed.contains("as fast as the command as it is")
                }
                _ if line.starts_with(' ') => printed.trim_end().ends_with("python solve.py 0"),
                // The program's results are exact.
                _ if line.contains("426.") || line.contains("427.") => printed.contains(line),
                _ => printed.lines().any(|it| {
                    opening(it).starts_with(opening(line).trim_end_matches(['x', '-', ' ']))
                }),
            };
            assert!(is_there, "{line:?} is not in:\n{printed}");
        }
    }
}
