//! The process's spare memory.
//!
//! A free waits for running kernels, so it may have to be put off for as long as the application
//! likes. Memory that a rank is done with waits here, where a later rank can take it. Nothing here
//! waits for kernels but [`free_one`] and dropping a [`Piece`].

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;

use rustix_futex_sync::Mutex;

use crate::device::{Device, Region};
use crate::error::Result;
use crate::health::{Claim, MemorySharers};
use crate::kernel_abi::Address;
use crate::os::{Mapping, PerProcess, SharedFile, Token};

/// Smaller allocations may be pieces of a block, and a runtime exports the whole block.
pub const DEDICATED_BYTES: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PieceKind {
    Plain,
    Coherent,
    // These three are host memory that kernels can reach.
    HostInboxes,
    RemoteLink,
    StatusPage,
    /// A mapping of another process's piece, from `offset` on.
    Import {
        id: Token,
        offset: u64,
    },
}

/// One allocation or mapping.
pub struct Piece {
    /// Names it to the processes that import it.
    pub id: Token,
    kind: PieceKind,
    pub bytes: u64,
    pub region: Region,
    /// For host memory.
    pub mapping: Option<Arc<Mapping>>,
    /// For host memory that later peers may have to map.
    pub file: Option<SharedFile>,
    peers: Mutex<Vec<Arc<dyn MemorySharers>>>,
}

impl Piece {
    /// The id is made first, since a failure after `make` would free the memory on this thread.
    pub fn new(kind: PieceKind, bytes: u64, make: impl FnOnce() -> Result<Region>) -> Result<Self> {
        let (id, peers) = (Token::new()?, Mutex::default());
        Ok(Self { id, kind, bytes, region: make()?, mapping: None, file: None, peers })
    }

    pub fn attach(device: &dyn Device, kind: PieceKind, mapping: Arc<Mapping>) -> Result<Self> {
        let piece = Self::new(kind, mapping.bytes() as u64, || device.attach(mapping.clone()))?;
        Ok(Self { mapping: Some(mapping), ..piece })
    }

    pub fn address(&self) -> Address {
        self.region.address()
    }

    /// Makes its reuse and its free wait for these ranks.
    pub fn note_peers(&self, peers: Arc<dyn MemorySharers>) {
        let mut all = self.peers.lock();
        all.retain(|earlier| !(earlier.have_unmapped() && earlier.have_stopped()));
        all.push(peers);
    }

    /// Whether no rank of a communicator that has ended maps it.
    pub fn is_unmapped(&self) -> bool {
        self.peers.lock().iter().all(|peers| peers.have_unmapped())
    }
}

struct Spare {
    device: Arc<dyn Device>,
    piece: Arc<Piece>,
    /// After the piece, so that it outlasts the mapping.
    _claim: Option<Claim>,
}

impl Spare {
    /// Whether something else in this process, such as a connection, still holds the memory.
    fn is_held(&self) -> bool {
        // The piece and its region each hold the mapping.
        let is_held = Arc::strong_count(&self.piece) > 1
            || self.piece.mapping.as_ref().is_some_and(|it| Arc::strong_count(it) > 2);
        fence(Acquire);
        is_held
    }

    fn can_be_reused(&self) -> bool {
        self.piece.peers.lock().iter().all(|peers| peers.have_stopped()) && !self.is_held()
    }

    fn can_be_freed(&self) -> bool {
        self.piece.is_unmapped() && !self.is_held()
    }
}

static SPARES: PerProcess<Mutex<Vec<Spare>>> = PerProcess::new();

/// Takes over a piece that this process's kernels are done with.
pub fn put(device: &Arc<dyn Device>, piece: Arc<Piece>, claim: Option<Claim>) {
    SPARES.get().lock().push(Spare { device: device.clone(), piece, _claim: claim });
}

fn remove(is_wanted: impl Fn(&Spare) -> bool) -> Option<Spare> {
    let mut spares = SPARES.get().lock();
    spares.iter().position(is_wanted).map(|index| spares.remove(index))
}

fn find(device: &dyn Device, kind: PieceKind, bytes: u64) -> Option<Spare> {
    remove(|spare| {
        std::ptr::addr_eq(&*spare.device, device)
            && (spare.piece.kind, spare.piece.bytes) == (kind, bytes)
            && spare.can_be_reused()
    })
}

/// Memory of the device's, with any contents.
pub fn plain(device: &dyn Device, bytes: u64) -> Result<Arc<Piece>> {
    match find(device, PieceKind::Plain, bytes) {
        Some(spare) => Ok(spare.piece),
        None => Piece::new(PieceKind::Plain, bytes, || device.allocate(bytes)).map(Arc::new),
    }
}

/// As [`Device::allocate_coherent`].
pub fn coherent(device: &dyn Device, bytes: u64) -> Result<Arc<Piece>> {
    let Some(spare) = find(device, PieceKind::Coherent, bytes) else {
        return Piece::new(PieceKind::Coherent, bytes, || device.allocate_coherent(bytes))
            .map(Arc::new);
    };
    let zeroed = device.zero(spare.piece.address(), bytes).map(|()| spare.piece.clone());
    zeroed.inspect_err(|_| SPARES.get().lock().push(spare))
}

/// Zeroed host memory, if some is spare. This calls no runtime.
pub fn spare_host(device: &dyn Device, kind: PieceKind, bytes: u64) -> Option<Arc<Piece>> {
    let piece = find(device, kind, bytes)?.piece;
    piece.mapping.as_ref()?.words().iter().for_each(|word| word.store(0, Relaxed));
    Some(piece)
}

/// Zeroed host memory for peers to map, with its file.
pub fn shared_host(
    device: &dyn Device,
    kind: PieceKind,
    name: &str,
    bytes: u64,
) -> Result<(Arc<Piece>, SharedFile)> {
    let spare = spare_host(device, kind, bytes);
    if let Some((file, piece)) = spare.and_then(|piece| Some((piece.file.clone()?, piece))) {
        return Ok((piece, file));
    }
    let file = SharedFile::new(name, bytes)?;
    let piece = Piece::attach(device, kind, Arc::new(file.map(0, bytes)?))?;
    // The host back end reuses nothing, so it is spared the descriptor.
    let kept = device.streams().map(|_| file.clone());
    Ok((Arc::new(Piece { file: kept, ..piece }), file))
}

/// A spare piece as it is. For an earlier mapping of a peer's piece, the claim is dropped: the peer
/// is reusing the piece, so will not free it.
pub fn spare(device: &dyn Device, kind: PieceKind, bytes: u64) -> Option<Arc<Piece>> {
    find(device, kind, bytes).map(|spare| spare.piece)
}

pub fn is_empty() -> bool {
    SPARES.get().lock().is_empty()
}

pub fn can_free() -> bool {
    SPARES.get().lock().iter().any(Spare::can_be_freed)
}

/// Returns whether there was a piece to free. It may wait for every running kernel.
pub fn free_one() -> bool {
    remove(Spare::can_be_freed).is_some()
}
