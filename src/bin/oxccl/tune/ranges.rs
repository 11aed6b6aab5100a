//! From the choices at single sizes to a profile's ranges.

use oxccl::tools::tune::TunedRange;

use super::options::{SMALLEST, usual_largest};
use super::results::Point;
use super::search::REACH;
use crate::bench::collective::Collective;

/// Below the usual first size only latency counts, and near the usual last only bandwidth, so the
/// choices there have no end.
pub fn of(points: &[Point], collective: Collective, is_gpu: bool) -> Vec<TunedRange> {
    let points = Vec::from_iter(points.iter().filter(|it| it.case.collective == collective));
    let mut ranges = Vec::<TunedRange>::new();
    for (index, point) in points.iter().enumerate() {
        let (Some(choice), bytes) = (point.choice, point.case.bytes) else { continue };
        let from = match index.checked_sub(1) {
            None if bytes <= SMALLEST => 1,
            _ => point.from.unwrap_or(bytes / REACH + 1) as u64,
        };
        let to = match points.get(index + 1) {
            None if bytes * REACH > usual_largest(is_gpu) => u64::MAX,
            next => next.and_then(|it| it.from).map_or(bytes * REACH, |from| from - 1) as u64,
        };
        match ranges.last_mut() {
            Some(last) if last.choice == choice && last.to + 1 == from => last.to = to,
            _ => ranges.push(TunedRange { from, to, choice }),
        }
    }
    ranges
}
