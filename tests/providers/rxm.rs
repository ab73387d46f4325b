//! The cases of rxm.
