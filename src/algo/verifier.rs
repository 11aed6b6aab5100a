//! Runs plans on symbolic data, as the kernels would, to prove them right and deadlock-free.
//!
//! It takes the descriptors that the kernels take, and mirrors `exec/simple.h` and `exec/ll.h`. Ranks
//! run one hop at a time in a seeded order. A FIFO has a finite number of credits, an LL buffer is
//! reused every second round, and in place the input and the output are the same cells.

mod clusters;
mod loads;
mod machine;
mod model;
mod program;
mod rig;
mod templates;
