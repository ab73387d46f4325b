//! The kinds of endpoint.

mod builder;
mod connected;
mod connectionless;
mod scalable;
mod shared;
mod stream;
mod verbs;

pub use builder::EndpointBuilder;
pub use connected::{ConnectError, Connecting, Connection, ConnectionRequest, Listener};
pub use connectionless::Endpoint;
pub use scalable::{ReceiveContext, ScalableEndpoint, TransmitContext};
pub use shared::{SharedReceiveContext, SharedTransmitContext};
pub use stream::ByteStream;
