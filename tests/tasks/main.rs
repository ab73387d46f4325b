//! Futures, on tokio, on smol, and with nothing to drive them.

mod dropping;
mod executor;
mod executors;
mod idle;
mod others;
#[path = "../../examples/request_response.rs"]
mod request_response;
mod stress;
mod wakers;
mod waking;

#[test]
fn the_request_response_example_runs() {
    request_response::main().unwrap();
}
