//! What every other module rests on.

pub(crate) mod c_text;
pub(crate) mod environment;
pub(crate) mod error;
pub(crate) mod logging;
pub(crate) mod process;
pub(crate) mod quirks;
pub(crate) mod version;
