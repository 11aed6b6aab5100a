//! The state machines are driven directly. All else runs in real processes, which are this test
//! program started again as `test_rank`, on the hosts that `namespaces` makes.

mod init;
mod messages;
mod namespaces;
mod networks;
mod rendezvous;
mod resets;
mod test_rank;
mod wire;
