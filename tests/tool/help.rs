//! Completions and man pages.

use crate::run::ofi;
use std::{env, fs, process};
use support::assert_contains;

#[test]
fn completions_have_the_options() {
    for shell in ["bash", "ZSH", "fish"] {
        assert_contains(ofi(&format!("completions {shell}")).succeeds(), "loopback");
    }
}

#[test]
fn each_command_has_a_man_page() {
    let folder = env::temp_dir().join(format!("ofi-man-{}", process::id()));
    ofi(&format!("man {}", folder.display())).succeeds();
    let page = |name| fs::read_to_string(folder.join(name)).unwrap();
    assert_contains(page("ofi.1"), "pingpong");
    assert_contains(page("ofi-info.1"), "provider");
    fs::remove_dir_all(folder).unwrap();
    assert_contains(
        ofi("man /dev/null/pages").fails(),
        "cannot write to /dev/null/pages",
    );
}
