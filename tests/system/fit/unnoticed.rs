//! Sandboxes, debuggers and build tools find no trace of the library.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use super::support::*;
use crate::sandbox::*;

const SANDBOXED: &str = "gcc -O1 -fopenmp $P/sandboxed.c -o teams && gcc $P/sandboxed.c -o serial";

#[test]
fn a_seccomp_filter_kills_nothing_for_a_call_of_ours() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    if !builds(&sandbox, &format!("{SANDBOXED} && gcc -static $P/sandboxed.c -o static")) {
        return;
    }
    for script in [
        "FIT ./teams no-open team",
        "FIT ./teams team no-open team fork",
        "FIT ./teams team only-compute team",
        "FIT ./serial no-open fork",
        "FIT ./serial strict leave",
        "FIT ./serial multiply only-compute multiply",
        "FIT ./serial no-watcher multiply",
        "FIT ./serial no-watcher exec ./serial multiply",
        "FIT ./static no-watcher exec ./serial multiply",
        "./serial no-watcher exec FIT ./serial multiply",
    ] {
        assert_unchanged(&sandbox, script);
    }
    let refused =
        sandbox.shell("./serial no-watcher exec $C fit --threads 1 true").output().unwrap();
    assert!(!refused.status.success() && stderr(&refused).contains("seccomp"), "{refused:?}");
}

#[test]
fn a_program_with_no_runtime_makes_no_system_call_for_us() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    if !builds(&sandbox, &format!("{SANDBOXED} && strace -V")) {
        return;
    }
    let calls = |fit: &str| {
        said(
            &sandbox,
            &format!(
                "{fit} strace -qff -o calls ./serial fork; cat calls.* | sed 's/(.*//' | sort; rm calls.*"
            ),
        )
    };
    let loads_a_library = [
        "readlink",
        "openat",
        "read",
        "pread64",
        "newfstatat",
        "fstat",
        "mmap",
        "mprotect",
        "close",
    ];
    let own = |calls: &str| {
        calls
            .lines()
            .filter(|call| !loads_a_library.contains(call) && !call.starts_with("---"))
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let (plain, fitted) = (calls(""), calls("$C fit"));
    assert_eq!(own(&plain), own(&fitted));
    assert_eq!(plain.matches("openat").count() + 1, fitted.matches("openat").count());
}

#[test]
fn the_loader_lists_the_same_libraries() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let loader = "$(ldd /bin/true | grep -o '/[^ ]*/ld-[^ ]*')";
    for list in [
        "ldd /bin/true".into(),
        "env LD_TRACE_LOADED_OBJECTS=1 /bin/true".into(),
        format!("env {loader} --list /bin/true"),
    ] {
        assert_unchanged(&sandbox, &format!("FIT {list} | cut -d'(' -f1"));
    }
}

#[test]
fn an_mpi_launcher_that_is_given_hosts_sends_them_the_silent_form() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    sandbox.copy("/bin/sh", "mpiexec");
    let is_silent = |command: &str, flags: &str| {
        let look = format!("$C fit {command} -c 'echo $LD_PRELOAD' x {flags}");
        said(&sandbox, &look) == ::fit::settings::ALIAS
    };
    assert!(is_silent("./mpiexec", "-hosts a,b") && is_silent("env PBS_NODEFILE=f ./mpiexec", ""));
    assert!(!is_silent("./mpiexec", "-n 2") && !is_silent("sh", "-hosts a,b"));
}

