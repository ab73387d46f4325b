//! The examples of remote memory. Each checks its own result.
#![expect(dead_code, reason = "an example's `main` only chooses the provider")]

#[path = "../../examples/key_value_store.rs"]
mod key_value_store;

use support::{TestResult, tested};

#[test]
fn the_key_value_store_loses_no_update() -> TestResult {
    Ok(tested()
        .iter()
        .try_for_each(|provider| key_value_store::run(provider))?)
}
