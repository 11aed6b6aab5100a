//! Ordered messages over rails that may fail, as a state machine with no I/O and no clock.
//!
//! The receiver grants a buffer for each message, and the sender fills it with a write that
//! announces itself. When a rail fails, the sender cannot tell a lost write from a lost
//! acknowledgement, and a write may yet be on its way. So it repeats nothing until the receiver has
//! halted its end of the rail, drained it, and said what arrived. That exchange runs on the other
//! rails and on the side channel at once. A rail returns as a new generation, arranged on the side
//! channel.

#![forbid(unsafe_code)]

mod end;
mod io;
mod messages;
mod rails;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;

pub use end::{End, Limits, Role, Ticket};
pub use io::{Event, RailIo, Span};
pub use messages::{
    ControlMessage, FIRST_SEQUENCE, Grant, LONGEST_SIGNAL, MAX_RAILS, Signal, TAGS, WINDOW,
};
pub use rails::RailPlan;
