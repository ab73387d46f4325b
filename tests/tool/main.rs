//! `ofi pingpong` and `ofi perf`, run as a user runs them.

mod bad_input;
mod help;
mod perf;
mod pingpong;
mod run;
mod selftest;
