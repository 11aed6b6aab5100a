//! What a test asks of a rank's process, and what that answers: one line of JSON each.

use std::ffi::c_int;

use serde::{Deserialize, Serialize};

/// Starts a reply's line, among those of the test runner.
pub const MARK: &str = "reply: ";
/// Elements that take the protocol for large messages.
pub const LARGE: usize = 300_000;
/// More than the FIFOs of 64 channels hold, or a socket.
pub const HUGE: usize = 8 << 20;

/// On 32-bit integers; the last number is the count.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Op {
    Sum(usize),
    Max(usize),
    AllGather(usize),
    Broadcast(usize, usize),
    Send(usize, usize),
    Receive(usize, usize),
    /// To this peer.
    Signal(usize),
    /// For a signal from this peer.
    Wait(usize),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    MakeId,
    Join(Vec<u8>, usize, usize),
    /// Runs a group to its end, and checks what arrives.
    Run(Vec<Op>),
    Capture(Op),
    Replay(usize),
    /// The same, with no call to the library.
    Launch(usize),
    /// Makes the call, and waits for nothing.
    Enqueue(Op),
    /// Makes the call and waits for its stream, like a program that never polls.
    Synchronize(Op),
    /// Makes the call in a group that stays open.
    Withhold(Op),
    /// Polls `ncclCommGetAsyncError` until it gives an error.
    AwaitError,
    Split,
    /// By colour and key, with this name.
    SplitBy(c_int, c_int, String),
    /// Turns to the process's nth communicator, from 0.
    Use(usize),
    Suspend,
    /// Goes back to the communicator before this one.
    Return,
    Shrink(Vec<c_int>),
    Finalize,
    Destroy,
    /// From another thread, and so also during a call.
    Abort,
    Exit,
    /// Leaves a child that lives for as long as stdin is open.
    Fork,
    UseStaleHandles,
    /// Fills every link that the rank maps with this byte.
    Overwrite(u8),
    /// As this rank, once it has split the world by tensor, data and pipeline, in that order.
    Train(usize, Training),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Training {
    pub seed: u64,
    /// The sizes of the tensor, data and pipeline groups.
    pub shape: [usize; 3],
    pub steps: usize,
    /// Of a forward or a backward pass.
    pub compute_ms: f64,
    /// The most by which each pass differs from that, as a fraction.
    pub jitter: f64,
    /// How many times as long the pipeline's last stage takes.
    pub last_stage: f64,
    pub checkpoint_every: Option<usize>,
    pub slow_rank: Option<usize>,
    /// How many times as long that rank takes.
    pub slowness: f64,
    /// Whether each step ends with work that has no sends or receives around it.
    pub has_optimizer: bool,
    /// Counts of elements.
    pub activations: usize,
    pub gradients: usize,
}

impl Training {
    /// The rank's number in each of its three groups.
    pub fn place(&self, rank: usize) -> [usize; 3] {
        let [tensor, data, _] = self.shape;
        [rank % tensor, rank / tensor % data, rank / tensor / data]
    }
}

impl Request {
    pub fn run(op: Op) -> Self {
        Self::Run(vec![op])
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reply {
    pub code: c_int,
    pub message: String,
    pub id: Vec<u8>,
}

impl Op {
    pub fn count(self) -> usize {
        use Op::*;
        match self {
            Sum(n) | Max(n) | AllGather(n) | Broadcast(_, n) | Send(_, n) | Receive(_, n) => n,
            Signal(_) | Wait(_) => 0,
        }
    }
}
