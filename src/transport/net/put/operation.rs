//! What the proxy can be asked to do, and by whom.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::kernel_abi::Address;
use crate::mem::WindowId;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct WindowPlace {
    pub window: WindowId,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum PutData {
    None,
    Window {
        source: WindowPlace,
        target: WindowPlace,
        bytes: u64,
    },
    /// From any memory of the device, for which the caller vouches. It is always staged.
    Buffer {
        source: Address,
        target: WindowPlace,
        bytes: u64,
    },
    /// The low 1 to 8 bytes of `value`.
    Inline {
        value: u64,
        target: WindowPlace,
        bytes: u8,
    },
    /// From the peer's window into this rank's. It takes no signal.
    Get {
        source: WindowPlace,
        target: WindowPlace,
        bytes: u64,
    },
}

/// What the target does once the data, and that of all earlier puts, is in its windows.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum PutSignal {
    None,
    /// To an aligned 64-bit word. Only the target's proxy adds, so several ranks may share one.
    Add {
        place: WindowPlace,
        value: u64,
    },
    /// Raises this slot of the signals that `ncclWaitSignal` waits for.
    Count(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Put {
    pub peer: usize,
    pub data: PutData,
    pub signal: PutSignal,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PutActivity {
    Idle,
    Busy,
    /// The client is dropped.
    Ended,
}

/// A source of puts, which runs on the proxy's thread. Neither method may wait.
pub trait PutClient: Send {
    /// `submit` takes a put and a token for it. It checks the peer and every range.
    fn poll(&mut self, submit: &mut dyn FnMut(Put, u64) -> Result<()>) -> PutActivity;

    /// A put's source is free again, or a get's data has arrived. One peer's puts complete in
    /// order, and so do its gets. An error says that the peer has gone or the link has broken.
    fn complete(&mut self, token: u64, outcome: Result<()>);
}

/// Whom to tell of a put's end.
#[derive(Clone, Copy)]
pub struct PutOrigin {
    pub client: u64,
    pub token: u64,
}
