//! Calm waits under plain `run` and `exec`, on real runtimes.

use types::CpuSet;

use crate::fit::support::{BLAS, GOMP, LLVM, builds, python, said, several_cpus};
use crate::gangs::support::on_two;
use crate::sandbox::*;

const COUNTS: &str = "gcc -O1 -fopenmp $P/counts.c -o counts";
const OPEN_MPI: &str =
    "mpirun --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -np 2";
/// Time slices alone make a few hundred switches in a second of CPU time.
const OFTEN: f64 = 1000.0;

/// Its threads that compute. Ours, and an MPI's helpers, only wake now and then.
fn team(pid: u32) -> Vec<u32> {
    let used = |tid: &u32| procfs::process::Process::new(*tid as i32)?.schedstat();
    let most = threads(pid).iter().flat_map(used).map(|it| it.sum_exec_runtime).max();
    let computes = |tid: &u32| used(tid).is_ok_and(|it| Some(10 * it.sum_exec_runtime) > most);
    threads(pid).into_iter().filter(computes).collect()
}

/// Whether its threads give up their CPUs often, in their next tenth of a second.
fn is_calm(pid: u32) -> bool {
    // A thread that only waits can drop out of the team meanwhile.
    let team = team(pid);
    let totals = || {
        team.iter().fold((0, 0.0), |(switches, seconds), &tid| {
            let thread = procfs::process::Process::new(tid as i32).unwrap();
            (switches + thread.schedstat().unwrap().pcount, seconds + cpu_seconds(tid))
        })
    };
    let before = totals();
    let after = find("it to run", || Some(totals()).filter(|now| now.1 > before.1 + 0.1));
    (after.0 - before.0) as f64 / (after.1 - before.1) > OFTEN
}

fn cpus_of(pids: &[u32]) -> CpuSet {
    let tids = pids.iter().flat_map(|pid| team(*pid));
    tids.flat_map(|tid| Vec::from_iter(allowed(tid).iter())).collect()
}

fn are_apart(jobs: &[Vec<u32>; 2]) -> bool {
    cpus_of(&jobs[0]).shared(&cpus_of(&jobs[1])) == 0
}

/// Starts a command under `exec` on two CPUs, and returns the processes that compute. `NAME` in the
/// command stands for the job's name. An MPI's ranks write their own PIDs.
fn launch(sandbox: &mut Sandbox, name: &str, flags: &str, command: &str) -> (u32, Vec<u32>) {
    let is_mpi = command.contains("./ranks");
    let script = format!("echo $$ >{name}; exec {}", command.replace("NAME", name));
    let exec =
        sandbox.start(&format!("exec {} $C exec {name} {flags} -- sh -c '{script}'", on_two()));
    let files =
        if is_mpi { vec![format!("{name}0"), format!("{name}1")] } else { vec![name.into()] };
    (exec, files.iter().map(|file| sandbox.pid_in(file)).collect())
}

/// A job spins alone, is calm in a crowd and on CPUs of its own, and afterwards is as it was.
fn see_it_calmed(mut sandbox: Sandbox, command: &str, is_placed: bool) {
    // Nothing takes turns, so that what is seen is calming's doing.
    sandbox.daemon("priority", "schedule = [['a', 'b']]");
    let (_, first) = launch(&mut sandbox, "a", "", command);
    until("two threads", || first.iter().map(|pid| team(*pid).len()).sum::<usize>() > 1);
    until("it to spin", || !is_calm(first[0]));
    let pins = || Vec::from_iter(first.iter().flat_map(|pid| team(*pid)).map(allowed));
    let before = pins();
    let (crowd, second) = launch(&mut sandbox, "b", "", command);
    let jobs = [first.clone(), second];
    until(&format!("calm waits in {command}"), || jobs.iter().all(|job| is_calm(job[0])));
    sandbox.status_when("the report", |status| group(status, "a")["calm"] == true);
    until(&format!("CPUs of their own in {command}"), || are_apart(&jobs) == is_placed);
    kill(crowd, Signal::SIGTERM);
    until("its own CPUs again", || pins() == before);
    until("it to spin again", || !is_calm(first[0]));
}

