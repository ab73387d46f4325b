//! The cases of limits.
