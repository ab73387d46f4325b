//! The cases of shm_files.
