//! A change of width changes no answer.

use super::support::*;
use crate::sandbox::*;

/// Builds `bands.c` with each runtime, as a program and as a library.
fn build_bands(sandbox: &Sandbox, defines: &str) -> bool {
    builds(
        sandbox,
        &format!(
            "gcc -fopenmp -fPIC {defines} -c $P/bands.c && for omp in gomp.so.1 omp.so.5; do
                gcc bands.o -l:lib$omp -Wl,--as-needed -l:libstdc++.so.6 -o ${{omp%%.*}} &&
                gcc -shared bands.o -l:lib$omp -Wl,--as-needed -l:libstdc++.so.6 -o ${{omp%%.*}}.so || exit
            done"
        ),
    )
}

#[test]
fn a_program_that_counts_cpus_has_a_thread_for_each_that_it_was_told_of() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let (Some(cpus), Some(quota)) = (several_cpus(), Quota::new()) else { return };
    let counts = ["omp_get_num_procs()", "ONLINE", "get_nprocs()", "AFFINITY", "concurrency()"];
    let styles = ["", "-DEARLY", "-DASKS", "-DMEETS -DEARLY -DASKS"];
    let own = counts
        .into_iter()
        .flat_map(|count| styles.map(|style| format!("'-DCOUNT={count}' {style}")));
    // The last two are given the count.
    let others = [
        "-DCOUNT=CPUINFO -DASKS",
        "-DCOUNT=COMMAND -DMEETS",
        "-DCOUNT=LISTED -DMEETS",
        "-DCOUNT=VARIABLE -DEARLY",
        "",
        "-DEARLY",
    ];
    for defines in own.chain(others.map(String::from)) {
        if !build_bands(&sandbox, &defines) {
            return;
        }
        for runtime in ["gomp", "omp"] {
            let (count, argument) =
                if defines.contains("COUNT") { ("0", 0) } else { ("os.cpu_count()", cpus) };
            let library = format!(
                "/usr/bin/python3 -c 'import ctypes, os; ctypes.CDLL(\"./{runtime}.so\").fill({count})'"
            );
            for command in [format!("./{runtime} {argument}"), library] {
                let filled = said(
                    &sandbox,
                    &quota.run(&format!("env CORES={cpus} timeout 20 $C fit {command}")),
                );
                assert_eq!(filled, "1200", "{defines}: {command}");
            }
        }
    }
}

#[test]
fn a_team_that_must_stay_wide_is_reported_and_sleeps_while_it_is_crowded() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    sandbox.write(
        "count.c",
        "#include <unistd.h>\n__attribute__((constructor)) void count(void) { sysconf(_SC_NPROCESSORS_ONLN); }",
    );
    let Some(cpus) = several_cpus().filter(|_| builds(&sandbox, &format!("{GOMP} count.c"))) else {
        return;
    };
    hogs(&mut sandbox);
    let team = sandbox.start(&format!("exec $C fit ./team {cpus}threads"));
    reported(&sandbox, team, "passive waits", |now| {
        now["passive_waits"] == true
            && now["openmp"] == serde_json::json!({"threads": cpus, "reason": "counted"})
    });
}

#[test]
#[ignore = "it needs large downloads; `tests/run --all` runs it"]
fn mkls_sparse_solver_keeps_its_width_while_dense_calls_follow_the_load() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    let (Some(conda), Some(cpus)) = (python("conda"), several_cpus()) else { return };
    let lib = conda.replace("bin/python", "lib");
    if !builds(
        &sandbox,
        &format!("gcc -O1 $P/pardiso.c -L{lib} -Wl,-rpath,{lib} -lmkl_rt -lm -o pardiso"),
    ) {
        return;
    }
    // MKL itself says how many threads each dense call had.
    let last_width = |sandbox: &Sandbox| {
        let out = sandbox.read("out");
        let line = out.lines().rfind(|line| line.contains("DGEMM") && line.contains("NThr:"))?;
        line.rsplit_once("NThr:")?.1.trim().parse::<u64>().ok()
    };
    let job = sandbox.start("MKL_VERBOSE=1 MKL_DYNAMIC=false exec $C fit ./pardiso");
    let first = find("a product", || last_width(&sandbox));
    for _ in 0..3 {
        let hogs = hogs(&mut sandbox);
        until("narrow products", || last_width(&sandbox) == Some(1));
        end(hogs);
        until("wide products", || last_width(&sandbox) >= Some(first.min(cpus)));
    }
    sandbox.write("end", "");
    assert!(sandbox.wait(job).success(), "{}", sandbox.read("err"));
}

#[test]
#[ignore = "it needs large downloads; `tests/run --all` runs it"]
fn mkl_in_a_rank_gets_no_more_threads_than_it_gives_itself() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let (Some(conda), Some(cpus)) = (python("conda"), several_cpus()) else { return };
    let products = "import numpy, time; a = numpy.ones((300, 300))
for _ in range(50): a @ a; time.sleep(0.02)";
    let widest = |start: &str| {
        let line = format!("MKL_VERBOSE=1 {start} {conda} -c '{products}'");
        let printed = stdout(&sandbox.shell(&line).output().unwrap());
        printed.lines().filter_map(|line| line.rsplit_once("NThr:")?.1.parse::<u64>().ok()).max()
    };
    for ranks in [
        "I_MPI_THREAD_LEVEL=2 I_MPI_NUMBER_OF_MPI_PROCESSES_PER_NODE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ] {
        let widths = ["", "$C fit"].map(|fit| widest(&format!("{ranks}={cpus} {fit}")));
        assert_eq!(widths, [Some(1); 2], "{ranks}");
    }
}

#[test]
#[ignore = "it needs large downloads; `tests/run --all` runs it"]
fn openblas_0_3_28_starts_narrow_and_takes_every_count_that_it_would_have() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let (Some(python), Some(cpus), Some(quota)) =
        (python("numpy-2.2.1"), several_cpus(), Quota::new())
    else {
        return;
    };
    sandbox.write(
        "job.py",
        format!(
            "import numpy, os, threadpoolctl
a, pools = numpy.ones((600, 600)), threadpoolctl.ThreadpoolController()
def work():
    print((a @ a)[0, 0], pools.info()[0]['num_threads'], flush=True)
    with pools.limit(limits={}): print((a @ a)[0, 0], pools.info()[0]['num_threads'], flush=True)
if os.environ.get('FORK') and os.fork(): assert os.wait()[1] == 0
work()",
            cpus + 1
        ),
    );
    let once = format!("600.0 1\n600.0 {}", cpus + 1);
    for fit in ["$C fit --threads 1".into(), quota.run("$C fit"), quota.run("$C fit --steady")] {
        assert_eq!(said(&sandbox, &format!("{fit} {python} job.py")), once, "{fit}");
        assert_eq!(
            said(&sandbox, &format!("export FORK=1; {fit} {python} job.py")),
            format!("{once}\n{once}"),
            "{fit}"
        );
    }
}
