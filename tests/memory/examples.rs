//! The examples of remote memory. Each checks its own result.
#![expect(dead_code, reason = "an example's `main` only chooses the provider")]

#[path = "../../examples/key_value_store.rs"]
mod key_value_store;
#[path = "../../examples/kv_cache_transfer.rs"]
mod kv_cache_transfer;

use std::{
    env,
    process::{Command, Stdio},
};
use support::{TestResult, tested};

#[test]
fn the_key_value_store_loses_no_update() -> TestResult {
    Ok(tested()
        .iter()
        .try_for_each(|provider| key_value_store::run(provider))?)
}

#[test]
fn the_kv_cache_arrives() -> TestResult {
    for provider in tested() {
        let mut again = Command::new(env::current_exe()?);
        again
            .args(["--exact", "examples::the_kv_cache_arrives", "--nocapture"])
            .stdout(Stdio::null());
        kv_cache_transfer::run(&provider, again.env("TEST_PROVIDERS", &provider))?;
    }
    Ok(())
}
