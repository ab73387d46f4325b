//! Moves a request's KV cache from a prefill process to a decode process, page by page and layer by
//! layer.
//!
//! The decoder says which of its pages are free. The prefiller writes each layer to them with one
//! call, and the decoder counts the immediates.
//!
//! `cargo run --example kv_cache_transfer [PROVIDER]`
#![forbid(unsafe_code)]

use libfabric::{
    Access, Address, Caps, Domain, Endpoint, Hints, Memory, MemoryRegion, RemoteRegion,
};
use serde_json::{from_slice, to_vec};
use std::{env, error::Error, process::Command, time::Duration};

const LAYERS: usize = 4;
const PAGES_PER_LAYER: usize = 32;
/// In elements of 16 bits.
const PAGE: usize = 16 << 10;
const LAYER: usize = PAGES_PER_LAYER * PAGE;
const PATIENCE: Duration = Duration::from_secs(30);
/// The variable in which the prefiller finds the decoder's address.
const DECODER: &str = "KV_CACHE_DECODER";

/// Its id, the decoder's cache, and the pages of each layer that are to be filled.
type Request = (u32, RemoteRegion<u16>, Vec<usize>);

/// Stands for what a model computes.
fn contents(layer: usize, page: usize) -> Vec<u16> {
    vec![(1 + layer * PAGES_PER_LAYER + page) as u16; PAGE]
}

fn prefill(endpoint: &Endpoint, decoder: &Address) -> Result<(), Box<dyn Error>> {
    let decoder = endpoint.insert(decoder)?;
    let cache = MemoryRegion::new(
        endpoint,
        &Memory::zeroed_huge(LAYERS * LAYER)?,
        Access::empty(),
    )?;
    endpoint
        .send(decoder, endpoint.address()?.to_bytes())
        .post()?
        .wait_timeout(PATIENCE)?;
    let message = endpoint
        .recv(vec![0; 1024])
        .post()?
        .wait_timeout(PATIENCE)?;
    let (id, remote, free_pages): Request = from_slice(message.message())?;

    let mut writes = Vec::new();
    for layer in 0..LAYERS {
        for page in 0..free_pages.len() {
            cache
                .memory()
                .write(layer * LAYER + page * PAGE, &contents(layer, page))?;
        }
        let range = layer * LAYER..(layer + 1) * LAYER;
        let from = cache.slice(range.clone())?;
        let to = remote.slice(range)?;
        let pages = free_pages.iter().copied().enumerate();
        writes.push(
            endpoint
                .write_pages(decoder, from, &to, PAGE, pages)
                .data(id.into())
                .delivered()
                .post()?,
        );
    }
    Ok(writes
        .into_iter()
        .try_for_each(|write| write.wait_timeout(PATIENCE).map(drop))?)
}

fn decode(endpoint: &Endpoint, prefiller: &mut Command) -> Result<(), Box<dyn Error>> {
    let cache = MemoryRegion::new(
        endpoint,
        &Memory::zeroed_huge(LAYERS * LAYER)?,
        Access::REMOTE_WRITE,
    )?;
    let _serving = endpoint.domain().progress_thread()?;
    let mut child = prefiller
        .env(DECODER, endpoint.address()?.to_string())
        .spawn()?;
    let greeting = endpoint
        .recv(vec![0; 1024])
        .post()?
        .wait_timeout(PATIENCE)?;
    let prefiller = endpoint.insert(&Address::from_bytes(greeting.message())?)?;

    let request: Request = (7, cache.remote(), vec![9, 10, 11, 30, 2, 17]);
    endpoint
        .send(prefiller, to_vec(&request)?)
        .post()?
        .wait_timeout(PATIENCE)?;
    let (id, _, free_pages) = request;
    endpoint
        .receive_queue()
        .wait_immediates(id.into(), LAYERS, PATIENCE)?;

    for (place, found) in cache.memory().to_vec(..)?.chunks(PAGE).enumerate() {
        let source = free_pages
            .iter()
            .position(|&page| page == place % PAGES_PER_LAYER);
        assert!(
            found
                == source.map_or(vec![0; PAGE], |page| contents(
                    place / PAGES_PER_LAYER,
                    page
                )),
            "page {place}"
        );
    }
    assert!(child.wait()?.success());
    println!(
        "{} pages of {} KiB arrived in their places",
        LAYERS * free_pages.len(),
        PAGE * size_of::<u16>() / 1024
    );
    Ok(())
}

/// `again` starts this program once more, to be the prefiller.
pub(crate) fn run(provider: &str, again: &mut Command) -> Result<(), Box<dyn Error>> {
    let info = Hints::rdm()
        .provider(provider)
        .caps(Caps::MSG | Caps::RMA)
        .loopback()
        .first()?;
    let endpoint = Endpoint::open(&Domain::open(&info)?)?;
    match env::var(DECODER) {
        Ok(decoder) => prefill(&endpoint, &decoder.parse()?),
        Err(_) => decode(&endpoint, again),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let provider = env::args().nth(1).unwrap_or("tcp".into());
    run(&provider, Command::new(env::current_exe()?).arg(&provider))
}
