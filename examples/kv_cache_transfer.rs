//! A prefill server writes pages of its KV cache to decoders, which use them where they land.
//!
//! ```text
//! cargo run --example kv_cache_transfer tcp            # prints its address
//! cargo run --example kv_cache_transfer tcp ADDRESS    # a decoder
//! ```
#![forbid(unsafe_code)]

use libfabric::{
    Access, Address, Caps, Domain, Endpoint, Hints, Loan, Memory, MemoryRegion, Pool, RemoteRegion,
};
use libfabric_protocols::{Channel, ChannelOptions};
use std::{env, thread, time::Duration};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PAGES: usize = 64;
/// In elements of 16 bits.
const PAGE: usize = 32 << 10;
const PAGES_PER_REQUEST: usize = 8;
const PATIENCE: Duration = Duration::from_secs(30);

/// The decoder's endpoint, its buffer, and the pages that it wants there.
type Request = (Address, RemoteRegion<u16>, Vec<usize>);

/// Requests go over the channel, and pages through the endpoint.
pub(crate) fn open(provider: &str) -> Result<(Channel, Endpoint)> {
    let hints = Hints::rdm().provider(provider).caps(Caps::MSG | Caps::RMA);
    let domain = Domain::open(&hints.loopback().first()?)?;
    let options = ChannelOptions::default().timeout(Duration::from_secs(3));
    Ok((
        Channel::open_with(&domain, options)?,
        Endpoint::open(&domain)?,
    ))
}

fn write(endpoint: &Endpoint, cache: &MemoryRegion<u16>, request: &[u8]) -> Result<()> {
    let (decoder, buffer, pages): Request = serde_json::from_slice(request)?;
    let decoder = endpoint.insert(&decoder)?;
    let write = endpoint.write_pages(
        decoder,
        cache.slice(..)?,
        &buffer,
        PAGE,
        pages.into_iter().zip(0..),
    );
    write.delivered().post()?.wait_timeout(PATIENCE)?;
    Ok(())
}

/// Serves until so many decoders have left.
pub(crate) fn prefill(
    (channel, endpoint): &(Channel, Endpoint),
    mut decoders: usize,
) -> Result<()> {
    let cache = &MemoryRegion::new(endpoint, &Memory::zeroed(PAGES * PAGE)?, Access::empty())?;
    for page in 0..PAGES {
        cache
            .memory()
            .write(page * PAGE, &vec![page as u16; PAGE])?;
    }
    // A thread for each request, so that a decoder that has died holds up no other.
    thread::scope(|threads| {
        while decoders > 0 {
            match channel.recv(Vec::new())? {
                (link, Ok(request)) => drop(threads.spawn(move || {
                    let failure = write(endpoint, cache, &request)
                        .err()
                        .map(|error| error.to_string());
                    let _ = channel.send(link, failure.unwrap_or_default().into());
                })),
                (link, Err(reason)) => {
                    println!("{link:?} has left: {reason}");
                    decoders -= 1;
                }
            }
        }
        Ok(())
    })
}

/// Fetches pages for as long as `goes_on` says.
pub(crate) fn decode(
    (channel, endpoint): &(Channel, Endpoint),
    server: &Address,
    mut goes_on: impl FnMut(u64) -> bool,
) -> Result<()> {
    let link = channel.connect(server)?;
    let pool = Pool::<u16>::new(endpoint, 2, PAGES_PER_REQUEST * PAGE)?;
    for step in (0..).take_while(|&step| goes_on(step)) {
        let pages: Vec<_> = (0..PAGES_PER_REQUEST)
            .map(|place| (step as usize + 7 * place) % PAGES)
            .collect();
        let loan = Loan::new(
            endpoint,
            pool.take().ok_or("the pool is empty")?,
            Access::REMOTE_WRITE,
        )?;
        let request: Request = (endpoint.address()?, loan.remote(), pages);
        channel.send(link, serde_json::to_vec(&request)?)?;
        let failure = channel.recv_timeout(Vec::new(), PATIENCE)?.1?;
        if !failure.is_empty() {
            return Err(String::from_utf8(failure)?.into());
        }
        let landed = loan.end();
        for (found, page) in landed.chunks(PAGE).zip(request.2) {
            assert!(found == vec![page as u16; PAGE]);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let ends = open(&env::args().nth(1).unwrap_or("tcp".into()))?;
    match env::args().nth(2) {
        Some(server) => {
            decode(&ends, &server.parse()?, |step| step < 100)?;
            println!("{} pages arrived", 100 * PAGES_PER_REQUEST);
            Ok(())
        }
        None => {
            println!("serving at {}", ends.0.address());
            prefill(&ends, usize::MAX)
        }
    }
}
