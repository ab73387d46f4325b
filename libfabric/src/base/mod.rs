//! What every other module rests on.

pub(crate) mod error;
pub(crate) mod process;
