//! What the `oxccl` command and the fuzzers need of the library. This is no part of the API.
#![forbid(unsafe_code)]

pub mod fuzz;
pub mod machine;
pub mod metrics;
pub mod ports;
pub mod status;
pub mod stuck_job;
pub mod trace;
pub mod tune;
