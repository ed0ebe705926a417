//! Each program runs as it would without `fit`, and prints nothing new.

use super::support::*;
use crate::sandbox::*;

#[test]
fn programs_of_every_kind_of_build_run_as_they_would() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let compilers = [
        "gcc",
        "gcc -static",
        "gcc -no-pie",
        "musl-gcc",
        "gcc -m32",
        "gcc -fsanitize=address",
        "gcc -fsanitize=address -static-libasan",
        "gcc -fsanitize=thread",
        "gcc -fsanitize=undefined",
    ];
    for compiler in compilers {
        // ThreadSanitizer cannot start where addresses are very random.
        let start = "setarch -R ./plain";
        if builds(&sandbox, &format!("{compiler} -pthread $P/plain.c -o plain && {start}")) {
            assert_unchanged(
                &sandbox,
                &format!("FIT {start}; FIT env ASAN_OPTIONS=detect_leaks=0 {start}"),
            );
        }
    }
}

#[test]
fn the_library_needs_nothing_but_the_loader_and_the_environment() {
    let sandbox = Sandbox::new();
    if builds(&sandbox, "readelf --version") {
        let listing = said(
            &sandbox,
            "$C fit true; readelf -Wd --dyn-syms .cache/consolidator/*/$(uname -m)/libconsolidator-fit.so",
        );
        let mut imports: Vec<_> = listing
            .lines()
            .filter_map(|line| line.split_once(" UND "))
            .map(|(_, name)| name)
            .collect();
        imports.sort();
        assert_eq!((imports, listing.contains("NEEDED")), (vec!["", "_r_debug", "environ"], false));
    }
}

#[test]
fn a_preload_of_the_users_own_and_odd_environments_are_kept() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    sandbox.write("own.c", "int geteuid(void) { return 4242; }");
    if !builds(&sandbox, "gcc -shared -fPIC own.c -o own.so && gcc -pthread $P/plain.c -o plain") {
        return;
    }
    assert_unchanged(&sandbox, "FIT env LD_PRELOAD=$PWD/own.so ./plain");
    assert_unchanged(&sandbox, "FIT sh -c 'LD_PRELOAD=\"$PWD/own.so $LD_PRELOAD\" ./plain'");
    assert_unchanged(
        &sandbox,
        "LD_PRELOAD=$(gcc -print-file-name=libm.so.6) FIT grep -c libm.so /proc/self/maps",
    );
    assert_unchanged(
        &sandbox,
        "FIT env -i ./plain; FIT sh -c 'eval LD_PRELOAD=$LD_PRELOAD ./plain'",
    );
    assert_unchanged(&sandbox, "$C fit true; ulimit -f 0; FIT ./plain");
    assert_unchanged(&sandbox, "XDG_CACHE_HOME=\"$PWD/a b\" FIT ./plain");
}

#[test]
fn other_roots_users_and_namespaces_hear_nothing_of_the_library() {
    if !is_root() {
        return skip("it needs root");
    }
    let (_machine, sandbox) = (share_machine(), Sandbox::public());
    let root = "mkdir root && cp plain root && cp --parents $(ldd plain | grep -o '/[^ ]*') root";
    if !builds(
        &sandbox,
        &format!(
            "gcc -pthread $P/plain.c -o plain && {root} && cp plain setuid && chmod u+s setuid"
        ),
    ) {
        return;
    }
    for way in ["execv", "execve", "execlp", "execle", "spawn"] {
        assert_unchanged(&sandbox, &format!("FIT ./plain {way} root"));
    }
    let nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    assert_unchanged(
        &sandbox,
        "FIT chroot root /plain; FIT unshare --user --pid --fork --map-root-user ./plain",
    );
    assert_unchanged(&sandbox, &format!("FIT {nobody} ./setuid"));
    assert_unchanged(&sandbox, &format!("chmod 700 .cache; FIT {nobody} ./plain"));
}