#[test]
fn openmp_and_openblas_are_calm_only_in_a_crowd_with_or_without_root() {
    let _machine = own_machine();
    for (build, command, is_placed) in [
        (GOMP, "./team 2", true),
        (GOMP, "env OMP_PROC_BIND=true ./team 2", true),
        (LLVM, "./team 2", true),
        (BLAS, "./blas until end", false),
    ] {
        let built = Sandbox::public();
        if several_cpus().is_none() || !builds(&built, build) {
            continue;
        }
        for sandbox in [Sandbox::new(), Sandbox::ordinary()] {
            let program = if build == BLAS { "blas" } else { "team" };
            sandbox.copy(built.path(program).to_str().unwrap(), program);
            see_it_calmed(sandbox, command, is_placed);
        }
    }
}

#[test]
fn a_blas_that_is_loaded_and_not_in_use_keeps_no_team_from_cpus_of_its_own() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let build = format!("{GOMP} -Wl,--no-as-needed -l:libopenblas.so.0");
    if several_cpus().is_some() && builds(&sandbox, &build) {
        see_it_calmed(sandbox, "./team 2", true);
    }
}

#[test]
fn threads_that_work_alone_leave_the_cpu_that_both_have_pinned_until_their_teams_begin() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    if several_cpus().is_none() || !builds(&sandbox, GOMP) {
        return;
    }
    sandbox.daemon("priority", "schedule = [['a', 'b']]");
    let command = "env OMP_PROC_BIND=true ./team 2 begin";
    let first = launch(&mut sandbox, "a", "", command).1[0];
    until("it to work", || cpu_seconds(first) > 0.3);
    let pin = allowed(first);
    assert_eq!(pin.len(), 1);
    let (crowd, second) = launch(&mut sandbox, "b", "", command);
    until("one to be let go", || [first, second[0]].iter().any(|pid| allowed(*pid).len() == 2));
    kill(crowd, Signal::SIGTERM);
    sandbox.write("begin", "");
    until("its team, as it was pinned", || team(first).len() == 2 && allowed(first) == pin);
}

#[test]
fn a_team_that_takes_turns_has_a_thread_on_each_cpu_until_it_is_alone() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    if several_cpus().is_none() || !has_priority_gate() || !builds(&sandbox, GOMP) {
        return;
    }
    sandbox.daemon("priority", "schedule = [['a'], ['b']]");
    let [(_, job), (rival, _)] = ["a", "b"].map(|name| launch(&mut sandbox, name, "", "./team 2"));
    let counts = || Vec::from_iter(team(job[0]).into_iter().map(|tid| allowed(tid).len()));
    until("a CPU each", || counts() == [1, 1] && cpus_of(&job).len() == 2);
    kill(rival, Signal::SIGTERM);
    until("both CPUs again", || counts() == [2, 2]);
}

#[test]
fn mkl_is_calm_only_in_a_crowd() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    if let Some(python) = python("mkl").filter(|_| several_cpus().is_some()) {
        sandbox.write(
            "job.py",
            "import numpy\na = numpy.ones((160, 160))\nwhile True: a @ a; sum(range(3000))",
        );
        see_it_calmed(sandbox, &format!("{python} job.py"), true);
    }
}

#[test]
fn ranks_that_pinned_themselves_to_the_same_cpus_are_calm_and_apart_only_in_a_crowd() {
    let _machine = own_machine();
    let conda = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("mpich");
    let conda = conda.display();
    for (library, launcher) in [
        ("-l:libmpi.so.40".into(), format!("{OPEN_MPI} --bind-to hwthread")),
        ("-DMPICH -l:libmpich.so.12".into(), "mpiexec.mpich -bind-to hwthread -n 2".into()),
        (
            format!("-DMPICH -L{conda}/lib -Wl,-rpath,{conda}/lib -l:libmpi.so.12"),
            format!("{conda}/bin/mpiexec -bind-to hwthread -n 2"),
        ),
    ] {
        let sandbox = Sandbox::new();
        if several_cpus().is_some()
            && builds(&sandbox, &format!("gcc $P/ranks.c {library} -o ranks"))
        {
            see_it_calmed(sandbox, &format!("{launcher} ./ranks NAME"), true);
        }
    }
}

