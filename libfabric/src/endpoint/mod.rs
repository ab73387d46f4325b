//! The kinds of endpoint.

mod builder;
mod connected;
mod connectionless;
mod stream;
mod verbs;

pub use builder::EndpointBuilder;
pub use connected::{ConnectError, Connecting, Connection, ConnectionRequest, Listener};
pub use connectionless::Endpoint;
pub use stream::ByteStream;
