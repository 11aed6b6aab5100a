//! A client of the NCCL ABI, shared by `oxccl bench`, `oxccl doctor` and the test suites.
//!
//! It uses a library as an application would and shares no code with oxccl, so that it can judge
//! oxccl, NCCL and RCCL alike.

pub mod api;
mod error;
pub mod job;
pub mod launcher;
pub mod reference;
pub mod runtime;
mod symbols;

pub use error::{Error, Result};
