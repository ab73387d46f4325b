//! libfabric's objects and calls, as they are on every provider.

pub(crate) mod c_text;
pub(crate) mod fid;
pub(crate) mod interposer;
pub(crate) mod logging;
pub(crate) mod option;
pub(crate) mod request;
pub(crate) mod standing;
pub(crate) mod variables;
pub(crate) mod version;
