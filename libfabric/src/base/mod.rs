//! What every other module rests on.

pub(crate) mod c_text;
pub(crate) mod envelope;
pub(crate) mod environment;
pub(crate) mod error;
pub(crate) mod exit_files;
pub(crate) mod failed;
pub(crate) mod fid;
pub(crate) mod fork;
pub(crate) mod hash;
pub(crate) mod lock;
pub(crate) mod logging;
pub(crate) mod neighbours;
pub(crate) mod pages;
pub(crate) mod process;
pub(crate) mod quarantine;
pub(crate) mod shm_file;
pub(crate) mod shortage;
pub(crate) mod signals;
pub(crate) mod threading;
pub(crate) mod verbs;
pub(crate) mod version;
