//! What a client asks of a control server, and what it is answered.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ServerAddress;
use crate::error::{Error, Result};
use crate::os::{self, Token};

/// Changes whenever two builds could no longer share a communicator.
pub const WIRE_VERSION: u32 = 8;

/// A process and the oxccl that it runs.
#[derive(Clone, Debug, derive_more::Display, Serialize, Deserialize)]
#[display("{library}, pid {pid} on host {host}")]
pub struct BuildInfo {
    pub version: u32,
    pub host: String,
    pub pid: u32,
    pub library: String,
}

impl BuildInfo {
    pub fn check_against(&self, server: &Self) -> Result<()> {
        if self.version == server.version {
            return Ok(());
        }
        Err(Error::usage(format!(
            "wire version {} ({self}) cannot work with wire version {} ({server}); use the same \
             oxccl on every rank",
            self.version, server.version
        )))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Introduction {
    pub build: BuildInfo,
    /// The client's rendezvous, if any. It is outside `request`, so that a version mismatch can
    /// fail it.
    pub session: Option<Token>,
    /// A [`ServerRequest`], if the versions match.
    pub request: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub build: BuildInfo,
    /// An [`Answer`], if the versions match.
    pub answer: Vec<u8>,
}

/// A communicator's name with a label for one use of it, or a fresh token.
pub type TreeName = (Token, [u64; 2]);

/// Where one rank of one tree accepts its children.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ChildSlot {
    pub tree: TreeName,
    pub rank: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ServerRequest {
    Rendezvous(Hello),
    /// A child connects to its parent. Unless it `may_be_early`, the slot must be open.
    Join {
        slot: ChildSlot,
        child: usize,
        may_be_early: bool,
    },
    /// For the `SharedFiles` with this token.
    Fetch(Token),
    /// The process at this address opens a connection for control messages.
    Connect(ServerAddress),
    Refusal(InitRefusal),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Granted,
    /// The child slot or the shared files are no longer there.
    Absent,
    Refused(Error),
}

/// What a rank tells the rendezvous.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub slot: ChildSlot,
    pub ranks: usize,
    pub address: ServerAddress,
    pub origin: InitCaller,
    pub stall_warning: Duration,
    pub timeout: Option<Duration>,
}

/// The process and thread that called init.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InitCaller {
    pub process: u64,
    /// `None` for a thread of the library's, which may work for any of the program's.
    pub thread: Option<i32>,
}

impl InitCaller {
    pub fn current() -> Self {
        let thread =
            (!os::is_own_thread()).then(|| rustix::thread::gettid().as_raw_nonzero().get());
        Self { process: os::host_identity() ^ u64::from(std::process::id()), thread }
    }
}

/// An init that failed in its own process, before it reached the rendezvous.
#[derive(Debug, Serialize, Deserialize)]
pub struct InitRefusal {
    /// As the program gave it.
    pub rank: i64,
    pub origin: InitCaller,
    pub message: String,
}
