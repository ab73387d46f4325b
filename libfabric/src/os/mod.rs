//! What the system provides: pages, descriptors, and the life of the process.

pub(crate) mod descriptors;
pub(crate) mod exit_files;
pub(crate) mod host;
pub(crate) mod pages;
pub(crate) mod process;
pub(crate) mod shortage;
pub(crate) mod socket_address;
