//! The kinds of endpoint.

mod builder;
mod connectionless;
mod verbs;

pub use builder::EndpointBuilder;
pub use connectionless::Endpoint;
