//! The two services, with a client that is killed under load.
#![expect(dead_code, reason = "an example's `main` only reads its arguments")]

#[path = "../../examples/kv_cache_transfer.rs"]
mod kv_cache_transfer;
#[path = "../../examples/rpc_service.rs"]
mod rpc_service;

use libfabric::Address;
use std::{sync::Arc, thread};
use support::*;
use tokio::runtime::Runtime;

const CLIENTS: usize = 3;

/// `open` gives the server's address and the server. `call` makes calls while it is told to.
fn one_client_is_killed<S: FnOnce() + Send>(
    open: impl Fn(&str) -> (Address, S),
    call: impl Fn(&str, &Address, &mut dyn FnMut(u64) -> bool) -> TestResult,
) {
    // sockets is slow, and the other tests cover it.
    let providers: Vec<_> = tested()
        .into_iter()
        .filter(|name| name != "sockets")
        .collect();
    many_processes(1 + CLIENTS * providers.len(), |rank, links| {
        if rank > 0 {
            let server = Address::from_bytes(&links[0].receive()?)?;
            let is_doomed = rank % CLIENTS == 1;
            return call(&providers[(rank - 1) / CLIENTS], &server, &mut |id| {
                if id == 5 {
                    links[0].send(b"under way").expect("the server is there");
                }
                if id == 10 && !is_doomed {
                    links[0]
                        .receive()
                        .expect("the server says when the other is dead");
                }
                is_doomed || id < 25
            });
        }
        for (provider, clients) in providers.iter().zip(links.chunks_mut(CLIENTS)) {
            println!("on {provider}");
            let (address, serve) = open(provider);
            thread::scope(|threads| -> TestResult {
                threads.spawn(serve);
                clients
                    .iter_mut()
                    .try_for_each(|client| client.send(&address.to_bytes()))?;
                clients
                    .iter_mut()
                    .try_for_each(|client| client.receive().map(drop))?;
                clients[0].kill();
                Ok(clients[1..]
                    .iter_mut()
                    .try_for_each(|client| client.send(b"go on"))?)
            })?;
        }
        Ok(())
    });
}

#[test]
fn the_rpc_service_goes_on() {
    let open = |provider: &str| {
        let channel = Arc::new(rpc_service::open(provider).unwrap());
        (channel.address().clone(), || {
            Runtime::new()
                .unwrap()
                .block_on(rpc_service::serve(channel, CLIENTS))
                .unwrap()
        })
    };
    one_client_is_killed(open, |provider, server, goes_on| {
        Ok(Runtime::new()?.block_on(rpc_service::call(
            rpc_service::open(provider)?,
            server,
            goes_on,
        ))?)
    });
}

#[test]
fn the_kv_cache_goes_on() {
    let open = |provider: &str| {
        let ends = kv_cache_transfer::open(provider).unwrap();
        (ends.0.address().clone(), move || {
            kv_cache_transfer::prefill(&ends, CLIENTS).unwrap()
        })
    };
    one_client_is_killed(open, |provider, server, goes_on| {
        kv_cache_transfer::decode(&kv_cache_transfer::open(provider)?, server, goes_on)
    });
}