#[test]
fn a_full_or_noexec_directory_is_passed_over() {
    if !is_root() {
        return skip("it needs root");
    }
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    if !builds(&sandbox, &format!("{GOMP} && mkdir .cache runtime && cp $C consolidator")) {
        return;
    }
    let after = |mounts: &str, command: &str| {
        let mount = |dirs| {
            format!(
                "for dir in {dirs}; do mount -t tmpfs -o {mounts},mode=700 none $dir; head -c 8192 /dev/zero >$dir/fill; done 2>&-"
            )
        };
        // The sandbox stays the working directory when /tmp is hidden.
        let script = format!(
            "{}; mount -t tmpfs none /dev/shm; {command}",
            mount("$HOME/.cache $HOME/runtime /var/cache /tmp")
        );
        sandbox.command("unshare").args(["--mount", "sh", "-c", &script]).output().unwrap()
    };
    for mounts in ["noexec", "size=4k"] {
        let fitted = after(mounts, "./consolidator fit --threads 3 ./team");
        assert!(stdout(&fitted).starts_with("3 ") && fitted.stderr.is_empty(), "{fitted:?}");
        // With no place at all, the command still runs, unless it must have a given width.
        let nowhere = |flags| {
            after(
                mounts,
                &format!("mount -o remount,ro /dev/shm; ./consolidator fit {flags} ./team"),
            )
        };
        let (plain, refused) = (nowhere(""), nowhere("--threads 3"));
        assert!(plain.status.success() && plain.stderr.is_empty(), "{plain:?}");
        assert!(
            refused.stdout.is_empty() && stderr(&refused).contains("no place for the library"),
            "{refused:?}"
        );
    }
}

#[test]
fn the_watcher_is_gone_whenever_a_program_counts_on_one_thread() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    if !builds(&sandbox, BLAS) {
        return;
    }
    for steps in [
        "product fork threads unshare product descriptor",
        "product worker threads product",
        "product fork end-thread",
        "product unload",
    ] {
        assert_unchanged(&sandbox, &format!("FIT ./blas {steps}"));
    }
    assert_unchanged(&sandbox, "OPENBLAS_NUM_THREADS=1 FIT ./blas product threads");
}

#[test]
fn the_watcher_shares_no_descriptor_with_the_program() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    if several_cpus().is_none() || !builds(&sandbox, &format!("{BLAS} && gcc $P/sandboxed.c -o on"))
    {
        return;
    }
    for kernel in ["", "./on old-kernel exec"] {
        let job = sandbox.start(&format!("mkfifo -m 600 $$; exec {kernel} $C fit ./blas read $$"));
        until("an empty table of descriptors", || {
            let threads = procfs::process::Process::new(job as i32).unwrap().tasks().unwrap();
            let watcher = threads
                .flatten()
                .find(|thread| thread.stat().is_ok_and(|stat| stat.comm == "cons-fit"));
            watcher.is_some_and(|watcher| {
                std::fs::read_dir(format!("/proc/{job}/task/{}/fd", watcher.tid)).unwrap().count()
                    == 0
            })
        });
    }
}

#[test]
fn forks_and_changes_of_width_spoil_no_product() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    if several_cpus().is_none() || !builds(&sandbox, BLAS) {
        return;
    }
    let job = sandbox.start("LOCKED=1 exec $C fit ./blas forks 60 until end");
    let peer = sandbox.start("exec $C fit ./blas until end");
    let full = allowed(0).len() as u64;
    for _ in 0..5 {
        until("narrowing", || width(&sandbox, job).is_some_and(|width| width < full));
        kill(peer, Signal::SIGSTOP);
        until("widening", || width(&sandbox, job) == Some(full));
        kill(peer, Signal::SIGCONT);
    }
    sandbox.write("end", "");
    assert!(sandbox.wait(job).success() && sandbox.wait(peer).success());
    assert_eq!(sandbox.read("err"), "");
}

#[test]
fn a_damaged_or_lost_ledger_stops_nobody() {
    use rand::{RngExt, SeedableRng};
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    let Some(cpus) = several_cpus().filter(|_| builds(&sandbox, &format!("{BLAS} && {GOMP}")))
    else {
        return;
    };
    let jobs = [0; 2].map(|_| sandbox.start("exec $C fit ./blas until end"));
    let share = |sandbox: &Sandbox| {
        until("sharing", || {
            jobs.iter().map(|job| width(sandbox, *job)).sum::<Option<u64>>() == Some(cpus)
        })
    };
    let mut random = rand_pcg::Pcg64::seed_from_u64(1);
    let noise: Vec<u8> = (0..500_000).map(|_| random.random()).collect();
    for bytes in [&noise[..], &[0xff; 500_000], &[]] {
        share(&sandbox);
        sandbox.write("runtime/fit-1.ledger", bytes);
        assert!(!said(&sandbox, "$C fit ./team").is_empty());
        assert!(sandbox.cli("status").status.code().is_some_and(|code| code < 2));
    }
    // Each is then outside load to the other.
    std::fs::remove_dir_all(sandbox.path("runtime")).unwrap();
    kill(jobs[1], Signal::SIGSTOP);
    until("widening", || width(&sandbox, jobs[0]) == Some(cpus));
    kill(jobs[1], Signal::SIGCONT);
    until("narrowing", || width(&sandbox, jobs[0]) < Some(cpus));
    sandbox.write("end", "");
    assert!(jobs.iter().all(|job| sandbox.wait(*job).success()));
}
