//! Sends and receives whose buffers overlap.
//!
//! A group's operations advance in no order, so a receive could overwrite what a send has yet to
//! read. Such a send goes from a copy, which a launch of its own makes first.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::kernel_abi::{Address, P2pOp};

/// Copies begin on a cache line, unless they continue the one before.
const LINE_BYTES: u64 = 128;

/// Bytes that go to `offset` in the staging area.
#[derive(Clone, Copy)]
pub struct StagedCopy {
    pub source: Address,
    pub offset: u64,
    pub bytes: u64,
}

/// Keeps its buffers between groups.
#[derive(Default)]
pub struct Overlaps {
    pub copies: Vec<StagedCopy>,
    /// For each send that is staged: its place among the operations, and in the staging area.
    moved: Vec<(usize, u64)>,
}

impl Overlaps {
    /// Returns the size of the staging area that `ops` need, which is seldom more than 0.
    pub fn find<'a>(&mut self, ops: impl Iterator<Item = &'a P2pOp>, written: &Ranges) -> u64 {
        let moving = ops.enumerate().filter(|(_, each)| moves(each));
        let mut end = 0_u64;
        for (index, &P2pOp { source, bytes, .. }) in moving {
            if source == 0 || !written.meet(source..source + bytes) {
                continue;
            }
            match self.copies.last_mut().filter(|last| last.source + last.bytes == source) {
                Some(last) => last.bytes += bytes,
                None => {
                    end = end.next_multiple_of(LINE_BYTES);
                    self.copies.push(StagedCopy { source, offset: end, bytes });
                }
            }
            self.moved.push((index, end));
            end += bytes;
        }
        end
    }

    /// Points the sends that were found, among the same `ops`, at their copies.
    pub fn redirect<'a>(&self, ops: impl Iterator<Item = &'a mut P2pOp>, area: Address) {
        let mut moved = self.moved.iter().peekable();
        for (index, op) in ops.enumerate() {
            if let Some((_, offset)) = moved.next_if(|moved| moved.0 == index) {
                op.source = area + offset;
            }
        }
    }

    pub fn clear(&mut self) {
        self.copies.clear();
        self.moved.clear();
    }
}

/// Sorted, apart, and none of them empty.
#[derive(Default)]
pub struct Ranges(Vec<Range<Address>>);

/// A rank's send to itself in place moves nothing.
fn moves(op: &P2pOp) -> bool {
    op.source != op.target
}

impl Ranges {
    pub fn set_to_targets<'a>(&mut self, ops: impl Iterator<Item = &'a P2pOp>) {
        let receives = ops.filter(|each| moves(each) && each.target != 0);
        self.set(receives.map(|each| each.target..each.target + each.bytes));
    }

    /// Returns whether any two of `ranges` overlap.
    fn set(&mut self, ranges: impl Iterator<Item = Range<Address>>) -> bool {
        self.0.clear();
        self.0.extend(ranges.filter(|range| !range.is_empty()));
        self.0.sort_unstable_by_key(|range| range.start);
        let count = self.0.len();
        self.0.dedup_by(|later, earlier| {
            let overlaps = later.start < earlier.end;
            if overlaps {
                earlier.end = earlier.end.max(later.end);
            }
            overlaps
        });
        self.0.len() < count
    }

    fn meet(&self, range: Range<Address>) -> bool {
        let next = self.0.get(self.0.partition_point(|known| known.end <= range.start));
        !range.is_empty() && next.is_some_and(|known| known.start < range.end)
    }
}

/// For the parts of an uneven all-to-all. In place, those that are sent may be overwritten.
pub fn check_uneven(
    mut sent: impl Iterator<Item = Range<Address>>,
    received: impl Iterator<Item = Range<Address>>,
    is_in_place: bool,
) -> Result<()> {
    // Kept, so that a call allocates nothing.
    thread_local!(static SPARE: std::cell::Cell<Ranges> = Default::default());
    let mut written = SPARE.try_with(|spare| spare.take()).unwrap_or_default();
    if written.set(received) {
        return Err(Error::argument(
            "two parts of the receive buffer overlap; check recvcounts and rdispls",
        ));
    }
    if !is_in_place && sent.any(|part| written.meet(part)) {
        return Err(Error::argument(
            "a part of the send buffer overlaps one of the receive buffer; keep them apart, or \
             work in place, with sendbuff == recvbuff",
        ));
    }
    let _ = SPARE.try_with(|spare| spare.set(written));
    Ok(())
}
