//! The cases of shm_transfers.
