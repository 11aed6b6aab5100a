//! One process of one library's run.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oxccl_harness::Error;
use oxccl_harness::runtime::Runtime;

use super::case::Case;
use super::check::{self, CheckResult};
use super::communicator::Communicator;
use super::footprint::Footprint;
use super::layout::Layout;
use super::options::{BenchOptions, Method};
use super::own_ranks::OwnRanks;
use super::pattern::Pattern;
use super::peers::Peers;
use super::process::{self, Process, give_up};
use super::results::{Device, Measurement, Progress, Setup};
use super::timing;
use super::workload::{Buffers, Workloads};

pub fn run(options: &BenchOptions, library: usize) -> Result<ExitCode> {
    let library = options.libraries.get(library).context(process::MISUSE)?;
    process::join(&options.job, |job| {
        let (layout, method) = (Layout::new(&options.job, job.size())?, &options.method);
        let cases = Case::list(&options.selection, layout.ranks_a_group())?;
        let process = Process::new(job, layout, library, &(&options.selection, method))?;
        ensure!(
            process.runtime.is_gpu() || method.graph_launches == 0,
            "-G needs a GPU, and the back end is host; leave the flag out"
        );
        let run = Run { process: &process, method, cases };
        process.run_threads(job, |peers| run.run_thread(peers))
    })
}

/// What a process's threads share.
struct Run<'a> {
    process: &'a Process<'a>,
    method: &'a Method,
    cases: Vec<Case>,
}

impl Run<'_> {
    fn run_thread(&self, peers: &Peers) -> Result<()> {
        let Self { process, method, .. } = *self;
        let (Process { layout, runtime, devices, .. }, own) = (process, process.own_devices(peers));
        let free_before = free_gpu_bytes(peers, runtime, own)?;
        let before = Footprint::of_this_process()?;
        let (ranks, start) =
            process.connect(peers, Duration::from_micros(method.sleep_us.into()))?;

        let prepare = || {
            ranks.align()?;
            let (time, cost) = (start.elapsed(), Footprint::of_this_process()?.since(before));
            let cost = cost.shared_by(layout.ranks_a_process());
            let free_after = free_gpu_bytes(peers, runtime, own)?;
            let split_time = method.split.then(|| ranks.time_split()).transpose()?;
            let figures = Vec::from_iter(own.iter().enumerate().map(|(index, device)| {
                let sharers = devices.iter().filter(|other| other.is_same(device)).count();
                let gpu_bytes = free_before[index]
                    .zip(free_after[index])
                    .map(|(before, after)| (before.saturating_sub(after) / sharers) as u64);
                (time, cost, gpu_bytes, split_time)
            }));
            let setup = self.setup(peers.all_gather(&figures)?)?;
            // Last, so that neither the library's allocator nor registration counts in the above.
            anyhow::Ok((setup, Buffers::for_each(&ranks, &self.cases, method)?))
        };
        let (setup, buffers) = prepare().map_err(|error| give_up(&ranks, error))?;
        let worker = Worker { ranks: &ranks, layout, method, buffers: &buffers };
        worker.measure_all(setup, &self.cases).map_err(|error| give_up(&ranks, error))?;
        buffers.into_iter().zip(&ranks.comms).try_for_each(|(own, comm)| own.release(comm))?;
        Ok(ranks.comms.into_iter().try_for_each(Communicator::destroy)?)
    }

    /// From each rank's time for init, what that cost on the host and on the GPU, and its split's time.
    fn setup(
        &self,
        figures: Vec<(Duration, Footprint, Option<u64>, Option<Duration>)>,
    ) -> Result<Setup> {
        let (times, init_costs, gpu_bytes, split_times): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
            figures.into_iter().collect();
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
        let Process { library, api, runtime, devices, .. } = self.process;
        let version = api.version()?;
        Ok(Setup {
            library: library.to_string(),
            path: library.loaded_file(api),
            version: format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100),
            backend: runtime.backend(),
            devices: devices.clone(),
            init_ms: times.into_iter().max().map_or(0.0, milliseconds),
            init_costs,
            init_gpu_bytes: gpu_bytes.into_iter().max().flatten(),
            split_ms: split_times.into_iter().max().flatten().map(milliseconds),
        })
    }
}

