//! What the workers find.

use oxccl::tools::tune::{TunedChoice, TunedMachine};
use serde::{Deserialize, Serialize};

use crate::bench::case::Case;
use crate::bench::collective::Collective;

#[derive(Clone, Copy, Debug, derive_more::Display, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum BufferKind {
    #[display("plain")]
    Plain,
    /// By the application, or by a capture.
    #[display("registered")]
    Registered,
    /// The same for an all-reduce in place, which has one step only if its sums fit in registers.
    #[display("in-place")]
    InPlace,
}

impl BufferKind {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Registered, Self::InPlace];

    /// Those on which a collective's choices can differ.
    pub fn for_calls(collective: Collective, machine: &TunedMachine) -> &'static [Self] {
        match (machine.direct, collective) {
            (false, _) => &Self::ALL[..1],
            (true, Collective::AllReduce) => &Self::ALL,
            (true, _) => &Self::ALL[..2],
        }
    }
}

/// One candidate at one size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Trial {
    pub buffers: BufferKind,
    /// With the channels that it really took.
    pub choice: TunedChoice,
    pub time_us: f64,
}

/// What the library does by itself, and the choice. Both were timed anew once that was made.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Comparison {
    pub before: Trial,
    pub after: Trial,
}

impl Comparison {
    pub fn gain(&self) -> f64 {
        self.before.time_us / self.after.time_us
    }
}

/// One collective at one size.
#[derive(Debug, Serialize, Deserialize)]
pub struct Point {
    pub case: Case,
    /// For the profile. `None` leaves the size to the defaults.
    pub choice: Option<TunedChoice>,
    /// The size from which that beats the choice of the size before, if there is one near.
    pub from: Option<usize>,
    /// For each kind of buffer.
    pub comparisons: Vec<Comparison>,
    pub trials: Vec<Trial>,
}

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub machine: TunedMachine,
    pub device_name: String,
    pub is_gpu: bool,
    /// In the order in which they are measured.
    pub cases: Vec<Case>,
}

/// What rank 0 tells its supervisor.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    Started(Setup),
    Measured(Point),
}

pub fn geometric_mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, n), it| (sum + it.ln(), n + 1.0));
    (sum / count).exp()
}
