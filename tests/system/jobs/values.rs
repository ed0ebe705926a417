//! Values from lists, files, pipes and tables.

use super::support::*;
use crate::sandbox::*;

/// `RUN` stands for either program. `abc` and `def` hold three lines, `tsv` a table, and `nul` two values.
const ALIKE: [&str; 48] = [
    "RUN echo ::: A B C",
    "RUN -a abc echo",
    "cat abc | RUN echo",
    "RUN echo <abc",
    "RUN echo ::: A B C ::: D E F",
    "RUN -a abc -a def echo",
    "cat abc | RUN -a - -a def echo",
    "RUN -a abc echo :::: def",
    "RUN echo :::: abc ::: D E",
    "RUN echo :::: abc def",
    "cat abc | RUN echo :::: -",
    "RUN --link echo ::: A B C ::: D E F",
    "RUN --link echo ::: A B C D E ::: F G",
    "RUN echo :::: abc :::+ G H I ::: J K",
    "RUN echo ::: G H I ::::+ def",
    "RUN echo ::: a b c :::+ 1 2",
    "RUN --link -a abc -a def echo {2}-{1}",
    "RUN -0 echo {} <nul",
    "RUN -0 -a nul 'printf %s. {}'",
    "printf 'a\\n\\nb' | RUN echo [{}]",
    "seq 30 | RUN 'echo {#} {}'",
    "seq 3 | RUN echo pre-{}-post",
    "seq 3 | RUN 'echo \"got {}\"'",
    "seq 3 | RUN echo -n word",
    "printf '' | RUN echo {}",
    "(echo 1; sleep 0.3; echo 2) | RUN echo {}",
    "echo \"it's; \\$HOME *\" | RUN echo {}",
    "RUN echo {.} {/} {//} {/.} ::: A/B.C",
    "RUN echo {1/} {2//} {2.} ::: A/B.C ::: D/E.F",
    "RUN echo {-1} {-2} ::: A B ::: C D",
    "RUN -j1 echo {%} ::: A B C",
    "RUN -j2 'sleep 0.2; echo {%}' ::: A B",
    "RUN -j50% echo ::: A B C",
    "RUN -j200% 'sleep 0.{}; echo {}' ::: 3 2 1",
    "RUN 'echo {}; sleep 0.{}; echo {} >&2; printf end' ::: 2 1",
    "RUN --colsep '\\t' echo 1={1} 2={2} :::: tsv",
    "RUN -C ' +' echo {2} ::: 'a   b' 'c d'",
    "echo ' a , b ' | RUN --colsep , echo [{2}] {1}",
    "echo a,b | RUN --colsep , echo x{3}y",
    "RUN --header : echo f1={f1} f2={f2} ::: f1 A B ::: f2 C D",
    "RUN --header : --colsep '\\t' echo {f2} {f1.} :::: tsv",
    "cat tsv | RUN --header : echo {f2} {}",
    "RUN --tag echo foo-{} ::: A B",
    "RUN --tag echo ::: A ::: B C",
    "RUN --dry-run echo {} ::: A B",
    "seq 3 | RUN --dry-run echo",
    "RUN 'echo {}; exit {}' ::: 0 3 0",
    "seq 2 | RUN 'test {} = 1'",
];
const REFUSED: [&str; 11] = [
    "RUN -d _ 'touch ran' ::: A_B",
    "RUN -X 'touch ran' ::: A B",
    "RUN -N2 'touch ran' ::: A B",
    "RUN -I ,, 'touch ran ,,' ::: A",
    "RUN -j+0 'touch ran' ::: A",
    "RUN --header 2 'touch ran' ::: A B C",
    "RUN 'touch ran {= s/A/B/ =}' ::: A",
    "RUN 'touch ran {#}' ::: A",
    "RUN true 'touch ran' <abc",
    "seq 2 | RUN --pipe 'touch ran'",
    "seq 2 | RUN 'touch ran {2}'",
];

#[test]
fn gnu_parallels_lines_give_its_output_or_are_refused() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    if !has("parallel") {
        return;
    }
    for (name, text) in [
        ("abc", "A\nB\nC\n"),
        ("def", "D\nE\nF\n"),
        ("tsv", "f1\tf2\nA.x\tB\nC\tD\n"),
        ("nul", "a b\0c\nd\0"),
    ] {
        sandbox.write(name, text);
    }
    let run = |line: &str, program| sandbox.shell(&line.replace("RUN", program)).output().unwrap();
    for line in ALIKE {
        let (theirs, ours) = (run(line, "parallel --will-cite -k"), run(line, "$C run -k"));
        let shown = &*stdout(&ours);
        assert_eq!(
            (shown, ours.status.success()),
            (&*stdout(&theirs), theirs.status.success()),
            "{line}: {}",
            stderr(&ours)
        );
    }
    for line in REFUSED {
        assert_eq!(
            (run(line, "$C run").status.code(), sandbox.path("ran").exists()),
            (Some(2), false),
            "{line}"
        );
    }
}

