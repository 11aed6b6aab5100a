//! Decodes and checks what a kernel has written to a GIN queue. The transport checks the ranges.
//!
//! Bit 0 of each word says that it has been written. NCCL's kernels leave junk in the fields that an
//! operation does not use.

use super::requirements::GinShape;
use crate::error::{Error, Result};
use crate::mem::WindowId;
use crate::transport::net::put::{PutData, PutSignal, WindowPlace};

pub const SLOT_WORDS: usize = 16;
/// The later ones hold nothing.
pub const USED_WORDS: usize = 8;

const PUT: u64 = 1;
const INLINE: u64 = 2;
const COUNTER: u64 = 4;
const SIGNAL_INCREMENT: u64 = 8;
const SIGNAL_ADD: u64 = 16;
const SIGNAL_IN_WINDOW: u64 = 32;
const GET: u64 = 64;
const FLUSH: u64 = 128;

/// How many of a slot's words a kernel writes, by the format that the first one states.
pub fn written_words(first: u64) -> usize {
    if matches!(first >> 1 & 0xf, 1 | 2) { SLOT_WORDS } else { USED_WORDS }
}

pub struct GinOperation {
    pub data: PutData,
    pub signal: PutSignal,
    pub counter: Option<u32>,
}

/// `signals` is where the context's first signal lies, on every rank.
pub fn decode(
    words: &[u64; USED_WORDS],
    shape: &GinShape,
    signals: WindowPlace,
) -> Result<GinOperation> {
    let bits = |word: usize, from: u32, count: u32| words[word] >> from & ((1 << count) - 1);
    let (format, bytes, operation) = (bits(0, 1, 4), bits(0, 7, 57), bits(7, 8, 16));
    if format != shape.format.number {
        return Err(Error::usage(format!(
            "its format is {format}, and the device communicator was made for {}; compile the \
             kernel and the call of ncclDevCommCreate against one header",
            shape.format.number
        )));
    }
    let place = |word: usize| -> Result<_> {
        let (offset, handle) = (bits(word, 1, 63), bits(word + 1, 1, 63));
        let window = WindowId::try_from(handle).ok().filter(|&id| id != signals.window);
        let unknown = || Error::argument(format!("{handle:#x} is no window; pass a live one"));
        Ok(WindowPlace { window: window.ok_or_else(unknown)?, offset })
    };
    let below = |kind: &str, number: u64, count: u32| match number < count.into() {
        true => Ok(number),
        false => Err(Error::argument(format!(
            "it names {kind} {number}, and a context has {count}; ask for more in the requirements"
        ))),
    };
    let unknown = || Error::argument(format!("its operation, {operation:#x}, is unknown"));
    let addend = match operation & (SIGNAL_INCREMENT | SIGNAL_ADD) {
        0 => None,
        SIGNAL_INCREMENT => Some(1),
        SIGNAL_ADD => Some(bits(5, 48, 16) | bits(6, 8, 48) << 16),
        _ => return Err(unknown()),
    };
    let only = |data, signal| Ok(GinOperation { data, signal, counter: None });
    let data = match (operation & !(SIGNAL_INCREMENT | SIGNAL_ADD), addend) {
        // A get is visible once it is complete.
        (FLUSH, None) => return only(PutData::None, PutSignal::None),
        (GET, None) => {
            return only(
                PutData::Get { source: place(1)?, target: place(3)?, bytes },
                PutSignal::None,
            );
        }
        (SIGNAL_IN_WINDOW, Some(value)) => {
            return only(PutData::None, PutSignal::Add { place: place(1)?, value });
        }
        (kind, _) if kind & !COUNTER == PUT && bytes == 0 => PutData::None,
        (kind, _) if kind & !COUNTER == PUT => {
            PutData::Window { source: place(1)?, target: place(3)?, bytes }
        }
        (kind, _) if kind & !COUNTER == PUT | INLINE && (1..=8).contains(&bytes) => {
            let value = (bits(1, 8, 48) | bits(2, 8, 16) << 48) & u64::MAX >> (64 - 8 * bytes);
            PutData::Inline { value, target: place(3)?, bytes: bytes as u8 }
        }
        (kind, _) if kind & !COUNTER == PUT | INLINE => {
            return Err(Error::argument(format!("its value has {bytes} bytes; use 1 to 8")));
        }
        _ => return Err(unknown()),
    };
    let signal = match addend {
        Some(value) => {
            let offset = signals.offset + 8 * below("signal", bits(5, 24, 24), shape.signals)?;
            PutSignal::Add { place: WindowPlace { offset, ..signals }, value }
        }
        None => PutSignal::None,
    };
    let counter =
        (operation & COUNTER != 0).then(|| below("counter", bits(5, 1, 23), shape.counters));
    Ok(GinOperation { data, signal, counter: counter.transpose()?.map(|it| it as u32) })
}
