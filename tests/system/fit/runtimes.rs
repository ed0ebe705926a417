//! The runtimes that are neither OpenMP nor a BLAS, and the pools that cannot be sized.

use super::support::*;
use crate::sandbox::*;

const MAKE_MODELS: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../benches/workloads/make_models.py");

#[test]
fn a_variable_is_answered_only_for_code_that_reads_it_and_never_over_the_users() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    sandbox.write(
        "read.c",
        "#include <stdio.h>\n#include <stdlib.h>
        int main(int n, char **words) { char *value = getenv(words[1]); puts(value ? value : \"unset\"); }",
    );
    if !builds(&sandbox, "gcc read.c -o read") {
        return;
    }
    for (command, value) in [
        ("$C fit --threads 12 ./read LLAMA_ARG_THREADS", "12"),
        ("$C fit --threads 12 ./read LLAMA_ARG_THREADS -t", "unset"),
        ("$C fit --threads 12 ./read LLAMA_ARG_THREADS_BATCH", "unset"),
        ("$C fit --threads 12 ./read ''", "unset"),
        ("LLAMA_ARG_THREADS=5 $C fit --threads 12 ./read LLAMA_ARG_THREADS", "5"),
        ("$C fit --threads 12 sh -c 'echo ${LLAMA_ARG_THREADS-unset}'", "unset"),
        ("$C exec calmed -- ./read LLAMA_ARG_THREADS", "unset"),
    ] {
        assert_eq!(said(&sandbox, command), value, "{command}");
    }
}

#[test]
#[ignore = "it needs large downloads; `tests/run --all` runs it"]
fn each_runtime_keeps_to_a_quota_and_those_that_spin_make_room_without_one() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    let (Some(wheels), Some(cpus), Some(quota)) = (python("wheels"), several_cpus(), Quota::new())
    else {
        return;
    };
    said(&sandbox, &format!("{wheels} {MAKE_MODELS}"));
    let pools = |libraries| format!("{wheels} {PROGRAMS}/pools.py {libraries}");
    let limited = said(
        &sandbox,
        &quota.run(&format!("$C fit {}", pools("onnx jax numba numexpr opencv lightgbm"))),
    );
    assert_eq!(limited, "onnx 1\njax 1\nnumba 1\nnumexpr 1\nopencv 1\nlightgbm 1");
    // The measure can tell a wider pool, and a count that was asked for stands.
    let asked = said(&sandbox, &quota.run(&format!("$C fit {}", pools("lightgbm_asked"))));
    assert_eq!(asked, "lightgbm_asked 2");

    let llama = wheels.replace("wheels/bin/python", "llama/bin/llama-batched-bench");
    let llama = format!("{llama} -m layers.gguf -c 64 -npp 4 -npl 1 -ntg 4 2>&1");
    let has_threads = |output: String, count| {
        assert!(output.contains(&format!("n_threads = {count},")), "{output}");
        assert!(!output.contains("LLAMA_ARG"), "{output}");
    };
    has_threads(said(&sandbox, &quota.run(&format!("$C fit {llama}"))), 1);
    has_threads(said(&sandbox, &quota.run(&format!("$C fit {llama} -t 3"))), 3);
    let r = "R_DATATABLE_NUM_PROCS_PERCENT=100 $C fit Rscript -e 'cat(data.table::getDTthreads())'";
    assert_eq!(said(&sandbox, &quota.run(&format!("env {r}"))), cpus.to_string(), "the user chose");
    let r = "$C fit Rscript -e 'data.table::getDTthreads(verbose = TRUE)' | tr -s ' '";
    assert!(said(&sandbox, &quota.run(r)).contains(" R_DATATABLE_NUM_THREADS 1\n"));

    hogs(&mut sandbox);
    has_threads(said(&sandbox, &format!("$C fit {llama}")), 1);
    assert_eq!(said(&sandbox, &format!("$C fit {}", pools("onnx"))), "onnx 1");
}

