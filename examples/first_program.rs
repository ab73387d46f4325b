//! A message between two processes. Start one, and then another with the address that it prints.
#![forbid(unsafe_code)]
use libfabric::{Domain, Endpoint, Hints};

fn main() -> libfabric::Result<()> {
    let info = Hints::rdm().provider("tcp").loopback().first()?;
    let endpoint = Endpoint::open(&Domain::open(&info)?)?;

    if let Some(address) = std::env::args().nth(1) {
        let peer = endpoint.insert(&address.parse()?)?;
        endpoint.send(peer, b"hello").delivered().wait()?;
    } else {
        println!("{}", endpoint.address()?);
        let received = endpoint.recv(vec![0u8; 64]).wait()?;
        println!("{}", String::from_utf8_lossy(received.message()));
    }
    Ok(())
}
