//! `ofi info`.

use crate::{assert_contains, child};
use libfabric::{Hints, Version};
use serde_json::Value;
use std::{collections::HashSet, fs::File, process::Command};

fn ofi_info(arguments: &str, variables: &[(&str, &str)]) -> Command {
    let mut command = child::command(env!("CARGO_BIN_EXE_ofi"), variables);
    command.arg("info").args(arguments.split_whitespace());
    command
}

#[track_caller]
fn printed(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(
        (
            output.status.code(),
            String::from_utf8_lossy(&output.stderr)
        ),
        (Some(0), "".into())
    );
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_complains(mut command: Command, status: i32, message: &str) {
    let output = command.output().unwrap();
    assert_contains(String::from_utf8_lossy(&output.stderr), message);
    assert_eq!(
        (output.status.code(), output.stdout),
        (Some(status), vec![])
    );
}

fn json(command: Command) -> Vec<Value> {
    serde_json::from_str(&printed(command)).unwrap()
}

#[test]
fn the_table_has_a_row_for_each_provider_under_its_headings() {
    let table = printed(ofi_info("", &[]));
    let (heading, rows) = table.split_once('\n').unwrap();
    assert!(
        heading.starts_with("PROVIDER") && heading.ends_with("CAPABILITIES"),
        "{heading}"
    );
    for provider in ["tcp ", "sockets ", "shm ", "udp "] {
        assert!(rows.lines().any(|row| row.starts_with(provider)), "{table}");
    }
    for row in rows.lines() {
        let cell = row[heading.find("TYPE").unwrap()..]
            .split(' ')
            .next()
            .unwrap();
        assert!(["rdm", "msg", "dgram"].contains(&cell), "{table}");
        assert_eq!(
            rows.lines().filter(|other| *other == row).count(),
            1,
            "{table}"
        );
    }
}

#[test]
fn options_narrow_the_list() {
    let found = json(ofi_info(
        "-p sockets -t FI_EP_MSG -c tagged,rma -c FI_ATOMIC -d lo --json",
        &[],
    ));
    assert!(!found.is_empty());
    for info in found {
        assert_eq!(info["fabric_attr"]["prov_name"], "sockets");
        assert_eq!(info["ep_attr"]["type"], "FI_EP_MSG");
        assert_eq!(info["domain_attr"]["name"], "lo");
        for capability in ["FI_TAGGED", "FI_RMA", "FI_ATOMIC"] {
            assert!(
                info["caps"]
                    .as_array()
                    .unwrap()
                    .contains(&capability.into()),
                "{info}"
            );
        }
    }
}

#[test]
fn verbose_shows_every_attribute() {
    let text = printed(ofi_info("-v -p shm", &[]));
    assert!(text.starts_with("shm FI_EP_RDM on shm (shm)\n"), "{text}");
    assert_contains(
        &text,
        &format!(
            "inject_size: {},",
            Hints::new().provider("shm").first().unwrap().inject_size()
        ),
    );
    assert_contains(&text, "protocol: FI_PROTO_SHM,");
}

#[test]
fn providers_and_variables_are_listed() {
    assert_contains(printed(ofi_info("--list", &[])), "\nsockets ");
    assert!(
        json(ofi_info("--list --json", &[]))
            .iter()
            .any(|provider| provider["name"] == "shm")
    );
    let awkward = [("FI_TCP_IFACE", "a\"b\\\n")];
    assert_contains(
        printed(ofi_info("--env", &awkward)),
        r#"FI_TCP_IFACE = "a\"b\\\n""#,
    );
    let variables = json(ofi_info("--env --json", &awkward));
    assert_eq!(
        variables
            .iter()
            .find(|each| each["name"] == awkward[0].0)
            .unwrap()["value"],
        awkward[0].1
    );
}

#[test]
fn no_match_is_explained_with_status_1() {
    assert_complains(ofi_info("-p tpc", &[]), 1, "did you mean \"tcp\"?");
    assert_complains(
        ofi_info("-p udp -t dgram -c rma --json", &[]),
        1,
        "udp: ruled out by capability FI_RMA",
    );
    assert_complains(
        ofi_info("-p shm", &[("FI_PROVIDER", "tcp")]),
        1,
        "hidden by FI_PROVIDER",
    );
}

#[test]
fn a_bad_argument_has_status_2() {
    assert_complains(ofi_info("-t rmd", &[]), 2, "did you mean `rdm`?");
    assert_complains(ofi_info("-c taged", &[]), 2, "did you mean `tagged`?");
    assert_complains(ofi_info("--list -p tcp", &[]), 2, "cannot be used with");
}

#[test]
fn a_fatal_variable_is_named() {
    let is_old = libfabric::version() < Version::new(1, 18);
    let name = if is_old {
        "FI_EFA_SHM_MAX_MEDIUM_SIZE"
    } else {
        "FI_EFA_MTU_SIZE"
    };
    assert_complains(ofi_info("", &[(name, "4096")]), 1, name);
}

#[test]
fn a_closed_pipe_is_no_error_but_a_full_disk_is() {
    let mut piped = ofi_info("", &[]);
    let mut full = ofi_info("", &[]);
    piped.stdout(nix::unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC).unwrap().1);
    assert_eq!(printed(piped), "");
    full.stdout(File::create("/dev/full").unwrap());
    assert_complains(full, 1, "No space left");
}

#[test]
fn each_domain_has_one_row_and_the_first_choice_is_marked() {
    let table = printed(ofi_info("", &[]));
    let keys: Vec<Vec<&str>> = table
        .lines()
        .map(|row| row.split_whitespace().take(3).collect())
        .collect();
    assert_eq!(
        keys.iter().collect::<HashSet<_>>().len(),
        keys.len(),
        "{table}"
    );
    let marked: Vec<&str> = table
        .lines()
        .filter(|row| row.ends_with("<- first choice"))
        .collect();
    assert_eq!(marked, [table.lines().nth(1).unwrap()]);
    let all = printed(ofi_info("--all", &[]));
    assert_eq!(all.lines().count(), 1 + json(ofi_info("--json", &[])).len());
    assert!(all.lines().count() > keys.len(), "{all}");

    let first = Hints::new().loopback().first().unwrap();
    let table = printed(ofi_info("--loopback", &[]));
    assert!(
        table.lines().nth(1).unwrap().starts_with(first.provider()),
        "{table}"
    );
}

#[test]
fn providers_are_chosen_as_people_type_them() {
    let expected = printed(ofi_info("-p tcp,shm", &[]));
    assert!(
        expected.contains("\ntcp ") && expected.contains("\nshm ") && !expected.contains("udp"),
        "{expected}"
    );
    let mut typed = ofi_info("-p", &[]);
    typed.arg(" TCP , Shm,");
    assert_eq!(printed(typed), expected);
}
