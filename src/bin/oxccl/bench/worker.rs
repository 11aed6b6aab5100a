//! One process of one library's run.

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use oxccl_harness::Error;
use oxccl_harness::api::{Api, UniqueId};
use oxccl_harness::job::{Job, JobSpec};
use oxccl_harness::runtime::Runtime;

use super::case::Case;
use super::check::{self, CheckResult};
use super::communicator::Communicator;
use super::footprint::Footprint;
use super::layout::Layout;
use super::library::Library;
use super::options::{BenchOptions, Method};
use super::own_ranks::OwnRanks;
use super::pattern::Pattern;
use super::peers::Peers;
use super::placement::{self, Launched};
use super::results::{Device, Measurement, Progress, Setup};
use super::timing;
use super::workload::{Buffers, Workload, Workloads};
use crate::terminal::complain;

/// The exit status of a worker that stopped for a reason that has been printed.
pub const EXPLAINED: u8 = 3;
/// How long a rank of a failed job gets to stop its kernels.
pub const TIME_TO_ABORT: Duration = Duration::from_secs(2);

pub fn run(options: &BenchOptions, library: usize) -> Result<ExitCode> {
    let misuse = "--worker is for the command's own use";
    let library = options.libraries.get(library).context(misuse)?;
    let (spec, rank) = JobSpec::inherited()?.context(misuse)?;
    let job = match Job::join(spec, rank, placement::join_patience(options)) {
        Ok(job) => job,
        Err(error) => {
            complain(format_args!("{error}\n{}", placement::RENDEZVOUS_ADVICE));
            return Ok(EXPLAINED.into());
        }
    };
    // Rank 0's supervisor prints every failure that it knows of. Only a rank that a launcher
    // started can outlive it, or be turned away by another job's.
    let on_its_own = rank > 0 && options.ranks.is_none() && Launched::detect()?.is_some();
    let exit = move |error: &Error| {
        if on_its_own && matches!(error, Error::Job(_)) {
            complain(format_args!("rank {rank} stops: {error}"));
        }
        // SAFETY: the process ends here. Exit handlers are skipped because they may wait for a
        // kernel that will never finish.
        unsafe { libc::_exit(EXPLAINED.into()) }
    };
    // For a rank that is stuck in the library, and so cannot see that the job has failed.
    job.on_failure(move |error| {
        thread::sleep(TIME_TO_ABORT);
        exit(error)
    })?;

    if let Err(error) = take_part(&job, options, library) {
        job.fail(format_args!("{error:#}"));
        exit(job.await_failure());
    }
    job.finish()?;
    Ok(ExitCode::SUCCESS)
}

/// What a process's threads share.
struct Process<'a> {
    options: &'a BenchOptions,
    library: &'a Library,
    layout: Layout,
    cases: Vec<Case>,
    runtime: Runtime,
    api: Api,
    /// Of every rank of the job.
    devices: Vec<Device>,
}

fn take_part(job: &Job, options: &BenchOptions, library: &Library) -> Result<()> {
    let (layout, method) = (Layout::new(options, job.size())?, &options.method);
    let cases = Case::list(&options.selection, layout.ranks_a_group())?;
    let plans = job.all_gather(&format!("{:?}", (&options.selection, method, &layout)))?;
    ensure!(
        plans[job.rank()] == plans[0],
        "its flags differ from rank 0's; give every rank the same command line and NCCL_TESTS_SPLIT"
    );
    let runtime = Runtime::detect()?;
    ensure!(
        runtime.is_gpu() || method.graph_launches == 0,
        "-G needs a GPU, and the back end is host; leave the flag out"
    );
    let devices = choose_devices(job, &layout, &runtime)?;
    let process =
        Process { options, library, layout, cases, runtime, api: library.open()?, devices };

    // A failure goes out before the threads are joined, since the others stop only then.
    let fail = |error: &anyhow::Error| job.fail(format_args!("{error:#}"));
    let run = |peers: Peers| process.run_thread(&peers).inspect_err(fail);
    thread::scope(|scope| {
        let mut peers = Peers::for_threads(job, process.layout.threads);
        let spawn = |peers| thread::Builder::new().spawn_scoped(scope, move || run(peers));
        let others = peers.drain(1..).map(spawn).collect::<Result<Vec<_>, _>>();
        let others = others.context("cannot start a thread; lower -t").inspect_err(fail)?;
        peers.into_iter().try_for_each(run)?;
        others.into_iter().try_for_each(|it| it.join().map_err(|_| anyhow!("a thread panicked"))?)
    })
}

