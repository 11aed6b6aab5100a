//! From the choices at single sizes to a profile's ranges.

use oxccl::tools::tune::{TunedCollective, TunedRange};

use super::options::{SMALLEST, usual_largest};
use super::results::Point;
use super::search::REACH;
use crate::bench::collective::Collective;

/// Nothing if the collective was not measured.
pub fn of(points: &[Point], collective: Collective, is_gpu: bool) -> Option<TunedCollective> {
    let points = Vec::from_iter(points.iter().filter(|it| it.case.collective == collective));
    let last = points.len().checked_sub(1)?;
    let measured = reach(&points, 0, is_gpu).0..=reach(&points, last, is_gpu).1;
    let mut ranges = Vec::<TunedRange>::new();
    for (index, point) in points.iter().enumerate() {
        let (Some(choice), (from, to)) = (point.choice, reach(&points, index, is_gpu)) else {
            continue;
        };
        match ranges.last_mut() {
            Some(last) if last.choice == choice && last.to + 1 == from => last.to = to,
            _ => ranges.push(TunedRange { from, to, choice }),
        }
    }
    Some(TunedCollective { name: collective.to_string(), measured, ranges })
}

/// The first and the last size that a point speaks for. Below the usual first size only latency
/// counts, and near the usual last only bandwidth, so the points there have no end.
fn reach(points: &[&Point], index: usize, is_gpu: bool) -> (u64, u64) {
    let bytes = points[index].case.bytes;
    let from = match index {
        0 if bytes <= SMALLEST => 1,
        _ => points[index].from.unwrap_or(bytes / REACH + 1) as u64,
    };
    let to = match points.get(index + 1) {
        None if bytes * REACH > usual_largest(is_gpu) => u64::MAX,
        next => next.and_then(|it| it.from).map_or(bytes * REACH, |from| from - 1) as u64,
    };
    (from, to)
}