#[test]
fn a_loops_input_is_not_taken_for_values() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let output =
        sandbox.shell("seq 2 | while read n; do $C run \"echo $n\"; done").output().unwrap();
    assert_eq!(stdout(&output), "1\n2\n");
}

#[test]
fn a_pipe_starts_jobs_as_it_fills_has_no_limit_and_keeps_its_first_failure() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let feeder = "echo first; until [ -e first ]; do sleep 0.01; done; echo second";
    let run = sandbox.start(&format!("({feeder}) | $C run touch {{}}"));
    assert!(sandbox.wait(run).success() && sandbox.path("second").exists());

    let job = "'echo {}; [ $(({} % 50)) != 0 ] || exit $(({} / 50))'";
    let output = sandbox.shell(&format!("seq 2500 | $C run -k {job}")).output().unwrap();
    assert_eq!(stdout(&output), (1..=2500).map(|n| format!("{n}\n")).collect::<String>());
    let text = stderr(&output);
    assert!(
        text.contains("2450 succeeded, 50 failed") && text.contains("30 more failures"),
        "{text}"
    );
    assert_eq!(output.status.code(), Some(1));

    let output = sandbox.shell("printf 'a\\nb\\0\\nc\\n' | $C run echo {}").output().unwrap();
    assert_eq!((&*stdout(&output), output.status.code()), ("a\n", Some(2)));
    let endless = sandbox.shell("yes | $C run echo {} | head -n 3").output().unwrap();
    assert_eq!(stdout(&endless), "y\ny\ny\n");
}

#[test]
fn output_that_waits_for_its_turn_is_not_lost_in_silence() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let full = sandbox.cli("run -k 'sleep 0.3' 'echo late' >/dev/full");
    assert!(!full.status.success() && stderr(&full).contains("No space left"), "{}", stderr(&full));
    let jobs = "'until [ -e go ]; do sleep 0.01; done; echo 1' 'echo 2; echo $$ >second'";
    let run = sandbox.start(&format!("exec $C run -k {jobs}"));
    sandbox.pid_in("second");
    kill(run, Signal::SIGKILL);
    sandbox.write("go", "");
    until("both lines, in order", || sandbox.read("out") == "1\n2\n");
}

#[test]
fn a_table_reads_alike_however_it_was_saved_and_its_values_stay_text() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let run = "run -k --csv t.csv 'echo {learning rate} {name} {name/.}'";
    for text in [
        "name,learning rate\n$(x)/a.b,\"0,10\"\n",
        "\u{feff}name;learning rate;\r\n;;\r\n$(x)/a.b;0,10;\r\n\r\n",
        "My sweep, of May\n\nname\tlearning rate\n$(x)/a.b\t0,10",
        "sep=|\nname|learning rate\n\"$(x)/a.b\"|0,10\n",
        "learning rate; name\r0,10; $(x)/a.b\r",
    ] {
        sandbox.write("t.csv", text);
        assert_eq!(stdout(&sandbox.ok(run)), "0,10 $(x)/a.b a\n", "{text:?}");
    }
    sandbox.write("t.csv", "rate,seed\n0.1,1\n0.3,2\n");
    assert_eq!(stdout(&sandbox.ok("run -k --csv t.csv echo {2} {1}")), "1 0.1\n2 0.3\n");
    sandbox.refuses("run --csv t.csv 'echo {seed} \"{the rate}\"'", "the columns are");
    for (text, cause) in [
        ("name,rate\na,1\n", "the columns are: name, rate"),
        ("name,learning rate\na,1\nb,0,10\n", "line 3 has 3 cells"),
        ("name,learning rate\na,\"1\nb,2\n", "is not closed"),
        ("name,learning rate\na,\"1\nb,2\nc,\"3\n", "is not closed"),
        ("name,name,learning rate\na,b,1\n", "several columns"),
        ("name,learning rate\n", "0 rows"),
        ("name;x,name\n1;2,3\n", "several separators"),
    ] {
        sandbox.write("t.csv", text);
        sandbox.refuses(run, cause);
    }
}