impl Process<'_> {
    fn run_thread(&self, peers: &Peers) -> Result<()> {
        let (Self { layout, runtime, api, .. }, method) = (self, &self.options.method);
        let first = (peers.job.rank() * layout.threads + peers.thread) * layout.ranks_a_thread;
        let own = &self.devices[first..first + layout.ranks_a_thread];
        let advice = init_advice(self.library, runtime, &self.devices);
        let advise = |error| anyhow!("{error}{advice}");
        let free_before = free_gpu_bytes(peers, runtime, own)?;
        let before = Footprint::of_this_process()?;
        let id = self.share_id(peers, first).map_err(advise)?;
        let start = Instant::now();
        let comms = own.iter().map(|device| {
            let place = (layout.place(device.rank).rank, layout.ranks_a_group());
            Communicator::new(api, runtime, device.index, place)
        });
        let comms = comms.collect::<Result<_, _>>()?;
        let sleep = Duration::from_micros(method.sleep_us.into());
        let mut ranks =
            OwnRanks { peers, api, comms, has_other_groups: layout.groups() > 1, sleep };
        ranks.init(id).map_err(advise)?;

        let prepare = || {
            ranks.align()?;
            let (time, cost) = (start.elapsed(), Footprint::of_this_process()?.since(before));
            let cost = cost.shared_by(layout.ranks_a_process());
            let free_after = free_gpu_bytes(peers, runtime, own)?;
            let split_time = method.split.then(|| ranks.time_split()).transpose()?;
            let figures = Vec::from_iter(own.iter().enumerate().map(|(index, device)| {
                let sharers = self.devices.iter().filter(|other| other.is_same(device)).count();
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

    /// The id that the first rank of this thread's group makes.
    fn share_id(&self, peers: &Peers, first_own: usize) -> Result<UniqueId, Error> {
        let maker = self.layout.place(first_own).first;
        let made = (maker == first_own).then(|| self.api.unique_id()).transpose()?;
        let ids = peers.all_gather(&[made.map(|id| id.0.to_vec())])?;
        let bytes =
            ids[maker / self.layout.ranks_a_thread].clone().and_then(|id| id.try_into().ok());
        bytes.map(UniqueId).ok_or_else(|| Error::Job(format!("rank {maker} sent no id")))
    }

    /// From each rank's time for init, what that cost on the host and on the GPU, and its split's time.
    fn setup(
        &self,
        figures: Vec<(Duration, Footprint, Option<u64>, Option<Duration>)>,
    ) -> Result<Setup> {
        let (times, init_costs, gpu_bytes, split_times): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
            figures.into_iter().collect();
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
        let version = self.api.version()?;
        Ok(Setup {
            library: self.library.to_string(),
            path: self.library.loaded_file(&self.api),
            version: format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100),
            backend: self.runtime.backend(),
            devices: self.devices.clone(),
            init_ms: times.into_iter().max().map_or(0.0, milliseconds),
            init_costs,
            init_gpu_bytes: gpu_bytes.into_iter().max().flatten(),
            split_ms: split_times.into_iter().max().flatten().map(milliseconds),
        })
    }
}

/// The cause goes out first, or the peers' reaction to the abort would pass for it. Then kernels
/// are stopped: a free would wait for them, and exiting under them can harm others on the GPU.
fn give_up(ranks: &OwnRanks, error: anyhow::Error) -> anyhow::Error {
    ranks.peers.job.fail(format_args!("{error:#}"));
    ranks.peers.job.await_failure();
    ranks.comms.iter().for_each(Communicator::abort);
    error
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
        let Self { ranks, method, buffers, layout } = *self;
        let prepared = ranks.comms.iter().map(|comm| comm.prepare(case));
        let prepared = prepared.collect::<Result<Vec<_>, _>>()?;
        let measure = |in_place| {
            let each = ranks.comms.iter().zip(buffers).zip(&prepared);
            let each = Vec::from_iter(each.map(|((comm, buffers), prepared)| Workload {
                comm,
                case,
                method,
                pattern,
                buffers,
                prepared,
                in_place,
            }));
            let (slots, has_other_threads) = (buffers[0].slots(case, method), layout.threads > 1);
            self.measure(case, &Workloads { ranks, method, slots, each, has_other_threads })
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

/// Assigns a host's devices to its ranks in turn, and returns where every rank is.
fn choose_devices(job: &Job, layout: &Layout, runtime: &Runtime) -> Result<Vec<Device>> {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let hosts = job.all_gather(&host)?;
    let earlier_here = hosts[..job.rank()].iter().filter(|other| **other == host).count();
    let each = layout.ranks_a_process();
    let mut own = Vec::new();
    for local in 0..each {
        let rank = job.rank() * each + local;
        let index = (earlier_here * each + local) % runtime.device_count();
        runtime.set_device(index)?;
        runtime.fp8_encoding(index)?.adopt();
        let (group, name) = (layout.place(rank).group, runtime.device_name(index)?);
        own.push(Device { rank, group, host: host.clone(), index, name });
    }
    Ok(job.all_gather(&own)?.concat())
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

/// The likely remedy if another library cannot start.
fn init_advice(library: &Library, runtime: &Runtime, devices: &[Device]) -> &'static str {
    let shared = |a: &Device| devices[..a.rank].iter().any(|b| a.is_same(b));
    match library {
        Library::Builtin => "",
        Library::File(_) if !runtime.is_gpu() => "\nNo GPU is in use, and NCCL and RCCL need one.",
        Library::File(_) if devices.iter().any(shared) => {
            "\nRanks share a GPU. NCCL allows that from 2.30 on, with NCCL_MULTI_RANK_GPU_ENABLE=1."
        }
        Library::File(_) => "\nNCCL_DEBUG=WARN may say more.",
    }
}
