//! The wheel, as pip installs it where there is no Rust. `tests/run --all` builds it, and then runs these.

use serde_json::Value;

use crate::fit::support::*;
use crate::manual::{RECIPES, commands};
use crate::sandbox::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn target() -> String {
    std::env::var("CARGO_TARGET_DIR").unwrap_or(format!("{ROOT}/target"))
}

/// Copies the wheel into the sandbox, as `$W`, and runs a script with none of the tests' programs on its path.
#[track_caller]
fn typed(sandbox: &Sandbox, script: &str) -> String {
    let built = format!("{}/wheel/{}", target(), std::env::consts::ARCH);
    let wheel =
        std::fs::read_dir(built).expect("run packaging/build-wheel").next().unwrap().unwrap();
    std::fs::copy(wheel.path(), sandbox.path(wheel.file_name().to_str().unwrap())).unwrap();
    let start = "set -e; W=$(ls $PWD/*.whl); PATH=$PWD/venv/bin:/usr/bin:/bin; unset C";
    let mut shell = sandbox.shell(&format!("{start}\n{script}"));
    let output = shell.env("T", target()).env("P", PROGRAMS).output().unwrap();
    assert!(output.status.success(), "{script}: {}{}", stdout(&output), stderr(&output));
    stdout(&output).trim_end().into()
}

/// A virtual environment that has the wheel, and sees NumPy, pytest and ipykernel.
fn with_libraries() -> Sandbox {
    let sandbox = Sandbox::new();
    typed(
        &sandbox,
        "python3 -m venv --without-pip venv; $T/wheels/bin/pip -q --python venv/bin/python install --no-index $W
        echo $T/wheels/lib/*/site-packages >$(echo venv/lib/*/site-packages)/others.pth",
    );
    sandbox
}

#[test]
#[ignore = "it needs the wheel; `tests/run --all` runs it"]
fn an_ordinary_user_installs_it_and_the_demo_shows_a_gain_with_no_cgroup_or_perf() {
    let (_machine, sandbox) = (own_machine(), Sandbox::ordinary());
    sandbox.write("deny_perf.py", include_str!("../../benches/deny_perf.py"));
    sandbox.write("team.c", include_str!("../programs/team.c"));
    let script = "if command -v cargo rustc; then exit 1; fi; python3 -m venv venv; pip -q install --no-index $W
        gcc -fopenmp team.c -o team; consolidator fit --threads 3 ./team; consolidator experiment init
        python -m consolidator compare --json --time 1s true >compared; test -s first.toml";
    assert_eq!(typed(&sandbox, script), "3 3");
    assert!(sandbox.read("compared").contains("\"winner\": null"));
    let demo = typed(&sandbox, "python deny_perf.py venv/bin/consolidator demo --json");
    let demo: Value = serde_json::from_str(&demo).unwrap();
    let has_gain = demo["winner"].is_string() && demo["speedup"].as_f64() > Some(1.2);
    assert!(several_cpus().is_none() || has_gain, "{demo:#}");
}

#[test]
#[ignore = "it needs the wheel; `tests/run --all` runs it"]
fn pipx_and_uvx_run_it_and_it_is_tagged_for_old_and_musl_systems() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let script = "PATH=$PATH:$T/installers/bin; uvx -q --offline --from $W consolidator fit echo uvx
        pipx install --quiet $W >/dev/null; .local/bin/consolidator fit echo pipx
        for tag in manylinux2014 musllinux_1_1; do
            $T/installers/bin/pip -q download --no-index --no-deps --platform ${tag}_$(uname -m) -d $tag $W
        done";
    assert_eq!(typed(&sandbox, script), "uvx\npipx");
}