#[test]
fn a_saved_environment_is_silent_where_the_library_is_not() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    sandbox.copy("/usr/bin/env", "sbatch");
    let saved = "$C fit --env >shell; LD_LIBRARY_PATH=/theirs $C fit ./sbatch | grep '^LD_' >sent";
    let kernel: std::collections::BTreeMap<String, String> =
        serde_json::from_value(sandbox.json("fit --env")).unwrap();
    said(&sandbox, saved);
    assert!(sandbox.read("sent").contains(":/theirs\n"));
    // Where the library is there, what the first program starts no longer depends on the search path.
    let look = "sh -c 'LD_LIBRARY_PATH=/other grep -c consolidator-fit /proc/self/maps; :'";
    for is_there in [true, false] {
        let mut with_json = sandbox.shell(&format!("exec {look}"));
        with_json.envs(&kernel);
        for mut way in [
            sandbox.shell(&format!(". ./shell; {look}")),
            sandbox.shell(&format!("env $(cat sent) {look}")),
            with_json,
        ] {
            let output = way.output().unwrap();
            assert_eq!(
                (stdout(&output) != "0\n", stderr(&output)),
                (is_there, String::new()),
                "{way:?}"
            );
        }
        said(&sandbox, "rm -rf .cache");
    }
    assert_eq!(said(&sandbox, "$C fit sh -c 'rm -r .cache; /bin/echo 42'"), "42");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_program_gets_the_version_of_a_function_that_it_was_linked_to() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    // The old `posix_spawn` runs a script that has no `#!`, and the old `sched_getaffinity` takes no size.
    sandbox.write(
        "old.c",
        "#include <stdio.h>
        int posix_spawn(), posix_spawnp(), sched_getaffinity(), wait(); extern char **environ;
        #ifdef OLD
        __asm__(\".symver posix_spawn, posix_spawn@GLIBC_2.2.5; .symver posix_spawnp, posix_spawnp@GLIBC_2.2.5\");
        __asm__(\".symver sched_getaffinity, sched_getaffinity@GLIBC_2.3.3\");
        #endif
        int main() { int child; char *words[] = {\"./step\", 0}, mask[128];
          int errors = posix_spawn(&child, *words, 0, 0, words, environ); wait(0);
          errors += posix_spawnp(&child, *words, 0, 0, words, environ); wait(0);
          printf(\"%d %d\", errors, sched_getaffinity(0, mask, 0)); }",
    );
    if builds(
        &sandbox,
        "gcc -DOLD old.c -o old && gcc old.c -o new && echo echo ran >step && chmod +x step",
    ) {
        assert_eq!(said(&sandbox, "$C fit ./old"), "ran\nran\n0 0");
        assert_unchanged(&sandbox, "FIT ./old; FIT ./new");
    }
}

#[test]
fn valgrind_finds_the_same_errors() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    sandbox.write(
        "job.c",
        "#include <unistd.h>\nint main() {\n#pragma omp parallel num_threads(2)\nusleep(100000); }",
    );
    if builds(&sandbox, "gcc -fopenmp job.c -o job && valgrind --version") {
        let errors =
            "FIT valgrind --leak-check=full ./job 2>&1 | grep -o 'ERROR SUMMARY.* contexts'";
        assert_unchanged(&sandbox, errors);
        // The races that it finds in the runtime vary, but none is with a thread of ours.
        let races = said(&sandbox, "$C fit valgrind --tool=helgrind ./job 2>&1");
        assert!(races.contains("Thread #2") && !races.contains("Thread #3"), "{races}");
    }
}

#[test]
fn an_entry_point_that_comes_first_keeps_its_own_preload() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    sandbox.write("entry", "[ -n \"$LD_PRELOAD\" ] || export LD_PRELOAD=libm.so.6; exec \"$@\"");
    // Docker hands the words after the image's name to its entry point.
    let recipe = crate::manual::commands(crate::manual::RECIPES, "A container");
    let command = recipe
        .split_once(" my-image /consolidator ")
        .unwrap()
        .1
        .replace("python train.py", "cat /proc/self/maps");
    let maps = said(&sandbox, &format!("sh entry $C {command}"));
    assert!(maps.contains("libm.so") && maps.contains("consolidator-fit"), "{maps}");
}

#[test]
fn nobody_else_can_replace_the_library() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    for (before, place) in [
        ("mkdir -m 700 .cache; mkdir .cache/consolidator", ".cache/"),
        ("chmod 775 .cache", "runtime/"),
    ] {
        let script = format!(
            "umask 002; {before}; $C fit grep -om1 '/.*consolidator-fit.so' /proc/self/maps"
        );
        let library = std::path::PathBuf::from(said(
            &sandbox,
            &format!("XDG_CACHE_HOME=$PWD/.cache; {script}"),
        ));
        let is_root_elsewhere = is_root() && place != ".cache/";
        assert!(is_root_elsewhere || library.starts_with(sandbox.path(place)), "{library:?}");
        for part in library.ancestors().map(|part| part.metadata().unwrap()) {
            assert!(
                part.permissions().mode() & 0o022 == 0 || part.mode() & 0o1000 != 0,
                "{library:?}"
            );
        }
    }
}

#[test]
fn a_kernel_that_is_built_for_thousands_of_cpus_is_no_obstacle() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    if builds(&sandbox, &format!("{SANDBOXED} && {GOMP} && {BLAS}")) {
        // A filter that only makes calls fail keeps no later program from being fitted.
        for fit in [
            "./serial many-cpus exec $C fit --threads 1",
            "$C fit --threads 1 ./serial many-cpus exec",
        ] {
            assert_eq!(said(&sandbox, &format!("{fit} ./team")), "1 1");
            assert_eq!(said(&sandbox, &format!("{fit} ./blas product width")), "width 1");
        }
    }
}

#[test]
fn a_resolver_can_read_a_variable_before_the_library_is_relocated() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    sandbox.write(
        "choose.c",
        "#include <stdlib.h>\nstatic int plain(void) { return 0; }
        static void *resolve(void) { return getenv(\"NO_SUCH_VARIABLE\") ? NULL : plain; }
        static int chosen(void) __attribute__((ifunc(\"resolve\")));
        int work(void) { return chosen(); }",
    );
    sandbox.write("main.c", "int work(void);\nint main(void) { return work(); }");
    let build =
        "gcc -shared -fPIC -Wl,-z,now choose.c -o choose.so && gcc main.c $PWD/choose.so -o main";
    if builds(&sandbox, build) {
        assert_unchanged(&sandbox, "FIT ./main");
    }
}
