//! Under a quota, or as a job of a batch, every way of counting CPUs gives the same budget.

use types::CpuSet;

use super::support::*;
use crate::sandbox::*;

const COUNTS: &str = "nproc; getconf _NPROCESSORS_ONLN; echo $PYTEST_XDIST_AUTO_NUM_WORKERS
    /usr/bin/python3 -c 'import os; print(os.cpu_count(), len(os.sched_getaffinity(0)), sep=\"\\n\")'";
const OWN_CPUS: &str = "sed -n 's/^Cpus_allowed_list:.//p' /proc/self/status";

fn lines(text: &str) -> Vec<&str> {
    text.lines().collect()
}

#[test]
fn under_a_quota_each_count_is_the_quota_but_for_code_that_indexes_by_cpu() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let (Some(cpus), Some(quota)) = (several_cpus(), Quota::new()) else { return };
    sandbox.write("counts", COUNTS);
    assert_eq!(lines(&said(&sandbox, &quota.run("$C fit sh counts"))), ["1"; 5]);
    let own = quota.run("env PYTEST_XDIST_AUTO_NUM_WORKERS=7 $C fit sh counts");
    assert_eq!(lines(&said(&sandbox, &own))[2], "7");
    // The results of a command that is only calmed must not change, and nor may a count with no quota.
    for command in [quota.run("$C exec job -- nproc"), "$C fit nproc".into()] {
        assert_eq!(said(&sandbox, &command), cpus.to_string(), "{command}");
    }
    sandbox.write(
        "count.c",
        "#include <stdio.h>\n#include <unistd.h>\nint sched_getcpu(void);
        unsigned concurrency(void) __asm__(\"_ZNSt6thread20hardware_concurrencyEv\");
        int main(void) { printf(\"%ld %u %ld\", sysconf(_SC_NPROCESSORS_ONLN) + INDEX, concurrency(),
            sysconf(_SC_NPROCESSORS_CONF)); }",
    );
    let build = "gcc count.c -DINDEX=0 -l:libstdc++.so.6 -o counter &&
        gcc count.c '-DINDEX=(sched_getcpu() < 0)' -l:libstdc++.so.6 -o indexer";
    if builds(&sandbox, build) {
        let plain = said(&sandbox, "./counter");
        let possible = plain.rsplit(' ').next().unwrap();
        assert_eq!(said(&sandbox, &quota.run("$C fit ./counter")), format!("1 1 {possible}"));
        assert_eq!(said(&sandbox, &quota.run("$C fit ./indexer")), plain);
    }
}

#[test]
fn a_pin_by_the_told_cpus_piles_nothing_up_and_any_other_stands() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let (Some(_), Some(quota)) = (several_cpus(), Quota::new()) else { return };
    let (all, first) = (allowed(0), allowed(0).iter().next().unwrap());
    sandbox.write(
        "pin.py",
        "import os\ncpu = min(os.sched_getaffinity(0))\nos.sched_setaffinity(0, {cpu})
assert os.sched_getaffinity(0) == {cpu}
print(open('/proc/self/status').read().split('Cpus_allowed_list:')[1].split()[0])",
    );
    assert_eq!(said(&sandbox, &quota.run("$C fit /usr/bin/python3 pin.py")), all.to_string());
    let by_hand = quota.run(&format!("$C fit taskset -c {first} {OWN_CPUS}"));
    assert_eq!(said(&sandbox, &by_hand), first.to_string());
}

/// Runs a job for each CPU. Each does this, writes the output to a file of its own, and waits for the others.
fn on_shares(sandbox: &Sandbox, cpus: u64, work: &str) -> Vec<String> {
    let wait = format!("until [ $(ls done.* | wc -l) = {cpus} ]; do sleep 0.05; done");
    sandbox.write("job", format!("{{ {work}\n}} >out.$1; : >done.$1; {wait}"));
    // A variable that was there before the share is no count of it.
    said(sandbox, &format!("CPU_TYPE=1 $C run --fit 'sh job {{}}' ::: $(seq {cpus}) 2>summary"));
    sandbox.shell("rm done.*").output().unwrap();
    (1..=cpus).map(|job| sandbox.read(&format!("out.{job}"))).collect()
}

