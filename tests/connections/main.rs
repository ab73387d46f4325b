//! Listeners, connections and byte streams, on the providers that have connections.

mod awaiting;
mod domains;
mod ending;
mod handshake;
mod operations;
mod stream;
mod threads;

use libfabric::*;
use support::*;

const PROVIDERS: [&str; 2] = ["tcp", "sockets"];

fn connected_hints(provider: &str) -> Hints {
    match provider {
        "verbs" => Hints::msg().provider(provider).source(&verbs_address(), ""),
        _ => Hints::msg().provider(provider).loopback(),
    }
}

fn connected_providers() -> &'static [&'static str] {
    match tested() == ["verbs;ofi_rxm"] {
        true => &["verbs"],
        false => &PROVIDERS,
    }
}

/// Runs `test` on each provider that has connections.
#[track_caller]
fn each_connected(caps: Caps, test: impl Fn(&Info) -> TestResult) {
    for provider in connected_providers() {
        let info = connected_hints(provider)
            .caps(caps)
            .first()
            .expect("the provider has connections");
        println!("on {info}");
        test(&info).unwrap_or_else(|error| panic!("on {info}: {error}"));
    }
}

/// The client's and the server's end of a new connection, both in `domain`.
fn connect<M: Threading>(domain: &Domain<M>) -> Result<(Connection<M>, Connection<M>)> {
    let listener = Listener::open(domain)?;
    let connecting = Connection::connect(domain, &listener.address()?, &[]);
    let server = listener
        .wait_request(LONG)?
        .accept(domain, &[])
        .wait_timeout(LONG)?;
    Ok((connecting.wait_timeout(LONG)?, server))
}

fn assert_carries<M: Threading>(
    from: &Connection<M>,
    to: &Connection<M>,
    len: usize,
) -> TestResult {
    let incoming = to.recv(vec![0u8; len + 1]).post()?;
    from.send(pattern(len, 1)).post()?.wait_timeout(LONG)?;
    assert!(
        incoming.wait_timeout(LONG)?.message() == pattern(len, 1),
        "{len} bytes"
    );
    Ok(())
}
