//! One rank of one library's run.

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use oxccl_harness::Error;
use oxccl_harness::job::{Job, JobSpec};
use oxccl_harness::runtime::Runtime;

use super::case::Case;
use super::check::{self, CheckResult};
use super::communicator::Communicator;
use super::footprint::Footprint;
use super::library::Library;
use super::options::{BenchOptions, Method};
use super::pattern::Pattern;
use super::placement::{self, Launched};
use super::results::{Device, Measurement, Progress, Setup};
use super::timing;
use super::workload::{Buffers, Workload};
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

fn take_part(job: &Job, options: &BenchOptions, library: &Library) -> Result<()> {
    let cases = Case::list(&options.selection, job.size())?;
    let worker = Worker::start(job, options, library, &cases)?;
    if let Err(error) = worker.measure_all(&cases) {
        return Err(give_up(worker.comm, error));
    }
    worker.buffers.release(&worker.comm)?;
    Ok(worker.comm.destroy()?)
}

/// The cause goes out first, or the peers' reaction to the abort would pass for it. Then kernels
/// are stopped: a free would wait for them, and exiting under them can harm others on the GPU.
fn give_up(comm: Communicator, error: anyhow::Error) -> anyhow::Error {
    comm.job.fail(format_args!("{error:#}"));
    comm.job.await_failure();
    comm.abort();
    error
}

struct Worker<'a> {
    job: &'a Job,
    method: &'a Method,
    runtime: Runtime,
    comm: Communicator<'a>,
    buffers: Buffers,
    setup: Setup,
}

impl<'a> Worker<'a> {
    fn start(
        job: &'a Job,
        options: &'a BenchOptions,
        library: &Library,
        cases: &[Case],
    ) -> Result<Self> {
        let method = &options.method;
        let plans = job.all_gather(&format!("{:?}", (&options.selection, method)))?;
        ensure!(
            plans[job.rank()] == plans[0],
            "its flags differ from rank 0's; give every rank the same command line"
        );
        let runtime = Runtime::detect()?;
        ensure!(
            runtime.is_gpu() || method.graph_launches == 0,
            "-G needs a GPU, and the back end is host; leave the flag out"
        );
        let devices = choose_device(job, &runtime)?;
        let api = library.open()?;
        let (path, version) = (library.loaded_file(&api), api.version()?);

        let advice = init_advice(library, &runtime, &devices);
        let advise = |error| anyhow!("{error}{advice}");
        let free_before = free_gpu_bytes(job, &runtime)?;
        let before = Footprint::of_this_process()?;
        let id = job.unique_id(&api).map_err(advise)?;
        let start = Instant::now();
        let sleep = Duration::from_micros(method.sleep_us.into());
        let comm = Communicator::new(api, &runtime, job, id, sleep).map_err(advise)?;
        let prepare = || {
            comm.align()?;
            let (time, cost) = (start.elapsed(), Footprint::of_this_process()?.since(before));
            let sharers =
                devices.iter().filter(|other| other.is_same(&devices[job.rank()])).count();
            let gpu_bytes = free_before
                .zip(free_gpu_bytes(job, &runtime)?)
                .map(|(before, after)| (before.saturating_sub(after) / sharers) as u64);
            let split_time = method.split.then(|| comm.time_split()).transpose()?;
            let (times, init_costs, gpu_bytes, split_times): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
                job.all_gather(&(time, cost, gpu_bytes, split_time))?.into_iter().collect();
            let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;

            let setup = Setup {
                library: library.to_string(),
                path,
                version: format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100),
                backend: runtime.backend(),
                devices,
                init_ms: times.into_iter().max().map_or(0.0, milliseconds),
                init_costs,
                init_gpu_bytes: gpu_bytes.into_iter().max().flatten(),
                split_ms: split_times.into_iter().max().flatten().map(milliseconds),
            };
            // Last, so that neither the library's allocator nor registration counts in the above.
            anyhow::Ok((setup, Buffers::new(&comm, &runtime, cases, method)?))
        };
        match prepare() {
            Ok((setup, buffers)) => Ok(Self { job, method, runtime, comm, buffers, setup }),
            Err(error) => Err(give_up(comm, error)),
        }
    }

    fn measure_all(&self, cases: &[Case]) -> Result<()> {
        self.report(&Progress::Started(self.setup.clone()))?;
        for alike in cases.chunk_by(|a, b| (a.data_type, a.operation) == (b.data_type, b.operation))
        {
            let pattern = Pattern::new(alike[0].data_type, alike[0].operation, self.job.size());
            for case in alike {
                let row = self.measure_case(case, &pattern).with_context(|| case.to_string())?;
                self.report(&row)?;
            }
        }
        Ok(self.job.barrier()?)
    }

    fn measure_case(&self, case: &Case, pattern: &Pattern) -> Result<Progress> {
        let Self { comm, method, buffers, .. } = self;
        let operator = comm.operator(case)?;
        let measure = |in_place| {
            self.measure(&Workload { comm, case, method, pattern, buffers, operator, in_place })
        };
        let out_of_place = measure(false)?;
        let in_place = case.collective.works_in_place().then(|| measure(true)).transpose()?;
        comm.release_operator(case, operator)?;
        Ok(Progress::Measured { case: *case, out_of_place, in_place })
    }

    fn measure(&self, work: &Workload) -> Result<Measurement> {
        let times = timing::measure(work, &self.runtime)?;
        // No rank starts checking, which is heavy, while another is still being timed.
        let combine = |own: &Vec<f64>| {
            anyhow::Ok(timing::combine(&self.job.all_gather(own)?, self.method.average))
        };
        let samples_us = combine(&times.whole)?;
        let host_samples_us = times.on_host.as_ref().map(combine).transpose()?;
        let checked = self.method.checks > 0;
        let result = if checked { check::verify(work)? } else { CheckResult::default() };
        self.comm.check_health()?;
        let results = self.job.all_gather(&result)?;

        let time_us = timing::median(&samples_us);
        let algbw_gb_s = work.case.bytes as f64 / time_us / 1e3;
        Ok(Measurement {
            time_us,
            algbw_gb_s,
            busbw_gb_s: algbw_gb_s * work.case.collective.bus_factor(self.job.size()),
            wrong: checked.then(|| results.iter().map(|result| result.wrong).sum()),
            first_wrong: results.iter().enumerate().find_map(|(rank, result)| {
                Some(format!("on rank {rank}, {}", result.first.as_ref()?))
            }),
            samples_us,
            host_us: host_samples_us.as_deref().map(timing::median),
        })
    }

    fn report(&self, progress: &Progress) -> Result<(), Error> {
        if self.job.rank() == 0 { self.job.report(progress) } else { Ok(()) }
    }
}

/// Assigns a host's devices to its ranks in turn, and returns where every rank is.
fn choose_device(job: &Job, runtime: &Runtime) -> Result<Vec<Device>> {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let hosts = job.all_gather(&host)?;
    let earlier_here = hosts[..job.rank()].iter().filter(|other| **other == host).count();
    let index = earlier_here % runtime.device_count();
    runtime.set_device(index)?;
    runtime.fp8_encoding(index)?.adopt();
    let name = runtime.device_name(index)?;
    Ok(job.all_gather(&Device { rank: job.rank(), host, index, name })?)
}

/// The figure is the whole GPU's, so no rank allocates while it is read.
fn free_gpu_bytes(job: &Job, runtime: &Runtime) -> Result<Option<usize>> {
    job.barrier()?;
    let free = runtime.is_gpu().then(|| runtime.free_memory()).transpose()?;
    job.barrier()?;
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
