//! Which tests run at the same time. No port is in two tests of a round.

use super::results::Place;

pub type Round = Vec<[Place; 2]>;

/// Every pair of hosts on every rail, in as many rounds as there are hosts, or one fewer.
pub fn along_rails(hosts: usize, rails: usize) -> Vec<Round> {
    // Modulo an odd number, the pairs with one sum leave one host over, which meets the last.
    let odd = hosts.saturating_sub(1) | 1;
    let round = |sum: usize| {
        let peer = |a| Some((sum + odd - a) % odd).filter(|&b| b != a).unwrap_or(odd);
        let pairs = (0..odd).map(|a| [a, peer(a)]).filter(|&[a, b]| a < b && b < hosts);
        tests(&Vec::from_iter(pairs), rails, 0)
    };
    (0..odd).map(round).filter(|round| !round.is_empty()).collect()
}

/// Every port against every other rail, on the hosts before and after its own. With two peers, a
/// surprise can be laid to one end.
pub fn across_rails(hosts: usize, rails: usize) -> Vec<Round> {
    let neighbours = |first| Vec::from_iter((first..hosts).step_by(2).map(|b| [b - 1, b]));
    let mut matchings = vec![neighbours(1), neighbours(2)];
    match hosts {
        0..=2 => {}
        _ if hosts.is_multiple_of(2) => matchings[1].push([0, hosts - 1]),
        _ => matchings.push(vec![[0, hosts - 1]]),
    }
    matchings.retain(|pairs| !pairs.is_empty());
    let shifts = |pairs| (1..rails).map(move |shift| tests(pairs, rails, shift));
    matchings.iter().map(Vec::as_slice).flat_map(shifts).collect()
}

fn tests(pairs: &[[usize; 2]], rails: usize, shift: usize) -> Round {
    let test = |[a, b]: [usize; 2], rail| {
        [Place { host: a, rail }, Place { host: b, rail: (rail + shift) % rails }]
    };
    pairs.iter().flat_map(|&pair| (0..rails).map(move |rail| test(pair, rail))).collect()
}
