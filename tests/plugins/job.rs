//! Runs checked collectives with one process a rank, each on a host of its own.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use oxccl::{Buffer, Communicator, Op, Result, UniqueId};
use oxccl_harness::launcher::{self, Launcher};

const RIGHT: &str = "every result is right";
const RANKS_VARIABLE: &str = "TEST_RANKS";
/// A job that lasts longer has hung.
const PATIENCE: Duration = Duration::from_secs(120);

pub type Variables<'a> = &'a [(&'a str, &'a str)];

/// What a rank printed, at `NCCL_DEBUG=INFO` unless its variables say otherwise.
pub struct Log(pub String);

impl Log {
    pub fn lines_with(&self, words: &str) -> Vec<&str> {
        self.0.lines().filter(|line| line.contains(words)).collect()
    }

    #[track_caller]
    pub fn only_line_with(&self, words: &str) -> &str {
        let [line] = self.lines_with(words)[..] else {
            panic!("not one {words:?} in:\n{}", self.0)
        };
        line
    }

    #[track_caller]
    pub fn assert_right(&self) {
        self.only_line_with(RIGHT);
    }

    #[track_caller]
    pub fn error(&self) -> &str {
        self.only_line_with("the rank failed: ")
    }
}

/// Every test calls this first. In a rank's process, it does the rank's work and exits.
pub fn enter() {
    enter_with(|mut first| {
        let mut second = first.split(Some(0), first.rank() as i32)?.unwrap();
        check(&mut first)?;
        check(&mut second)
    });
}

pub fn enter_with(work: fn(Communicator) -> Result<()>) {
    let Some(rank) = launcher::own_rank() else { return };
    let ranks = env::var(RANKS_VARIABLE).unwrap().parse().unwrap();
    match join(rank, ranks).and_then(work) {
        Ok(()) => println!("\n{RIGHT}"),
        Err(error) => println!("\nthe rank failed: {:?}: {error}", error.kind()),
    }
    std::process::exit(0);
}

fn join(rank: usize, ranks: usize) -> Result<Communicator> {
    if rank == 0 {
        fs::write("id.new", UniqueId::new()?.to_bytes()).unwrap();
        fs::rename("id.new", "id").unwrap();
    }
    while !Path::new("id").exists() {
        thread::sleep(Duration::from_millis(5));
    }
    let id = UniqueId::from_bytes(&fs::read("id").unwrap().try_into().unwrap())?;
    Communicator::new(id, rank, ranks, 0)
}

pub fn check(comm: &mut Communicator) -> Result<()> {
    let (rank, ranks) = (comm.rank(), comm.ranks());
    let value = |rank: usize, index: usize| (index * 7 + rank * 1_000_003) as u32;
    for part in [1, 100_003] {
        let count = part * ranks;
        let input: Vec<_> = (0..count).map(|index| value(rank, index)).collect();
        let input = Buffer::from_slice(comm, &input)?;
        let mut output = Buffer::from_slice(comm, &vec![u32::MAX; count])?;
        comm.all_reduce(&input, &mut output, Op::Sum)?;
        let sums = (0..count).map(|index| (0..ranks).map(|rank| value(rank, index)).sum::<u32>());
        assert!(output.download()?.into_iter().eq(sums), "a wrong all-reduce of {count}");
        comm.all_to_all(&input, &mut output)?;
        let parts = (0..count).map(|index| value(index / part, rank * part + index % part));
        assert!(output.download()?.into_iter().eq(parts), "a wrong all-to-all of {count}");
    }
    Ok(())
}

/// Runs a rank for each set of variables.
pub fn run<const RANKS: usize>(variables: [Variables; RANKS]) -> [Log; RANKS] {
    let folder = tempfile::tempdir().unwrap();
    let path = |rank: usize| folder.path().join(format!("log{rank}"));
    let mut launcher = Launcher::default();
    for (rank, own_variables) in variables.iter().enumerate() {
        let log = File::create(path(rank)).unwrap();
        let configure = |command: &mut Command| {
            command
                .args(["--exact", thread::current().name().unwrap(), "--nocapture", "--quiet"])
                .current_dir(&folder)
                .env_clear()
                .envs([("PATH", env::var("PATH").unwrap()), ("NCCL_HOSTID", format!("host{rank}"))])
                .env(RANKS_VARIABLE, RANKS.to_string())
                .envs([("HOME", folder.path()), ("OXCCL_SYSFS_ROOT", folder.path())])
                .env("OXCCL_RECORD_DIR", folder.path())
                .envs([("OXCCL_BACKEND", "host"), ("NCCL_SOCKET_IFNAME", "lo")])
                .env("NCCL_DEBUG", "INFO")
                .envs(own_variables.iter().copied())
                .stdout(log.try_clone().unwrap())
                .stderr(log);
        };
        launcher.spawn(rank, configure).unwrap();
    }
    launcher.let_exit(PATIENCE);
    let logs = std::array::from_fn(|rank| Log(fs::read_to_string(path(rank)).unwrap()));
    for (rank, Log(log)) in logs.iter().enumerate() {
        let status = launcher.wait_for(rank, Duration::ZERO).unwrap();
        let status = status.unwrap_or_else(|| panic!("rank {rank} of {variables:?} hung:\n{log}"));
        assert!(status.success(), "rank {rank} of {variables:?} ended with {status}:\n{log}");
    }
    logs
}
