//! Lays rings along the links of a partial mesh.
//!
//! Each tour of the GPUs is used in both directions. Tours are added one at a time and then laid
//! again in turn, each as the cheapest given the others, where a link costs more the fuller it is.
//! The search is seeded and counts its steps, so it always gives the same answer.

use fastrand::Rng;

use super::load::PCIE_WIDTH;

type Tour = Vec<usize>;

const MOST_TOURS: usize = 4;
/// What an edge with no link under it costs: more than any number of full links.
const GAP: u64 = 1 << 44;
/// About how many exchanges of two edges one search may weigh.
const EFFORT: usize = 100_000;

/// `widths` is symmetric, and `start` is any tour.
pub fn along(widths: &[Vec<u32>], start: &[usize]) -> Vec<Vec<usize>> {
    let mut random = Rng::with_seed(1);
    let (mut tours, mut best) = (Vec::<Tour>::new(), (f64::INFINITY, Vec::new()));
    for count in 1..=MOST_TOURS {
        tours.push(tours.last().map_or(start, Vec::as_slice).to_vec());
        for _ in 0..count.max(2) {
            let tour = tours.pop().unwrap_or_default();
            tours.insert(0, cheapest(tour, &costs(widths, &tours), &mut random));
        }
        let time = congestion(widths, &tours) / count as f64;
        if time < best.0 {
            best = (time, tours.clone());
        }
    }
    let both_ways = |tour: Tour| [tour.clone(), tour.into_iter().rev().collect()];
    best.1.into_iter().flat_map(both_ways).collect()
}

fn edges(tour: &[usize]) -> impl Iterator<Item = (usize, usize)> {
    tour.iter().copied().zip(tour.iter().copied().cycle().skip(1))
}

/// For each pair of GPUs, how many tours use it and how many links it has.
fn loads(widths: &[Vec<u32>], tours: &[Tour]) -> Vec<Vec<(f64, f64)>> {
    // A way through other GPUs is taken to be as slow as PCIe.
    let unused = |&width: &u32| (0.0, f64::from(width).max(PCIE_WIDTH));
    let mut loads: Vec<Vec<_>> =
        widths.iter().map(|row| row.iter().map(unused).collect()).collect();
    for (a, b) in tours.iter().flat_map(|tour| edges(tour)) {
        loads[a][b].0 += 1.0;
        loads[b][a].0 += 1.0;
    }
    loads
}

fn congestion(widths: &[Vec<u32>], tours: &[Tour]) -> f64 {
    loads(widths, tours).concat().iter().map(|(load, width)| load / width).fold(0.0, f64::max)
}

/// What one more tour adds to the sum of load⁴ / width³, which is least at proportional loads.
fn costs(widths: &[Vec<u32>], others: &[Tour]) -> Vec<Vec<u64>> {
    let cost = |&(load, width): &(f64, f64)| {
        let strain = |load: f64| load * load * load * load / (width * width * width);
        (65_536.0 * (strain(load + 1.0) - strain(load))) as u64 + if width < 1.0 { GAP } else { 0 }
    };
    loads(widths, others).iter().map(|row| row.iter().map(cost).collect()).collect()
}

/// Iterated local search: perturbs the best tour so far, improves it, and keeps it if no worse.
fn cheapest(mut best: Tour, costs: &[Vec<u64>], random: &mut Rng) -> Tour {
    let gpus = best.len();
    let total = |tour: &[usize]| edges(tour).map(|(a, b)| costs[a][b]).sum::<u64>();
    two_opt(&mut best, costs);
    for _ in 0..(EFFORT / (gpus * gpus)).min(4 * gpus) {
        let mut tour = best.clone();
        let mut cuts = [(); 3].map(|()| random.u32(..gpus as u32) as usize);
        cuts.sort_unstable();
        tour[cuts[0]..=cuts[2]].rotate_left(cuts[1] - cuts[0]);
        tour.rotate_left(1);
        two_opt(&mut tour, costs);
        if total(&tour) <= total(&best) {
            best = tour;
        }
    }
    best
}

/// Reverses stretches of the tour while that makes it cheaper.
fn two_opt(tour: &mut [usize], costs: &[Vec<u64>]) {
    let gpus = tour.len();
    for _ in 0..gpus {
        let mut improved = false;
        for first in 1..gpus {
            for last in first + 1..gpus {
                let (before, after) = (tour[first - 1], *tour.get(last + 1).unwrap_or(&tour[0]));
                let (head, tail) = (tour[first], tour[last]);
                if costs[before][tail] + costs[head][after]
                    < costs[before][head] + costs[tail][after]
                {
                    tour[first..=last].reverse();
                    improved = true;
                }
            }
        }
        if !improved {
            return;
        }
    }
}
