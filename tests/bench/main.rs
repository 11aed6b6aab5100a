//! `oxccl bench`, run as a user runs it, on the host back end.

#![cfg(feature = "cli")]

mod command;
mod failures;
mod launchers;
mod layouts;
mod registration;
mod results;
