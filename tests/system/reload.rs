//! `check-config`, and reload on SIGHUP.

use serde_json::json;

use crate::sandbox::*;

#[test]
fn check_config_names_the_line_and_the_key() {
    let sandbox = Sandbox::new();
    let rule = "[[rule]]\nname = 'a'\nunit = 'a'\n";
    for (config, line, key) in [
        ("\n[scheduler]\n\nmax_puase = '1s'", 4, "max_puase"),
        ("[scheduler]\ntau = 5", 2, "tau"),
        ("# a\n[scheduler]\nalpha = 0.5\nmax_pause = '1ms'", 4, "scheduler.max_pause"),
        ("\nscheduler.min_gain = -1", 2, "scheduler.min_gain"),
        ("\nadmin_group = 'no such group'", 2, "admin_group"),
        ("[metrics]\nlisten = 'localhost'", 2, "listen"),
        (&format!("{rule}[[rule]]\nname = 'b'\nunit = 'b'\nweight = 0"), 7, "rule.weight"),
        (&format!("{rule}exe = 'a'"), 4, "rule.exe"),
        (&format!("{rule}{rule}weight = 2"), 5, "rule.name"),
        (&format!("{rule}wieght = 2"), 4, "wieght"),
    ] {
        for saved in [config.to_owned(), format!("\u{feff}{}\r\n", config.replace('\n', "\r\n"))] {
            sandbox.write("config.toml", saved);
            sandbox.refuses("check-config config.toml", &format!("line {line},"));
            sandbox.refuses("check-config config.toml", key);
        }
    }
}

#[test]
fn a_config_as_people_save_it_reads_like_a_clean_one() {
    let sandbox = Sandbox::new();
    let clean = "gate = 'signal'\n[scheduler]\ntau = '1s'\n[[rule]]\nname = 'a'\nunit = 'a'\n";
    sandbox.write("clean", clean);
    let expected = sandbox.json("check-config clean");
    assert_eq!(
        (&expected["scheduler"]["tau"], &expected["rule"][0]["unit"]),
        (&json!("1s"), &json!("a"))
    );
    for saved in [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', " \r\n\n\t\r\n"),
        clean.trim().into(),
    ] {
        sandbox.write("saved", saved);
        assert_eq!(sandbox.json("check-config saved"), expected);
    }
}

#[test]
fn run_passes_over_a_configs_rules_so_that_its_daemon_ends() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    sandbox.write("config.toml", "[[rule]]\nname = 'a'\nexe = '/no/such/program'");
    sandbox.ok("run --config config.toml true");
    until("its daemon to end", || sandbox.processes().is_empty());
}

#[test]
fn a_reload_changes_settings_and_rules_and_a_bad_one_changes_nothing() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    let solver = sandbox.copy("/bin/sleep", "solver");
    sandbox.write("config.toml", "gate = 'auto'\nrecord = 'trace'");
    let daemon = sandbox.daemon_again();
    let (a, b) = (sandbox.job("a", IDLE), sandbox.start("exec ./solver 600"));
    let reload = |config: &str| {
        sandbox.write("config.toml", format!("gate = 'auto'\nrecord = 'trace'\n{config}"));
        kill(daemon, Signal::SIGHUP);
    };
    let rule = format!("[[rule]]\nname = 'b'\nexe = {solver:?}\n");
    reload(&format!("[scheduler]\n{TURNS}{rule}"));
    see_turns(b, 2);
    sandbox.refuses("unregister b", "comes from the config");
    let id = group(&sandbox.status(), "b")["id"].clone();

    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for (config, cause) in [
        ("[scheduler]\nmax_puase = '1s'".into(), "line 4"),
        (
            format!("[metrics]\nenabled = true\nlisten = '{}'", taken.local_addr().unwrap()),
            "cannot serve metrics",
        ),
    ] {
        reload(&config);
        let status =
            sandbox.status_when(cause, |status| status["notes"].to_string().contains(cause));
        assert_eq!(status["config_refused"], true);
        [a, b].into_iter().for_each(|job| see_turns(job, 2));
    }

    reload(&format!("sample_period = '1ms'\n{rule}"));
    let status =
        sandbox.status_when("plain Linux", |status| status["schedule"] == json!([["a", "b"]]));
    assert_eq!((&group(&status, "b")["id"], &status["config_refused"]), (&id, &json!(false)));
    assert!(!is_paused(a) && !is_paused(b));
    reload("");
    sandbox.status_when("b to go", |status| status["schedule"] == json!([["a"]]));
    kill(daemon, Signal::SIGTERM);
    sandbox.wait(daemon);
    assert_eq!(sandbox.json("replay trace")["identical"], true);
}
