//! The state machines are driven directly. All else runs in real processes, which are this test
//! program started again as an `actor`, in network namespaces that `stage` makes.

mod actor;
mod meetings;
mod networks;
mod posts;
mod rendezvous;
mod resets;
mod stage;
mod wire;
