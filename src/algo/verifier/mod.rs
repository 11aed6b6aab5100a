//! Runs plans on symbolic data, as the kernels would, to prove them right and deadlock-free.
//!
//! The kernels' own code says what each step moves (`steps.rs`). Only the waiting is modelled here:
//! ranks run one step at a time in a seeded order, a FIFO has a finite number of credits, and an LL
//! buffer is reused every second round. In place, the input and the output are the same cells.

mod clusters;
mod fixture;
mod host_rings;
mod loads;
mod model;
mod one_host;
mod program;
mod simulator;
mod sizes;
mod steps;
mod traces;
mod tuned;
