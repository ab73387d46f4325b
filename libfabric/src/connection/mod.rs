//! Connections: listening, the handshake, and the event queues behind both.

mod connect_error;
mod connecting;
mod established;
mod event_queue;
mod events;
mod listener;
mod passive;
mod request;
mod stream;
pub(crate) mod watchers;

pub use connect_error::ConnectError;
pub use connecting::Connecting;
pub use established::Connection;
pub use listener::Listener;
pub use request::ConnectionRequest;
pub use stream::ByteStream;

use crate::{
    discovery::{EndpointType, Info},
    error::{Error, Result},
};

fn check_connects(info: &Info) -> Result<()> {
    match info.endpoint_type() {
        EndpointType::Msg => Ok(()),
        _ => Err(Error::invalid(format!(
            "{info} has no connections: use `Endpoint`, or find one with `Hints::msg`"
        ))),
    }
}

/// Providers copy private data into a buffer of `most` bytes, some without looking.
fn check_private_data(data: &[u8], most: usize) -> Result<()> {
    if data.len() <= most {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "this provider carries at most {most} bytes of private data, not {}",
        data.len()
    )))
}
