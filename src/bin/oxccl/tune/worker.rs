//! One process of a run.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oxccl::tools::tune::TunedRank;

use super::options::{Scope, TuneOptions};
use super::results::{Progress, Setup};
use super::search::Search;
use super::stopwatch::{OutOfTime, RankStopwatch};
use crate::bench::Library;
use crate::bench::communicator::Communicator;
use crate::bench::layout::Layout;
use crate::bench::own_ranks::OwnRanks;
use crate::bench::process::{self, Process, give_up};

pub fn run(options: &TuneOptions) -> Result<ExitCode> {
    process::join(&options.job, |job| {
        let layout = Layout::new(&options.job, job.size())?;
        ensure!(layout.groups() == 1, "only one communicator is tuned; unset NCCL_TESTS_SPLIT");
        let process = Process::new(job, layout, &Library::Builtin, &options.scope)?;
        process.run_threads(job, |peers| {
            let (ranks, _) = process.connect(peers, Duration::ZERO)?;
            tune(&process, &ranks, &options.scope)?;
            Ok(ranks.comms.into_iter().try_for_each(Communicator::destroy)?)
        })
    })
}

fn tune(process: &Process, ranks: &OwnRanks, scope: &Scope) -> Result<()> {
    let (peers, is_gpu) = (ranks.peers, process.runtime.is_gpu());
    let fail = |error| give_up(ranks, error);
    let report = |progress| if peers.is_first() { peers.job.report(&progress) } else { Ok(()) };
    let describe = || {
        let tuned = ranks.comms.iter().map(|comm| TunedRank::of(comm.raw as usize));
        let tuned = tuned.collect::<Result<Vec<_>, _>>()?;
        let machine = tuned[0].machine()?;
        let cases = scope.cases(machine.ranks as usize, is_gpu)?;
        let device_name = process.devices[0].name.clone();
        let setup = Setup { machine: machine.clone(), device_name, is_gpu, cases: cases.clone() };
        report(Progress::Started(setup))?;
        anyhow::Ok((tuned, machine, cases))
    };
    let (tuned, machine, cases) = describe().map_err(fail)?;
    let limit = Duration::from_secs(scope.time_limit.into());
    let watch = RankStopwatch::new((ranks, &tuned), &cases, machine.direct, limit).map_err(fail)?;

    let mut searches =
        Vec::from_iter(scope.collectives.iter().map(|&it| Search::new(scope, it, &machine)));
    let mut measure_all = || {
        for (done, case) in cases.iter().enumerate() {
            watch.begin_size(cases.len() - done);
            let index = scope.collectives.iter().take_while(|&&it| it != case.collective).count();
            match searches[index].measure(&watch, case) {
                Err(error) if error.is::<OutOfTime>() => break,
                point => report(Progress::Measured(point.with_context(|| case.to_string())?))?,
            }
        }
        anyhow::Ok(peers.barrier()?)
    };
    measure_all().map_err(fail)?;
    watch.release()
}
