//! One side of a check: an endpoint, its peer, and a way to reach that one's process.

use super::worker::{Report, reports};
use crate::{Outcome, print};
use libfabric::{
    Access, Address, Domain, Endpoint, ErrorKind, Hints, Memory, MemoryRegion, Peer, RemoteRegion,
    Result,
};
use std::{
    io, process,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

pub struct Side {
    pub endpoint: Endpoint,
    pub peer: Peer,
    pub timeout: Duration,
    pub partner: Partner,
}

pub struct Partner {
    domain: Domain,
    input: Receiver<Report>,
}

impl Partner {
    /// Gives the partner's bytes, once it has come this far too. The domain keeps moving meanwhile.
    pub fn swap(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        println!("{}", Report::Swap(bytes).to_line());
        loop {
            self.domain.progress()?;
            match self.input.recv_timeout(Duration::from_micros(200)) {
                Ok(Report::Swap(theirs)) => return Ok(theirs),
                Err(RecvTimeoutError::Timeout) => {}
                // The check has ended on the other side, or the parent has given up.
                _ => process::exit(0),
            }
        }
    }

    pub fn meet(&self) -> Result<()> {
        self.swap(Vec::new()).map(drop)
    }
}

impl Side {
    /// A region with these elements, and the ticket of the partner's.
    pub fn share(&self, elements: &[u64]) -> Result<(MemoryRegion<u64>, RemoteRegion<u64>)> {
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let region =
            MemoryRegion::new(&self.endpoint, &Memory::from_vec(elements.to_vec()), access)?;
        let theirs =
            RemoteRegion::from_bytes(&self.partner.swap(region.remote().to_bytes().to_vec())?)?;
        Ok((region, theirs))
    }
}

pub fn run(hints: Hints, timeout: Duration, check: fn(Side) -> Result<()>) -> Outcome {
    let open = || {
        let domain = Domain::open(&hints.first()?)?;
        let endpoint = Endpoint::open(&domain)?;
        let partner = Partner {
            domain,
            input: reports(io::stdin()),
        };
        let address = Address::from_bytes(&partner.swap(endpoint.address()?.to_bytes())?)?;
        Ok(Side {
            peer: endpoint.insert(&address)?,
            endpoint,
            timeout,
            partner,
        })
    };
    let report = match open().and_then(check) {
        Ok(()) => Report::Passed,
        Err(error) if matches!(error.kind(), ErrorKind::NoMatch | ErrorKind::Unsupported) => {
            Report::Unsupported(error.to_string().lines().next().unwrap_or_default().into())
        }
        Err(error) => Report::Failed(error.to_string()),
    };
    print(&report.to_line())
}
