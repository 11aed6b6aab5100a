//! Cuts a message into writes, and finds its length again from their completions.
//!
//! A message is one piece on one queue pair, or a piece on every pair. A piece ends in a write with
//! immediate, its notice. Under adaptive routing a plain write carries the bulk first, since only
//! that kind may take several paths. A notice vouches for what came before it on its own pair.
//!
//! An immediate holds the tag in its low 7 bits, then whether the message is split, and then the
//! number of blocks in the plain write. The notice itself carries the rest of the piece.

#![forbid(unsafe_code)]

use crate::protocol::TAGS;

const BLOCK_BYTES: u32 = 256;
const SPLIT: u32 = TAGS as u32;
/// A smaller piece costs more in completions than its pair gains.
const SHORTEST_PIECE: u32 = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub pairs: usize,
    pub splits: bool,
    /// Messages of more bytes than this use plain writes.
    pub plain_above: Option<u32>,
}

#[derive(Debug)]
pub struct Piece {
    pub offset: u32,
    pub plain_bytes: u32,
    pub notice_bytes: u32,
    pub immediate: u32,
}

impl Layout {
    /// They are for consecutive pairs.
    pub fn pieces(self, tag: u8, bytes: u32) -> impl Iterator<Item = Piece> {
        let is_split = self.splits && bytes >= SHORTEST_PIECE * self.pairs as u32;
        let (count, flag) = if is_split { (self.pairs as u32, SPLIT) } else { (1, 0) };
        let is_plain = self.plain_above.is_some_and(|threshold| bytes > threshold);
        let stride = bytes / count / BLOCK_BYTES * BLOCK_BYTES;
        (0..count).map(move |index| {
            let offset = index * stride;
            let length = if index + 1 == count { bytes - offset } else { stride };
            let plain_bytes = if is_plain { length / BLOCK_BYTES * BLOCK_BYTES } else { 0 };
            // Whole blocks leave the low byte free.
            let immediate = plain_bytes | flag | u32::from(tag);
            Piece { offset, plain_bytes, notice_bytes: length - plain_bytes, immediate }
        })
    }
}

/// By tag, the pieces that have completed and their bytes.
pub struct Assembly([(u8, u32); TAGS]);

impl Default for Assembly {
    fn default() -> Self {
        Self([(0, 0); TAGS])
    }
}

impl Assembly {
    /// Gives the message's tag and length once its last piece is in.
    pub fn add(&mut self, pairs: usize, immediate: u32, notice_bytes: u32) -> Option<(u8, u32)> {
        let tag = immediate as usize % TAGS;
        let length = (immediate / BLOCK_BYTES * BLOCK_BYTES).saturating_add(notice_bytes);
        if immediate & SPLIT == 0 {
            return Some((tag as u8, length));
        }
        let (pieces, bytes) = &mut self.0[tag];
        (*pieces, *bytes) = (*pieces + 1, bytes.saturating_add(length));
        (usize::from(*pieces) == pairs).then(|| (tag as u8, std::mem::take(&mut self.0[tag]).1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::MAX_QUEUE_PAIRS;

    #[test]
    fn the_pieces_cover_a_message_and_give_its_length_in_any_order() {
        let (mut random, mut assembly) = (fastrand::Rng::with_seed(0), Assembly::default());
        for _ in 0..20_000 {
            let (tag, bytes) = (random.u8(..TAGS as u8), random.u32(..) >> random.u32(..32));
            let (pairs, splits) = (random.usize(1..=MAX_QUEUE_PAIRS), random.bool());
            let layout = Layout { pairs, splits, plain_above: random.bool().then_some(8192) };
            let mut pieces: Vec<_> = layout.pieces(tag, bytes).collect();
            let end = pieces.iter().fold(0, |end, piece| {
                assert_eq!(piece.offset, end, "{layout:?}");
                end + piece.plain_bytes + piece.notice_bytes
            });
            assert_eq!(end, bytes, "{layout:?}");
            random.shuffle(&mut pieces);
            let mut add = |it: &Piece| assembly.add(pairs, it.immediate, it.notice_bytes);
            let (last, others) = pieces.split_last().unwrap();
            assert!(others.iter().all(|piece| add(piece).is_none()), "{layout:?}");
            assert_eq!(add(last), Some((tag, bytes)), "{layout:?}");
        }
    }
}