#[test]
fn results_are_the_same_to_the_bit() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    if several_cpus().is_none() || !builds(&sandbox, COUNTS) {
        return;
    }
    let alone = said(&sandbox, "./counts 6000");
    assert_ne!(alone, said(&sandbox, "OMP_NUM_THREADS=1 ./counts 6000"));
    // The second program of each job starts in the crowd.
    let job = |name| format!("'./counts 6000 >{name}; ./counts 6000 >>{name}'");
    sandbox.ok(&format!("run --record trace {} {}", job("a"), job("b")));
    assert!(sandbox.read("trace").contains("\"calm\":true"));
    for name in ["a", "b"] {
        assert_eq!(sandbox.read(name), format!("{alone}\n{alone}\n"));
    }
}

fn see_it_count_every_cpu(build: &str) {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    if several_cpus().is_none() || !builds(&sandbox, &format!("{build} && {GOMP}")) {
        return;
    }
    sandbox.daemon("priority", "schedule = [['a', 'b']]");
    // A team with just one thread that works may calm itself before it is seen, and then needs no place.
    let jobs = [("a", "./counts >counted"), ("b", "./team 3")]
        .map(|(name, command)| launch(&mut sandbox, name, "", command).1);
    let ways = "affinity other syscall openmp thread system popen fork vfork";
    for (done, way) in ways.split(' ').enumerate() {
        until("CPUs of their own", || are_apart(&jobs));
        sandbox.write("count", way);
        let counted = find(way, || sandbox.read("counted").lines().nth(done).map(String::from));
        assert_eq!(counted, "2", "{way}");
    }
}

#[test]
fn a_program_that_is_placed_and_whatever_it_starts_count_every_cpu() {
    see_it_count_every_cpu(COUNTS);
}

#[test]
fn so_does_a_thread_that_is_held_up_in_its_call_while_the_others_run() {
    let library = "gcc -shared -fPIC $P/stall.c -o libstall.so";
    see_it_count_every_cpu(&format!("{library} && {COUNTS} $PWD/libstall.so"));
}

#[test]
fn a_job_stays_within_the_cpus_that_its_user_gave_it() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    if several_cpus().is_none() || !builds(&sandbox, GOMP) {
        return;
    }
    sandbox.daemon("priority", "schedule = [['a', 'b', 'c']]");
    let one: CpuSet = allowed(0).iter().take(1).collect();
    let confined = format!("taskset -c {one} ./team 2");
    let jobs = [("a", &confined[..]), ("b", &confined), ("c", "./team 2")]
        .map(|(name, command)| launch(&mut sandbox, name, "", command).1);
    until("teams", || jobs.iter().all(|job| team(job[0]).len() > 1));
    until("the free job to move away", || {
        assert!(jobs[..2].iter().all(|job| cpus_of(job) == one));
        cpus_of(&jobs[2]).shared(&one) == 0
    });
}

#[test]
fn no_calm_puts_nothing_into_a_job() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let look = "env | grep -cE \"^(LD_PRELOAD|MPIR_|OMPI_)\"; :";
    for launcher in ["run FLAG", "exec job FLAG -- sh -c"] {
        let count =
            |flag| stdout(&sandbox.ok(&format!("{} '{look}'", launcher.replace("FLAG", flag))));
        assert_eq!(count("--no-calm"), "0\n");
        assert_ne!(count(""), "0\n");
    }
}

#[test]
fn jobs_are_as_they_were_soon_after_their_daemon_is_killed() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    if several_cpus().is_none() || !builds(&sandbox, GOMP) {
        return;
    }
    let daemon = sandbox.daemon("priority", "schedule = [['a', 'b']]");
    let jobs = ["a", "b"].map(|name| launch(&mut sandbox, name, "", "./team 2").1);
    until("CPUs of their own", || are_apart(&jobs));
    kill(daemon, Signal::SIGKILL);
    until("both CPUs again", || jobs.iter().all(|job| cpus_of(job).len() == 2));
}
