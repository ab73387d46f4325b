//! A job whose launcher only sets variables: rank 0 listens, and every other rank keeps a
//! connection to it.
//!
//! Rank 0 takes `MASTER_PORT` if it can. torchrun's own store is often there first, so there is one
//! spare port.

mod client;
mod dial;
pub(super) mod frame;
mod listener;
mod relay;
mod server;

use super::{
    Exchange, Place,
    link::Link,
    wait::{Task, Wait},
};
use crate::{Error, ErrorKind, Result};
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

/// Far enough that jobs on neighbouring ports do not meet. Even, because Linux gives listeners odd
/// ports and outgoing connections even ones, so the spare of a port that it picked is on the less
/// crowded side too.
const SPARE_PORT_DISTANCE: u16 = 1000;

/// How long a listener on `MASTER_PORT` may be silent before the spare port is tried as well.
const PATIENCE: Duration = Duration::from_millis(250);

/// Where rank 0 is.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Master {
    pub(super) host: String,
    pub(super) port: u16,
    /// torchrun says that its store has `port`.
    pub(super) port_has_store: bool,
    /// The launcher says that every rank is on one host.
    pub(super) one_host: bool,
    /// Tells this job from another whose ports overlap. It is no secret.
    pub(super) job: u64,
}

impl Master {
    fn spare_port(&self) -> u16 {
        self.port
            .checked_add(SPARE_PORT_DISTANCE)
            .unwrap_or_else(|| self.port - SPARE_PORT_DISTANCE)
    }

    /// The ports that rank 0 may be on, in its order of preference.
    fn ports(&self) -> Vec<u16> {
        if self.port_has_store {
            vec![self.spare_port()]
        } else {
            vec![self.port, self.spare_port()]
        }
    }

    /// Tries until the deadline: under Kubernetes, a name appears only once its pod is running.
    fn resolve(&self, wait: &mut Wait<'_>) -> Result<Vec<IpAddr>> {
        let mut reason = "the resolver did not answer".to_owned();
        loop {
            let name = (self.host.clone(), 0);
            match Task::start(move || name.to_socket_addrs())?.result(wait, wait.end_of_grace())? {
                Some(Ok(found)) if found.len() > 0 => {
                    return Ok(found.map(|address| address.ip()).collect());
                }
                Some(Err(error)) => reason = error.to_string(),
                _ => {}
            }
            wait.poll(&mut [], wait.after(PATIENCE))?;
            if wait.expired() {
                let message = format!(
                    "rank 0 cannot be found: MASTER_ADDR is {:?}: {reason}",
                    self.host
                );
                return Err(Error::new(ErrorKind::Unreachable, message));
            }
        }
    }
}

/// Ranks other than 0 learn that everyone has come from their first collective.
pub(super) fn connect(
    master: &Master,
    place: Place,
    wait: &mut Wait<'_>,
) -> Result<Box<dyn Exchange>> {
    let addresses = master.resolve(wait)?;
    Ok(match place.rank {
        0 => Box::new(server::Server::open(
            listener::Listener::open(master, &addresses, place, wait)?,
            place.size,
        )?),
        _ => Box::new(client::Client::connect(master, &addresses, place, wait)?),
    })
}

fn link(stream: TcpStream) -> Link {
    // This only saves time, and fails only on a connection that reading will find closed.
    let _ = stream.set_nodelay(true);
    Link::new(stream)
}
