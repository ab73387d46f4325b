//! The cases of datagrams.