#[test]
#[ignore = "it needs large downloads; `tests/run --all` runs it"]
fn pytorch_follows_the_load_between_operations_unless_it_has_read_or_set_its_width() {
    let _machine = own_machine();
    let (Some(conda), Some(cpus)) = (python("conda"), several_cpus()) else { return };
    let start = |way| {
        let mut sandbox = Sandbox::new();
        let job = sandbox.start(&format!("exec $C fit {conda} {PROGRAMS}/torches.py {way}"));
        (sandbox, job)
    };
    let end_well = |(mut sandbox, job): (Sandbox, u32)| {
        sandbox.write("end", "");
        assert!(sandbox.wait(job).success(), "{}", sandbox.read("err"));
        assert_eq!(sandbox.read("out"), "True\n");
    };
    let (mut sandbox, job) = start("plain");
    for _ in 0..3 {
        reported(&sandbox, job, "the full width", |now| now["openmp"]["threads"] == cpus);
        let hogs = hogs(&mut sandbox);
        reported(&sandbox, job, "narrowing", |now| now["openmp"]["reason"] == "outside");
        end(hogs);
    }
    end_well((sandbox, job));

    let pool = start("pool");
    until("each worker to have one thread", || {
        let is_narrow = |story: &&serde_json::Value| latest(story)["openmp"]["threads"] == 1;
        fitted(&pool.0).iter().filter(|story| story["pid"] != pool.1).filter(is_narrow).count()
            as u64
            == cpus
    });
    end_well(pool);

    // Each is the other's load, and checks its own width at the end.
    let chosen = ["sets", "reads"].map(start);
    reported(&chosen[0].0, chosen[0].1, "its choice", |now| now["openmp"]["reason"] == "asked");
    let before = cpu_seconds(chosen[1].1);
    until("a second of work", || cpu_seconds(chosen[1].1) > before + 1.0);
    chosen.into_iter().for_each(end_well);
}

#[test]
fn two_pools_of_one_process_sleep_through_each_others_turns() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    sandbox.write(
        "both.c",
        "void cblas_dgemm(int, int, int, int, int, int, double, double *, int, double *, int, double, double *, int);
        static double a[300 * 300], b[300 * 300];
        int main(void) { for (;;) {
            cblas_dgemm(101, 111, 111, 300, 300, 300, 1, a, 300, a, 300, 0, b, 300);
            _Pragma(\"omp parallel for\") for (int at = 0; at < 300 * 300; at++) b[at] += at; } }",
    );
    let build = "gcc -fopenmp both.c -l:libopenblas.so.0 -o both";
    let Some(cpus) = several_cpus().filter(|_| builds(&sandbox, build)) else { return };
    let job = sandbox.start(&format!("OMP_NUM_THREADS={cpus} exec $C fit ./both"));
    let is_calm = |now: &serde_json::Value| now["passive_waits"] == true;
    reported(&sandbox, job, "calm waits", is_calm);
    // It stays so, with no change among the last eight.
    until("that to last", || {
        let (before, worked) = (fitted(&sandbox)[0]["widths"].clone(), cpu_seconds(job));
        until("work", || cpu_seconds(job) > worked + 0.5);
        let story = &fitted(&sandbox)[0];
        story["widths"] == before && is_calm(latest(story))
    });
}

#[test]
fn a_team_is_not_narrowed_only_to_hand_its_share_to_strangers() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    let Some(cpus) = several_cpus().filter(|_| builds(&sandbox, GOMP)) else { return };
    (0..3).for_each(|_| _ = hogs(&mut sandbox));
    let least = ::fit::share::least_team(cpus as u32, 3 * cpus as u32);
    assert_eq!(said(&sandbox, "$C fit ./team"), format!("{least} {least}"));
    // One that keeps meeting at barriers is then put on one CPU.
    let team = sandbox.start(&format!("exec $C fit ./team {least}threads"));
    until("one CPU", || allowed(team).len() == 1);
}

#[test]
fn verbose_and_status_list_a_pool_that_cannot_be_sized() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    sandbox.write(
        "pool.c",
        "#define _GNU_SOURCE\n#include <pthread.h>\n#include <unistd.h>
        static void *work(void *none) { pthread_setname_np(pthread_self(), \"rayon-worker\"); for (;;); }
        int main(void) { pthread_t it; for (int n = 0; n < 3; n++) pthread_create(&it, 0, work, 0);
            while (access(\"end\", F_OK)) usleep(300000); }",
    );
    if !builds(&sandbox, "gcc -static -pthread pool.c -o pool") {
        return;
    }
    let job = sandbox.start("exec $C fit -v ./pool");
    let listed = find("three busy threads", || {
        let status: serde_json::Value =
            serde_json::from_slice(&sandbox.cli("status --json").stdout).ok()?;
        Some(status["unsized"][0].clone()).filter(|pool| pool["busy_threads"] == 3)
    });
    assert_eq!(
        (&listed["name"], &listed["setting"]),
        (&"pool".into(), &"RAYON_NUM_THREADS".into())
    );
    sandbox.write("end", "");
    assert!(sandbox.wait(job).success());
    let report = sandbox.read("err");
    assert!(
        report.contains("cannot be fitted") && report.contains("RAYON_NUM_THREADS"),
        "{report}"
    );
}
