//! Writes plans as the traces that `tests/scale/` replays on a simulated network.

use std::io::{BufWriter, Write};
use std::{env, fs};

use super::fixture::{Case, Cluster};
use super::model::link_of;
use super::program::{Action, Program};
use crate::algo::{Call, Collective, geometry, select};
use crate::kernel_abi::RemoteGeometry;

/// What one 400 Gb/s NIC carries.
const NIC_GIGABYTES_A_SECOND: u32 = 50;

/// Fills each file in the folder `TRACES`. Its name is `COLLECTIVE-HOSTS-BYTES-RANKS-ALGORITHM`:
/// the bytes are those of the larger buffer, only the first `RANKS` ranks are written, and the
/// algorithm is `ring` or `default`.
#[test]
#[ignore = "tests/scale/simulate.py runs it"]
fn write_traces() {
    for file in fs::read_dir(env::var("TRACES").unwrap()).unwrap().map(Result::unwrap) {
        let name = file.file_name().into_string().unwrap();
        let words: Vec<_> = name.split('-').collect();
        let collective = Collective::ALL.into_iter().find(|it| format!("{it:?}") == words[0]);
        let [hosts, bytes, ranks] = [1, 2, 3].map(|at| words[at].parse::<usize>().unwrap());
        let (collective, mut cluster) = (collective.unwrap(), Cluster::new(0..hosts, 0));
        let blocks = cluster.choices.hardware.usual_blocks_across_hosts(NIC_GIGABYTES_A_SECOND);
        cluster.channels = geometry::channels_for(blocks, &cluster.placement);
        cluster.fifo_bytes = None;
        cluster.choices.rings[collective as usize] = (words[4] == "ring").then_some(true);

        let parts = if collective.has_rank_parts() { hosts } else { 1 };
        let call = Case::new(collective, (bytes / parts) as u64).call(0, 1);
        // Addresses this high stand for memory, and not for links.
        let call = Call { input: 1 << 40, output: 2 << 40, ..call };
        let mut out = BufWriter::new(fs::File::create(file.path()).unwrap());
        (0..ranks).for_each(|rank| write_rank(&mut out, &cluster, &call, rank));
        out.flush().unwrap();
    }
}

/// `tests/scale/replay.cpp` explains the format.
fn write_rank(out: &mut impl Write, cluster: &Cluster, call: &Call, rank: usize) {
    let (mut context, rings) = (cluster.context(rank), cluster.placement.rings().concat());
    context.rings = rings.as_ptr() as u64;
    let mut plan = select(call, &context).unwrap().plan(call, &context);
    plan.schedule.as_mut().unwrap().header.scratch = 3 << 40;
    let program = Program::new(&plan, &context);
    let peer = |address: &u64| link_of(*address).map(|link| program.links[link].0);
    for channel in 0..plan.op.channels.into() {
        writeln!(out, "channel {rank} {channel}").unwrap();
        for action in program.actions(channel) {
            let Action::Run(step) = action else { continue };
            write!(out, "step 1").unwrap();
            for moved in &step.moves {
                let bytes = moved.bytes + RemoteGeometry::HEADER_BYTES;
                for source in moved.sources.iter().filter_map(peer) {
                    write!(out, " from {source}").unwrap();
                }
                for target in moved.targets.iter().filter_map(peer) {
                    write!(out, " to {target} {bytes}").unwrap();
                }
            }
            writeln!(out).unwrap();
        }
    }
}
