//! Listening, connecting and closing, as futures.

use crate::*;
use std::{
    future::poll_fn,
    pin::pin,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};
use tokio::time::timeout;

pub fn run(test: impl Future<Output = TestResult>) -> TestResult {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_time()
        .build()?;
    runtime.block_on(async { timeout(LONG, test).await? })
}

async fn echo_once<M: Threading>(listener: Listener<M>) -> Result<()> {
    listener.request().await?.reject(b"later")?;
    let server = listener
        .request()
        .await?
        .accept(listener.domain(), b"now")
        .await?;
    let received = server.recv(vec![0u8; 8]).await?;
    server.send(received.message().to_vec()).await?;
    server.closed().await
}

async fn call_twice<M: Threading>(domain: Domain<M>, address: Address) -> Result<()> {
    assert_eq!(
        Connection::connect(&domain, &address, &[])
            .await
            .unwrap_err()
            .private_data(),
        b"later"
    );
    let client = Connection::connect(&domain, &address, &[]).await?;
    assert_eq!(client.private_data(), b"now");
    client.send(b"echo").await?;
    assert_eq!(client.recv(vec![0u8; 8]).await?.message(), b"echo");
    Ok(())
}

#[test]
fn tasks_of_several_threads_connect_and_part() {
    each_connected(Caps::MSG, |info| {
        run(async {
            let listener = Listener::open(&Domain::open(info)?)?;
            assert!(timeout(SHORT, listener.request()).await.is_err());
            let client = tokio::spawn(call_twice(Domain::open(info)?, listener.address()?));
            tokio::spawn(echo_once(listener)).await??;
            Ok(client.await??)
        })
    });
}

#[test]
fn local_futures_need_no_reactor() {
    each_connected(Caps::MSG, |info| {
        let domain = Domain::open_as::<Local>(info)?;
        let listener = Listener::open(&domain)?;
        let client = call_twice(domain, listener.address()?);
        Ok(smol::block_on(smol::future::try_zip(client, echo_once(listener))).map(drop)?)
    });
}

#[test]
fn idle_futures_are_left_asleep() {
    each_connected(Caps::MSG, |info| {
        run(async {
            let domain = Domain::open(info)?;
            let (_client, server) = connect(&domain)?;
            let listener = Listener::open(&domain)?;
            let mut either = pin!(smol::future::or(server.closed(), async {
                listener.request().await.map(drop)
            }));
            let polls = AtomicUsize::new(0);
            let mut counted = pin!(poll_fn(|context| {
                polls.fetch_add(1, Relaxed);
                either.as_mut().poll(context)
            }));
            // They wake themselves until the task that drives the domain has started.
            for _ in 0..100 {
                polls.store(0, Relaxed);
                assert!(timeout(10 * SHORT, &mut counted).await.is_err());
                if polls.load(Relaxed) <= 3 {
                    return Ok(());
                }
            }
            Err(format!("polled {polls:?} times with nothing to do").into())
        })
    });
}
