//! Addresses, endpoints and messages, on real providers.

mod exchange;
