//! The kinds of endpoint.

mod builder;

mod connectionless;
mod scalable;
mod shared;

pub(crate) mod verbs;

pub use builder::EndpointBuilder;

pub use connectionless::Endpoint;
pub use scalable::{ReceiveContext, ScalableEndpoint, TransmitContext};
pub use shared::{SharedReceiveContext, SharedTransmitContext};
