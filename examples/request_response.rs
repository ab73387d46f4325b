//! A request/response server and its client on tokio, with timeouts and graceful shutdown.
//!
//! A request is a tagged message of the client's address and a text. The tag names the request, and
//! the response has the same one. The immediate data is how many milliseconds the work takes.
#![forbid(unsafe_code)]

use libfabric::{Address, Caps, Domain, Endpoint, ErrorKind, Hints, Peer, Received};
use std::{error::Error, time::Duration};
use tokio::{
    sync::oneshot,
    task::JoinSet,
    time::{error::Elapsed, sleep, timeout},
};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const LONGEST_MESSAGE: usize = 1024;
const PATIENCE: Duration = Duration::from_secs(30);

/// Serves until `stop`, finishes the requests that it has begun, and says how many it answered.
async fn serve(endpoint: Endpoint, mut stop: oneshot::Receiver<()>) -> Result<usize> {
    let mut handlers = JoinSet::new();
    let mut answered = 0;
    let mut count =
        |handled: Result<()>| handled.map_or_else(|error| eprintln!("{error}"), |()| answered += 1);
    let receive = || {
        endpoint
            .recv(vec![0u8; LONGEST_MESSAGE])
            .tag(0)
            .ignore(u64::MAX)
            .post()
    };
    let mut incoming = receive()?;
    loop {
        // The receive is only borrowed, so it stays posted when another branch wins.
        tokio::select! {
            request = &mut incoming => {
                incoming = receive()?;
                match request {
                    Ok(request) => drop(handlers.spawn(respond(endpoint.clone(), request))),
                    Err(failed) if failed.kind() == ErrorKind::Truncated => eprintln!("{failed}"),
                    Err(failed) => return Err(failed.into_parts().0.into()),
                }
            }
            Some(handled) = handlers.join_next() => count(handled?),
            _ = &mut stop => break,
        }
    }

    // A request may have arrived just now; the result says whether it or the cancellation won.
    incoming.cancel();
    if let Ok(Ok(request)) = timeout(PATIENCE, incoming).await {
        handlers.spawn(respond(endpoint.clone(), request));
    }
    while let Some(handled) = handlers.join_next().await {
        count(handled?);
    }
    timeout(PATIENCE, endpoint.flushed()).await??;
    Ok(answered)
}

async fn respond(endpoint: Endpoint, request: Received<Vec<u8>>) -> Result<()> {
    let (len, rest) = request
        .message()
        .split_first_chunk()
        .ok_or("the request is empty")?;
    let (address, text) = rest
        .split_at_checked(u16::from_le_bytes(*len).into())
        .ok_or("the request is cut short")?;
    let client = endpoint.insert(&Address::from_bytes(address)?)?;
    sleep(Duration::from_millis(request.data().unwrap_or(0)).min(PATIENCE)).await;
    timeout(
        PATIENCE,
        endpoint
            .send(client, text.to_ascii_uppercase())
            .tag(request.tag()),
    )
    .await??;
    Ok(())
}

#[derive(Clone)]
struct Client {
    endpoint: Endpoint,
    server: Peer,
}

impl Client {
    /// At the deadline the receive is dropped, which cancels it.
    async fn call(
        &self,
        id: u64,
        text: &str,
        work_millis: u64,
        patience: Duration,
    ) -> Result<String> {
        let address = self.endpoint.address()?.to_bytes();
        let request = [
            &u16::try_from(address.len())?.to_le_bytes(),
            &*address,
            text.as_bytes(),
        ]
        .concat();
        let response = self
            .endpoint
            .recv(vec![0u8; LONGEST_MESSAGE])
            .tag(id)
            .post()?;
        timeout(
            PATIENCE,
            self.endpoint
                .send(self.server, request)
                .tag(id)
                .data(work_millis),
        )
        .await??;
        Ok(String::from_utf8(
            timeout(patience, response).await??.message().to_vec(),
        )?)
    }
}

/// Runs both sides, each in a domain of its own.
#[tokio::main]
pub async fn main() -> Result<()> {
    let info = Hints::rdm()
        .provider("tcp")
        .caps(Caps::TAGGED)
        .loopback()
        .first()?;
    let listening = Endpoint::open(&Domain::open(&info)?)?;
    let endpoint = Endpoint::open(&Domain::open(&info)?)?;
    let client = Client {
        server: endpoint.insert(&listening.address()?)?,
        endpoint,
    };
    let (stop, stopped) = oneshot::channel();
    let server = tokio::spawn(serve(listening, stopped));

    let mut calls = JoinSet::new();
    for id in 0..100 {
        let client = client.clone();
        calls.spawn(async move {
            (
                id,
                client
                    .call(id, &format!("request {id}"), id % 5, PATIENCE)
                    .await,
            )
        });
    }
    for (id, response) in calls.join_all().await {
        assert_eq!(response?, format!("REQUEST {id}"));
    }

    let too_slow = client
        .call(100, "slow", 500, Duration::from_millis(1))
        .await;
    assert!(too_slow.is_err_and(|error| error.is::<Elapsed>()));
    // Messages keep their order, so once this is answered the server has begun the slow request.
    assert_eq!(client.call(101, "quick", 0, PATIENCE).await?, "QUICK");

    let late = client
        .endpoint
        .recv(vec![0u8; LONGEST_MESSAGE])
        .tag(100)
        .post()?;
    stop.send(())
        .map_err(|()| "the server has stopped by itself")?;
    assert_eq!(timeout(PATIENCE, late).await??.message(), b"SLOW");
    assert_eq!(server.await??, 102);
    println!("102 requests answered; one timed out, and was finished during shutdown");
    Ok(())
}
