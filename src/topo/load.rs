//! What traffic between a host's GPUs puts on its links.

use std::collections::HashMap;

use super::place::PciPlace;

/// The rate of PCIe, in xGMI links.
pub const PCIE_WIDTH: f64 = 0.5;

/// The most bytes on any link, over its width, if GPU `a` sends `bytes(a, b)` to GPU `b`.
///
/// The driver does not say which of several shortest ways it takes, so each is charged in full.
/// GPUs with no way by xGMI use the PCIe tree, whose links all count alike.
pub fn busiest(
    widths: &[Vec<u32>],
    places: &[PciPlace],
    bytes: impl Fn(usize, usize) -> f64,
) -> f64 {
    let pairs = || (0..widths.len()).flat_map(|a| (0..widths.len()).map(move |b| (a, b)));
    let hops = hops(widths);
    let xgmi = pairs().filter(|&(from, to)| widths[from][to] > 0).map(|(from, to)| {
        let passes = |&(a, b): &(usize, usize)| hops[a][from] + 1.0 + hops[to][b] == hops[a][b];
        let passing = pairs().filter(|&(a, b)| hops[a][b].is_finite()).filter(passes);
        passing.map(|(a, b)| bytes(a, b)).sum::<f64>() / f64::from(widths[from][to])
    });
    let paths: Vec<_> = places.iter().enumerate().map(path).collect();
    let mut pcie = HashMap::<_, f64>::new();
    for (a, b) in pairs().filter(|&(a, b)| hops[a][b].is_infinite()) {
        let shared = paths[a].iter().zip(&paths[b]).take_while(|(a, b)| a == b).count();
        for (gpu, is_upward) in [(a, true), (b, false)] {
            for end in shared + 1..=paths[gpu].len() {
                *pcie.entry((&paths[gpu][..end], is_upward)).or_default() +=
                    bytes(a, b) / PCIE_WIDTH;
            }
        }
    }
    xgmi.chain(pcie.into_values()).fold(0.0, f64::max)
}

/// From the top of the PCIe tree down to a GPU. Each name stands for the link above it.
fn path((gpu, place): (usize, &PciPlace)) -> Vec<String> {
    [vec![format!("{:?}", place.numa)], place.switches.clone(), vec![gpu.to_string()]].concat()
}

/// The fewest xGMI links between each two GPUs, by Floyd and Warshall.
fn hops(widths: &[Vec<u32>]) -> Vec<Vec<f64>> {
    let gpus = 0..widths.len();
    let direct = |a: usize, b| match widths[a][b] {
        _ if a == b => 0.0,
        0 => f64::INFINITY,
        _ => 1.0,
    };
    let mut hops: Vec<Vec<f64>> =
        gpus.clone().map(|a| gpus.clone().map(|b| direct(a, b)).collect()).collect();
    for via in gpus.clone() {
        for (a, b) in gpus.clone().flat_map(|a| gpus.clone().map(move |b| (a, b))) {
            hops[a][b] = hops[a][b].min(hops[a][via] + hops[via][b]);
        }
    }
    hops
}
