//! `oxccl bench` and `oxccl tune`, run as a user runs them, on the host back end.

#![cfg(feature = "cli")]

mod command;
mod failures;
mod launchers;
mod layouts;
mod registration;
mod results;
mod tune;