#[test]
fn each_job_of_a_fitted_batch_starts_on_its_own_share_and_counts_that() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let Some(cpus) = several_cpus() else { return };
    sandbox.write("count.c", "#define _GNU_SOURCE\n#include <sched.h>\n#include <stdio.h>
        int main(void) { cpu_set_t s; sched_getaffinity(0, sizeof s, &s); printf(\"%d\\n\", CPU_COUNT(&s)); }");
    if !builds(&sandbox, &format!("gcc -static count.c -o static && {GOMP}")) {
        return;
    }
    let outputs = on_shares(&sandbox, cpus, &format!("{OWN_CPUS}; ./static; ./team; {COUNTS}"));
    let mut shares = CpuSet::default();
    for output in &outputs {
        assert_eq!(lines(output)[1..], ["1", "1 1", "1", "1", "1", "1", "1"]);
        shares.extend(lines(output)[0].parse::<CpuSet>().unwrap().iter());
    }
    assert_eq!(shares, allowed(0));
    let pinned = stdout(&sandbox.ok("run --fit 'nproc # taskset' 'OMP_PROC_BIND=true nproc'"));
    assert_eq!(pinned, format!("{cpus}\n{cpus}\n"));
    for flags in ["--fit -j1", "--no-fit"] {
        let counts = stdout(&sandbox.ok(&format!("run {flags} nproc nproc")));
        assert_eq!(counts, format!("{cpus}\n{cpus}\n"), "{flags}");
    }
}

#[test]
fn a_program_that_counts_cpus_has_a_thread_for_each_on_a_share_too() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let Some(cpus) = several_cpus() else { return };
    let mut work = String::new();
    for (at, count) in ["ONLINE", "AFFINITY", "CPUINFO", "COMMAND", "given"].iter().enumerate() {
        for runtime in ["gomp.so.1", "omp.so.5"] {
            let build = format!(
                "gcc -fopenmp -DCOUNT={count} -DEARLY -c $P/bands.c && gcc bands.o -l:lib{runtime} -o {at}{runtime}"
            );
            if !builds(&sandbox, &build) {
                return;
            }
            let job = format!("./{at}{runtime} {}\n", if *count == "given" { cpus } else { 0 });
            work += &format!("{job}OMP_PROC_BIND=true {job}");
        }
    }
    for output in on_shares(&sandbox, cpus, &work) {
        assert_eq!(lines(&output), ["1200"; 20]);
    }
}

#[test]
fn a_team_that_the_library_cannot_reach_leaves_its_share_unless_it_is_handed_the_count() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let Some(cpus) = several_cpus() else { return };
    let build = "gcc -fopenmp -DCOUNT=ONLINE -c $P/bands.c && gcc -fopenmp bands.o -o dynamic &&
        gcc -fopenmp -static -s bands.o -o static 2>&1 && gcc -fopenmp -static $P/bands.c -o given 2>&1 &&
        gcc -fopenmp -DCOUNT=CPUINFO -c $P/bands.c -o own.o && gcc own.o -l:libgomp.a -o own &&
        gcc -fopenmp -static $P/team.c -o team 2>&1";
    if !builds(&sandbox, build) {
        return;
    }
    let work =
        "./own; ./static; PATH=$PWD:$PATH env static; env -i ./dynamic; CONSOLIDATOR_FIT=off ./dynamic
        /usr/bin/python3 -c 'import subprocess; subprocess.run([\"./dynamic\"], env={})'
        /usr/bin/python3 -c 'import os; os.waitpid(os.posix_spawn(\"static\", [\"static\"], os.environ), 0); os.system(\"nproc\")'
        ./given $(nproc); CORES=$(nproc) ./team; nproc";
    for output in on_shares(&sandbox, cpus, work) {
        assert_eq!(lines(&output), [&["1200"; 7][..], &["1", "1200", "1 1", "1"]].concat());
    }
    // Until a job has counted, a number that equals its share is no count.
    let by_chance = "./static 1; ./own 1; CORES=1 ./static; env -i ./dynamic 1; ./static -j1";
    for output in on_shares(&sandbox, cpus, by_chance) {
        assert_eq!(lines(&output), ["1200"; 5]);
    }
}

#[test]
fn open_mpi_is_told_not_to_bind_unless_the_users_file_says_how() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let (Some(_), Some(quota)) = (several_cpus(), Quota::new()) else { return };
    let policy = || {
        let echo = "env HOME=$PWD $C fit sh -c 'echo x$OMPI_MCA_hwloc_base_binding_policy'";
        said(&sandbox, &quota.run(echo))
    };
    assert_eq!(policy(), "xnone");
    said(
        &sandbox,
        "mkdir .openmpi; echo hwloc_base_binding_policy = core >.openmpi/mca-params.conf",
    );
    assert_eq!(policy(), "x");
}

