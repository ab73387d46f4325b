//! Two endpoints in one process, and a tagged message between them.
#![forbid(unsafe_code)]
use libfabric::{Caps, Domain, Endpoint, Hints};

fn main() -> libfabric::Result<()> {
    let info = Hints::rdm()
        .provider("tcp")
        .caps(Caps::TAGGED)
        .loopback()
        .first()?;
    let domain = Domain::open(&info)?;
    let a = Endpoint::open(&domain)?;
    let b = Endpoint::open(&domain)?;
    let to_b = a.insert(&b.address()?)?;

    let incoming = b.recv(vec![0u8; 64]).tag(7).post()?;
    a.send(to_b, b"hello").tag(7).wait()?;
    assert_eq!(incoming.wait()?.message(), b"hello");
    Ok(())
}
