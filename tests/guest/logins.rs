//! Users who are logged in at a terminal.

use crate::machine::*;
use crate::sandbox::*;

pub const USERS: [u32; 2] = [1001, 1002];

/// Logs the user in, and types a command into an interactive shell. Returns its process. What the terminal
/// shows goes to `/tmp/NAME.screen`.
pub fn type_in(uid: u32, name: &str, command: &str) -> u32 {
    let typed = format!("cd; sh -c 'echo $$ >/tmp/{name}.pid; exec {command}'\n");
    std::fs::write(format!("/tmp/{name}.typed"), typed).unwrap();
    let terminal = format!(
        "(cat /tmp/{name}.typed; sleep 600) | script -qfc \"bash --norc -i\" /tmp/{name}.screen"
    );
    sh(&format!(
        "id {uid} || useradd --uid {uid} --create-home user{uid}; rm -f /tmp/{name}.pid /tmp/{name}.screen
         systemd-run --quiet --collect --unit job-{name} --uid {uid} -p PAMName=login sh -c '{terminal}'"
    ));
    find("the job", || {
        std::fs::read_to_string(format!("/tmp/{name}.pid")).ok()?.trim().parse().ok()
    })
}

pub fn screen(name: &str) -> String {
    std::fs::read_to_string(format!("/tmp/{name}.screen")).unwrap()
}

/// Ends the users' sessions, even if the test fails.
pub struct Logout;

impl Drop for Logout {
    fn drop(&mut self) {
        for uid in USERS {
            try_sh(&format!("loginctl kill-user --signal KILL {uid}"));
        }
    }
}
