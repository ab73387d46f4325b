//! The manual's pages, each as an item's documentation, so that their samples are doctests.
#![deny(rustdoc::broken_intra_doc_links)]

#[doc(no_inline)]
pub use libfabric::*;

include!(concat!(env!("OUT_DIR"), "/pages.rs"));
