//! A service on tokio that answers requests of any size, and outlives its clients.
//!
//! ```text
//! cargo run --example rpc_service tcp            # prints its address
//! cargo run --example rpc_service tcp ADDRESS    # a client
//! ```
#![forbid(unsafe_code)]

use libfabric::{Address, Caps, Domain, Hints, Result};
use libfabric_protocols::{Channel, ChannelOptions};
use std::{env, sync::Arc, time::Duration};

/// A request and its response begin with the same number.
const ID_LEN: usize = 8;

pub(crate) fn open(provider: &str) -> Result<Channel> {
    let hints = Hints::rdm().provider(provider).caps(Caps::MSG | Caps::RMA);
    let options = ChannelOptions::default().timeout(Duration::from_secs(3));
    Channel::open_with(&Domain::open(&hints.loopback().first()?)?, options)
}

/// Serves until so many clients have left.
pub(crate) async fn serve(channel: Arc<Channel>, mut clients: usize) -> Result<()> {
    while clients > 0 {
        match channel.recv_async(Vec::new()).await? {
            // A task for each request, so that a client that is slow to receive holds up no other.
            (link, Ok(mut request)) if request.len() >= ID_LEN => {
                let channel = channel.clone();
                tokio::spawn(async move {
                    request[ID_LEN..].make_ascii_uppercase();
                    // If this fails, `recv_async` says why.
                    let _ = channel.send_async(link, request).await;
                });
            }
            (link, Ok(_)) => channel.close(link),
            (link, Err(reason)) => {
                println!("{link:?} has left: {reason}");
                clients -= 1;
            }
        }
    }
    Ok(())
}

/// Makes calls, one at a time, for as long as `goes_on` says.
pub(crate) async fn call(
    channel: Channel,
    server: &Address,
    mut goes_on: impl FnMut(u64) -> bool,
) -> Result<()> {
    let link = channel.connect(server)?;
    for id in (0..).take_while(|&id| goes_on(id)) {
        let len = [10, 10_000, 1_000_000][id as usize % 3];
        let request = [&id.to_le_bytes()[..], &vec![b'a'; len]].concat();
        let buffer = channel.send_async(link, request).await?;
        let response = channel.recv_async(buffer).await?.1?;
        assert!(response[..ID_LEN] == id.to_le_bytes() && response[ID_LEN..] == vec![b'A'; len]);
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let channel = open(&env::args().nth(1).unwrap_or("tcp".into()))?;
    match env::args().nth(2) {
        Some(server) => {
            call(channel, &server.parse()?, |id| id < 100).await?;
            println!("100 calls were answered");
            Ok(())
        }
        None => {
            println!("serving at {}", channel.address());
            serve(Arc::new(channel), usize::MAX).await
        }
    }
}
