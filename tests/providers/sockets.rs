//! The cases of sockets.
