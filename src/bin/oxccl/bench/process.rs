//! A worker's life: it joins the job, and gives each of its threads connected ranks.

use std::fmt::Debug;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use oxccl_harness::Error;
use oxccl_harness::api::{Api, UniqueId};
use oxccl_harness::job::{Job, JobSpec};
use oxccl_harness::runtime::Runtime;

use super::communicator::Communicator;
use super::job_options::JobOptions;
use super::layout::Layout;
use super::library::Library;
use super::own_ranks::OwnRanks;
use super::peers::Peers;
use super::placement::{self, Launched};
use super::results::Device;
use crate::terminal::complain;

/// The exit status of a worker that stopped for a reason that has been printed.
pub const EXPLAINED: u8 = 3;
/// How long a rank of a failed job gets to stop its kernels.
pub const TIME_TO_ABORT: Duration = Duration::from_secs(2);
pub const MISUSE: &str = "--worker is for the command's own use";

/// Joins the job that the supervisor started this process for, and fails it if `take_part` does.
pub fn join(options: &JobOptions, take_part: impl FnOnce(&Job) -> Result<()>) -> Result<ExitCode> {
    let (spec, rank) = JobSpec::inherited()?.context(MISUSE)?;
    let job = match Job::join(spec, rank, options.join_patience()) {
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

    if let Err(error) = take_part(&job) {
        job.fail(format_args!("{error:#}"));
        exit(job.await_failure());
    }
    job.finish()?;
    Ok(ExitCode::SUCCESS)
}

/// What a process's threads share.
pub struct Process<'a> {
    pub library: &'a Library,
    pub layout: Layout,
    pub runtime: Runtime,
    pub api: Api,
    /// Of every rank of the job.
    pub devices: Vec<Device>,
}

impl<'a> Process<'a> {
    /// All processes must have the same `flags`.
    pub fn new(job: &Job, layout: Layout, library: &'a Library, flags: &dyn Debug) -> Result<Self> {
        let plans = job.all_gather(&format!("{flags:?} {layout:?}"))?;
        ensure!(
            plans[job.rank()] == plans[0],
            "its flags differ from rank 0's; give every rank the same command line and NCCL_TESTS_SPLIT"
        );
        let runtime = Runtime::detect()?;
        let devices = choose_devices(job, &layout, &runtime)?;
        Ok(Self { library, layout, runtime, api: library.open()?, devices })
    }

    pub fn run_threads(&self, job: &Job, work: impl Fn(&Peers) -> Result<()> + Sync) -> Result<()> {
        // A failure goes out before the threads are joined, since the others stop only then.
        let fail = |error: &anyhow::Error| job.fail(format_args!("{error:#}"));
        let run = |peers: Peers| work(&peers).inspect_err(fail);
        thread::scope(|scope| {
            let mut peers = Peers::for_threads(job, self.layout.threads);
            let spawn = |peers| thread::Builder::new().spawn_scoped(scope, move || run(peers));
            let others = peers.drain(1..).map(spawn).collect::<Result<Vec<_>, _>>();
            let others = others.context("cannot start a thread; lower -t").inspect_err(fail)?;
            peers.into_iter().try_for_each(run)?;
            others
                .into_iter()
                .try_for_each(|it| it.join().map_err(|_| anyhow!("a thread panicked"))?)
        })
    }

    /// Of the ranks that a thread drives.
    pub fn own_devices(&self, peers: &Peers) -> &[Device] {
        let Layout { threads, ranks_a_thread, .. } = self.layout;
        &self.devices[(peers.job.rank() * threads + peers.thread) * ranks_a_thread..]
            [..ranks_a_thread]
    }

    /// A thread's ranks, and when their init began. For `sleep` see [`OwnRanks`].
    pub fn connect<'b>(
        &'b self,
        peers: &'b Peers,
        sleep: Duration,
    ) -> Result<(OwnRanks<'b>, Instant)> {
        let (Self { layout, runtime, api, .. }, own) = (self, self.own_devices(peers));
        let advice = init_advice(self.library, runtime, &self.devices);
        let advise = |error| anyhow!("{error}{advice}");
        let id = self.share_id(peers, own[0].rank).map_err(advise)?;
        let start = Instant::now();
        let comms = own.iter().map(|device| {
            let place = (layout.place(device.rank).rank, layout.ranks_a_group());
            Communicator::new(api, runtime, device.index, place)
        });
        let comms = comms.collect::<Result<_, _>>()?;
        let mut ranks =
            OwnRanks { peers, api, comms, has_other_groups: layout.groups() > 1, sleep };
        ranks.init(id).map_err(advise)?;
        Ok((ranks, start))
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
}

/// The cause goes out first, or the peers' reaction to the abort would pass for it. Then kernels
/// are stopped: a free would wait for them, and exiting under them can harm others on the GPU.
pub fn give_up(ranks: &OwnRanks, error: anyhow::Error) -> anyhow::Error {
    ranks.peers.job.fail(format_args!("{error:#}"));
    ranks.peers.job.await_failure();
    ranks.comms.iter().for_each(Communicator::abort);
    error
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