#[test]
fn a_job_that_shares_its_cpu_while_another_has_its_own_is_let_go() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    let Some(cpus) = several_cpus() else { return };
    let jobs = format!(" 'nproc >>counts; echo $$ >>pids; {BUSY}'").repeat(cpus as usize + 1);
    sandbox.start(&format!("exec $C run --fit{jobs}"));
    until("all to start", || sandbox.read("pids").lines().count() > cpus as usize);
    let pids = Vec::from_iter(sandbox.read("pids").lines().map(|pid| pid.parse().unwrap()));
    until("two to be let go", || {
        pids.iter().filter(|pid| allowed(**pid) == allowed(0)).count() >= 2
    });
    assert_eq!(sandbox.read("counts"), "1\n".repeat(pids.len()));
}

#[test]
fn a_job_gets_every_cpu_when_it_outgrows_its_share_or_others_end_or_idle() {
    let _machine = own_machine();
    let Some(cpus) = several_cpus() else { return };
    let until_end = "until [ -e end ]; do :; done";
    let cases = [
        (format!("exec ./team {}", 2 * cpus), until_end),
        ("exec sleep 600".into(), "until [ -e started ]; do :; done"),
        (BUSY.into(), "exec sleep 600"),
    ];
    for (job, other) in cases {
        let mut sandbox = Sandbox::new();
        if !builds(&sandbox, GOMP) {
            return;
        }
        sandbox
            .start(&format!("exec $C run --fit 'nproc >first; echo $$ >started; {job}' '{other}'"));
        let pid = sandbox.pid_in("started");
        assert_eq!(sandbox.read("first"), format!("{}\n", cpus / 2));
        until(&format!("`{job}` to have them"), || {
            host::threads("/proc".as_ref(), pid).iter().all(|tid| allowed(*tid) == allowed(0))
        });
    }
}

#[test]
fn a_blas_that_began_on_a_share_and_a_later_program_use_the_cpus_that_come_free() {
    let _machine = own_machine();
    let mut sandbox = Sandbox::new();
    let Some(cpus) = several_cpus().filter(|_| builds(&sandbox, BLAS)) else { return };
    let job = "./blas until end & echo $! >blas.pid; wait; nproc >count";
    let other = "for _ in $(seq $(nproc)); do until [ -e free ]; do :; done & done; wait";
    let run = sandbox.start(&format!("exec $C run --fit '{job}' '{other}'"));
    let blas = sandbox.pid_in("blas.pid");
    until("its share", || width(&sandbox, blas) == Some(cpus / 2));
    sandbox.write("free", "");
    until("the full width", || width(&sandbox, blas) == Some(cpus));
    sandbox.write("end", "");
    assert!(sandbox.wait(run).success());
    assert_eq!(sandbox.read("count"), format!("{cpus}\n"));
}

#[test]
fn a_team_matches_a_count_that_was_made_in_an_odd_way() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let (Some(cpus), Some(quota)) = (several_cpus(), Quota::new()) else { return };
    sandbox.write(
        "odd.c",
        "#define _GNU_SOURCE\n#include <sched.h>\n#include <stdio.h>\n#include <stdlib.h>\n#include <unistd.h>
        long possible(void);
        int main(int words, char **word) {
            cpu_set_t set; int count = 0, team = 0; (void)words; (void)word;
            STEPS;
            _Pragma(\"omp parallel reduction(+ : team)\") team++;
            puts(count == team ? \"equal\" : \"unequal\"); }",
    );
    sandbox.write(
        "helper.c",
        "#include <unistd.h>\nlong possible(void) { return sysconf(_SC_NPROCESSORS_CONF); }",
    );
    let ways = [
        // It pins its first thread after it has counted.
        (
            "count = sysconf(_SC_NPROCESSORS_ONLN); CPU_ZERO(&set); CPU_SET(0, &set); sched_setaffinity(0, sizeof set, &set)",
            "",
        ),
        // It looks through its mask as far as the count.
        (
            "sched_getaffinity(0, sizeof set, &set); for (int at = 0; at < sysconf(_SC_NPROCESSORS_ONLN); at++) count += CPU_ISSET(at, &set)",
            "",
        ),
        ("count = atoi(word[1]); if (words > 9) popen(word[2], word[3])", "$(nproc)"),
        ("count = possible()", ""),
    ];
    for (steps, argument) in ways {
        let build = format!(
            "gcc -shared -fPIC helper.c -o helper.so && gcc -fopenmp '-DSTEPS={steps}' odd.c $PWD/helper.so -o odd"
        );
        if !builds(&sandbox, &build) {
            return;
        }
        let job = format!("./odd {argument}");
        assert_eq!(said(&sandbox, &format!("$C fit sh -c '{job}'")), "equal", "{steps}");
        assert_eq!(
            said(&sandbox, &quota.run(&format!("$C fit sh -c '{job}'"))),
            "equal",
            "{steps}"
        );
        assert!(on_shares(&sandbox, cpus, &job).iter().all(|out| out == "equal\n"), "{steps}");
    }
}
