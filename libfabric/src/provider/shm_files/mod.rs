//! shm's files in `/dev/shm`, and its table of the peers whose files it has mapped.
//!
//! | Symptom | Cause | Versions | Test, in `providers` |
//! |---|---|---|---|
//! | `SIGBUS` or `SIGXFSZ` under a limit | `smr_create` makes a sparse file | all | `limits` |
//! | A leftover file makes an endpoint fail | `smr_retry_map` trusts a pid | all | `files_of_the_killed_…` |
//! | A crash on the greeting of a peer that has closed | `smr_progress_connreq` uses no mapping | before 2.x | `a_peer_that_goes_during_first_contact_…` |
//! | A crash or deadlock when a peer restarts | it also uses the one it has unmapped, or locks twice | all | `a_server_that_restarts_…` |
//! | The 257th greeter takes another's place | `smr_map_add` only asserts | all | `clients_that_were_never_inserted_…` |
//! | A number cannot be reused | `smr_av_remove` leaves the handshake, and unread messages, behind | all | `client_after_client` |
//! | A stranger matches any receive, under any source | `smr_match_id`, `smr_peer_cq_write` | 1.17 | `a_stranger_…` |
//!
//! No call of libfabric sees a greeting or lists unread messages, so the last five are mended by choosing each peer's
//! slot for the provider. That takes its layout. Where that is not known, the provider keeps its table.

mod creation;
mod endpoint;
mod file;
mod layout;
mod name_probe;
mod peer_map;
mod place;
mod provider_map;
mod region;
mod slots;
mod space;
mod transfers;

pub(crate) use creation::Creation;
pub(super) use name_probe::probe;
pub(crate) use peer_map::PeerMap;
pub(crate) use space::{make_room_for_discovery, why_absent};
pub(crate) use transfers::Transfers;