/// One thread's measurements.
struct Worker<'a> {
    ranks: &'a OwnRanks<'a>,
    layout: &'a Layout,
    method: &'a Method,
    /// By rank.
    buffers: &'a [Buffers],
}

impl Worker<'_> {
    fn measure_all(&self, setup: Setup, cases: &[Case]) -> Result<()> {
        self.report(&Progress::Started(setup))?;
        match self.method.run_cycles {
            0 => while self.measure_cycle(cases)? {},
            cycles => (0..cycles).try_for_each(|_| self.measure_cycle(cases).map(drop))?,
        }
        Ok(self.ranks.peers.barrier()?)
    }

    /// Returns whether all results were right, which all ranks know alike.
    fn measure_cycle(&self, cases: &[Case]) -> Result<bool> {
        let (ranks, mut all_right) = (self.layout.ranks_a_group(), true);
        for alike in cases.chunk_by(|a, b| (a.data_type, a.operation) == (b.data_type, b.operation))
        {
            let pattern = Pattern::new(alike[0].data_type, alike[0].operation, ranks);
            for &case in alike {
                let (out_of_place, in_place) =
                    self.measure_case(&case, &pattern).with_context(|| case.to_string())?;
                all_right &=
                    in_place.iter().chain([&out_of_place]).all(|it| it.first_wrong.is_none());
                self.report(&Progress::Measured { case, out_of_place, in_place })?;
            }
        }
        Ok(all_right)
    }

    /// Out of place, and in place.
    fn measure_case(
        &self,
        case: &Case,
        pattern: &Pattern,
    ) -> Result<(Measurement, Option<Measurement>)> {
        let Self { ranks, method, buffers, .. } = *self;
        let prepared = ranks.comms.iter().map(|comm| comm.prepare(case));
        let prepared = prepared.collect::<Result<Vec<_>, _>>()?;
        let measure = |in_place| {
            let work =
                Workloads::new(ranks, (case, in_place), method, pattern, (buffers, &prepared));
            self.measure(case, &work)
        };
        let out_of_place = measure(false)?;
        let in_place = case.collective.works_in_place().then(|| measure(true)).transpose()?;
        ranks.comms.iter().zip(&prepared).try_for_each(|(comm, own)| comm.release(case, own))?;
        Ok((out_of_place, in_place))
    }

    fn measure(&self, case: &Case, work: &Workloads) -> Result<Measurement> {
        let (times, peers) = (timing::measure(work)?, self.ranks.peers);
        // No rank starts checking, which is heavy, while another is still being timed.
        let combine = |own: &Vec<Vec<f64>>| {
            anyhow::Ok(timing::combine(&peers.all_gather(own)?, self.method.average))
        };
        let samples_us = combine(&times.whole)?;
        let host_samples_us = times.on_host.as_ref().map(combine).transpose()?;
        let checked = self.method.checks > 0;
        let results: Vec<CheckResult> = if checked { check::verify(work)? } else { Vec::new() };
        self.ranks.check_health()?;
        let results = peers.all_gather(&results)?;

        let time_us = timing::median(&samples_us);
        let algbw_gb_s = case.bytes as f64 / time_us / 1e3;
        Ok(Measurement {
            time_us,
            algbw_gb_s,
            busbw_gb_s: algbw_gb_s * case.collective.bus_factor(self.layout.ranks_a_group()),
            wrong: checked.then(|| results.iter().map(|result| result.wrong).sum()),
            first_wrong: results.iter().enumerate().find_map(|(rank, result)| {
                Some(format!("on rank {rank}, {}", result.first.as_ref()?))
            }),
            samples_us,
            host_us: host_samples_us.as_deref().map(timing::median),
        })
    }

    fn report(&self, progress: &Progress) -> Result<(), Error> {
        let peers = self.ranks.peers;
        if peers.is_first() { peers.job.report(progress) } else { Ok(()) }
    }
}

/// The figure is the whole GPU's, so no rank allocates while it is read.
fn free_gpu_bytes(peers: &Peers, runtime: &Runtime, own: &[Device]) -> Result<Vec<Option<usize>>> {
    peers.barrier()?;
    let read = |device: &Device| {
        runtime.set_device(device.index)?;
        runtime.is_gpu().then(|| runtime.free_memory()).transpose()
    };
    let free = own.iter().map(read).collect::<Result<_, _>>()?;
    peers.barrier()?;
    Ok(free)
}