#[test]
#[ignore = "it needs the wheel; `tests/run --all` runs it"]
fn a_running_process_is_fitted_and_its_limits_stand_also_on_an_old_glibc() {
    let (_machine, sandbox) = (own_machine(), with_libraries());
    if several_cpus().is_none() {
        return;
    }
    assert_eq!(typed(&sandbox, "python $P/attached.py later"), "all as it should be");
    // This has the OpenBLAS whose pool must start at its full width.
    let with =
        |numpy: &str| format!("export PYTHONPATH=$(echo $T/numpy-{numpy}/lib/*/site-packages)");
    assert_eq!(
        typed(&sandbox, &format!("{}; python $P/attached.py", with("2.2.1"))),
        "all as it should be"
    );
    sandbox.write(
        "main.c",
        "int Py_BytesMain(int, char **); int main(int c, char **v) { return Py_BytesMain(c, v); }",
    );
    let old = format!(
        "{}:$(echo $PWD/venv/lib/*/site-packages); old=$T/old-glibc; root=$(echo $old/*-conda-linux-gnu/sysroot)
        gcc --sysroot=$root -B$root/usr/lib64 -L$root/lib64 -no-pie main.c -L$old/lib -lpython3.11 -o old-python \\
            -Wl,--dynamic-linker=$root/lib64/ld-2.17.so,--disable-new-dtags,-rpath=$root/lib64:$old/lib
        export PYTHONHOME=$old; ./old-python $P/attached.py
        consolidator fit --threads 1 ./old-python -c 'import numpy, os, threadpoolctl
print(os.confstr(\"CS_GNU_LIBC_VERSION\"), threadpoolctl.threadpool_info()[0][\"num_threads\"])'",
        with("1.26.4")
    );
    assert_eq!(typed(&sandbox, &old), "all as it should be\nglibc 2.17 1");
}

#[test]
#[ignore = "it needs the wheel; `tests/run --all` runs it"]
fn a_notebook_is_fitted_by_the_extension_or_by_its_kernel() {
    let (_machine, sandbox) = (share_machine(), with_libraries());
    let recipe = commands(RECIPES, "A notebook");
    let (magic, install) = recipe.split_once('\n').unwrap();
    let notebook = "python $P/notebook.py";
    let script = format!(
        "python -m ipykernel install --user >&2; {notebook} python3 'import numpy' '{magic}' 2>&1"
    );
    let text = typed(&sandbox, &script);
    assert!(text.contains("consolidator: fitted OpenBLAS"), "{text}");
    let text = typed(&sandbox, &format!("{install}; {notebook} python3-fitted '{magic}' 2>&1"));
    assert!(text.contains("was started under `fit`"), "{text}");
}

#[test]
#[ignore = "it needs the wheel; `tests/run --all` runs it"]
fn pytest_is_fitted_only_with_the_flag_and_then_has_a_worker_for_each_cpu_of_a_quota() {
    let (_machine, sandbox) = (share_machine(), with_libraries());
    sandbox.write(
        "test_it.py",
        "import os\ndef test_it():\n    fitted = 'libconsolidator-fit' in open('/proc/self/maps').read()
    print(fitted, os.environ['PYTEST_XDIST_WORKER_COUNT'], file=open('seen', 'w'))",
    );
    let seen = |command: &str| typed(&sandbox, &format!("sh -c '{command}' >&2; cat seen"));
    assert_eq!(seen("python -m pytest -n 2"), "False 2");
    assert_eq!(seen("taskset -c 0 python -m pytest --fit -n auto"), "True 1");
    let (Some(_), Some(quota)) = (several_cpus(), Quota::new()) else { return };
    assert_eq!(seen(&quota.run("python -m pytest --fit -n auto")), "True 1");
}

#[test]
#[ignore = "it needs the wheel; `tests/run --all` runs it"]
fn the_actions_step_fits_the_steps_after_it() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let step =
        include_str!("../../action.yml").lines().find_map(|line| line.trim().strip_prefix("run: "));
    let runner =
        format!("RUNNER_TEMP=$PWD GITHUB_ENV=env GITHUB_PATH=path GITHUB_ACTION_PATH={ROOT}");
    typed(&sandbox, &format!("{runner} PACKAGE=$W bash -c {}", step.unwrap()));
    let (variables, mut later) =
        (sandbox.read("env"), sandbox.shell("grep -c consolidator /proc/self/maps"));
    for [start, value, end] in variables.lines().collect::<Vec<_>>().as_chunks().0 {
        later.env(start.strip_suffix(&format!("<<{end}")).unwrap(), value);
    }
    assert!(later.status().unwrap().success(), "{variables}");
    assert_eq!(said(&sandbox, "ls $(cat path)"), "consolidator");
}

#[test]
#[ignore = "it builds the program again; `tests/run --long` runs it"]
fn pip_builds_it_from_a_git_url() {
    let sandbox = Sandbox::new();
    let mut pip = sandbox.shell(&format!(
        "set -e; python3 -m venv venv; venv/bin/pip -q install git+file://$(realpath {ROOT})
        venv/bin/python -c 'import consolidator; print(consolidator.fit())'"
    ));
    let output = pip
        .env("HOME", std::env::home_dir().unwrap())
        .env("CARGO_TARGET_DIR", target())
        .output()
        .unwrap();
    assert!(stdout(&output).starts_with("consolidator: fitted"), "{}", stderr(&output));
}
