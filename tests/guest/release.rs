//! Each way to install a release, on a machine that has no checkout, and the recipes that need root.

use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::machine::*;
use crate::manual::{README, RECIPES, commands};
use crate::sandbox::*;

/// The tests are root already, and the guest has no `sudo`.
const SUDO: &str = "sudo() { \"$@\"; }";

/// Runs `demo` and `fit` as an ordinary user.
fn use_it(program: &str) {
    let mut sandbox = Sandbox::ordinary_with(program);
    let demo: Value = sandbox.json("demo");
    assert!(demo["verdict"].is_string() && demo["ways"][3]["name"] == "fit", "{demo:#}");
    let job = sandbox.start("SLOW=1 exec $C fit --threads 1 /payload/blas until end");
    let width =
        find("its width", || std::fs::read_link(sandbox.path(&format!("width.{job}"))).ok());
    sandbox.write("end", "");
    assert!(width.as_os_str() == "1" && sandbox.wait(job).success());
}

#[test]
fn the_package_works_and_so_do_the_recipes_for_a_server() {
    let _machine = Machine;
    sh("dpkg -i /payload/release.deb");
    use_it(INSTALLED);
    sh(&format!("{SUDO}\n{}", commands(RECIPES, "A shared server")));
    until("auto to be on", || status()["auto"] == true);
    sh(&format!("{SUDO}\n{}", commands(RECIPES, "Virtual machines")));
    assert_eq!(status()["rules"][0]["name"], "vm");

    let ways_in = commands(README, "Three ways in");
    let mut sandbox = Sandbox::new();
    let auto = sandbox.start(&format!("exec {}", ways_in.lines().last().unwrap()));
    until("it to look", || sandbox.read("out").contains("looking for gangs"));
    kill(auto, Signal::SIGINT);
    assert!(sandbox.wait(auto).success());
}

#[test]
fn the_program_that_cargo_installs_from_git_works() {
    use_it("/payload/from-git");
}

#[test]
fn the_static_archive_works_and_so_does_the_recipe_for_a_container() {
    assert!(in_guest(), "these tests change the machine; start them with tests/guest/run");
    sh(
        "mkdir -p /opt/static /tmp/image/bin; tar -xf /payload/*-linux.tar.gz --strip-components 1 -C /opt/static",
    );
    use_it("/opt/static/bin/consolidator");

    // This image has no C library, and its `python` prints what it was told to preload.
    let python = "/tmp/image/bin/python";
    std::fs::write(python, "#!/bin/busybox sh\necho $LD_PRELOAD; echo $1").unwrap();
    std::fs::set_permissions(python, PermissionsExt::from_mode(0o755)).unwrap();
    sh(
        "cp /bin/busybox /tmp/image/bin; systemctl start docker; tar -C /tmp/image -c . | docker import - my-image",
    );
    let said = sh(&format!("PATH=/opt/static/bin:$PATH\n{}", commands(RECIPES, "A container")));
    sh("systemctl stop docker.socket docker containerd");
    assert!(said.ends_with(".so\ntrain.py"), "{said}");
}
