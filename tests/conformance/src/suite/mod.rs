//! The tests. Each module adds its own to the catalog in `register`.

mod arguments;
mod bias;
mod chain;
mod collectives;
mod configs;
mod copy_engines;
mod dev_comms;
mod device_api;
mod exact_buffers;
mod failures;
mod forks;
mod frameworks;
mod gin;
mod graph_buffers;
mod graphs;
mod groups;
mod grow;
mod hosts;
mod huge;
mod life_cycle;
mod mixtures;
mod non_blocking;
mod one_sided;
mod overlaps;
mod parameters;
mod pools;
mod queries;
mod random_lives;
mod registered;
mod registered_lives;
mod remote_transfers;
mod rounding;
mod short_direct;
mod shrink;
mod split;
mod streams;
mod suspend;
mod transfers;
mod tuned_calls;
mod variants;
mod windows;

use oxccl_harness::runtime::Runtime;

use crate::catalog::{Catalog, Test};
use crate::options::Options;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

pub fn tests(options: &Options, runtime: &Runtime) -> Vec<Test> {
    tests_for(options, runtime.is_gpu().then(|| runtime.device_count()))
}

fn tests_for(options: &Options, gpus: Option<usize>) -> Vec<Test> {
    let mut catalog = Catalog::new(options, gpus);
    if !options.quick {
        collectives::register(&mut catalog);
        transfers::register(&mut catalog);
        groups::register(&mut catalog);
        life_cycle::register(&mut catalog);
        arguments::register(&mut catalog);
        overlaps::register(&mut catalog);
        streams::register(&mut catalog);
        graphs::register(&mut catalog);
        failures::register(&mut catalog);
        non_blocking::register(&mut catalog);
        configs::register(&mut catalog);
        split::register(&mut catalog);
        shrink::register(&mut catalog);
        grow::register(&mut catalog);
        random_lives::register(&mut catalog);
        suspend::register(&mut catalog);
        bias::register(&mut catalog);
        tuned_calls::register(&mut catalog);
        queries::register(&mut catalog);
        parameters::register(&mut catalog);
        windows::register(&mut catalog);
        one_sided::register(&mut catalog);
        device_api::register(&mut catalog);
        gin::register(&mut catalog);
        registered::register(&mut catalog);
        short_direct::register(&mut catalog);
        registered_lives::register(&mut catalog);
        graph_buffers::register(&mut catalog);
        copy_engines::register(&mut catalog);
        frameworks::register(&mut catalog);
        forks::register(&mut catalog);
        huge::register(&mut catalog);
        variants::register(&mut catalog);
        hosts::register(&mut catalog);
        remote_transfers::register(&mut catalog);
        mixtures::register(&mut catalog);
    }
    exact_buffers::register(&mut catalog);
    catalog.tests
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::Parser;

    use super::*;

    #[test]
    fn names_are_unique_since_rank_processes_find_tests_by_name() {
        let options = Options::parse_from(["conformance", "--library", "unused"]);
        for gpus in [None, Some(1), Some(8)] {
            let mut names = BTreeSet::new();
            for test in tests_for(&options, gpus) {
                assert!(
                    names.insert(test.name.clone()) && !test.name.contains(' '),
                    "{}",
                    test.name
                );
            }
        }
    }
}
