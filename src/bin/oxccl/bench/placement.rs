//! Recognises a job that mpirun, srun or torchrun started, and decides where its ranks meet.

use std::env;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use anyhow::{Context, Result, ensure};

pub const RENDEZVOUS_ADVICE: &str = "Check that every rank has started, or choose where they meet \
    with --rendezvous HOST:PORT: rank 0's host, and a free port on it.";

/// Below the ports that the kernel hands out, and clear of torchrun's 29400 and 29500.
const PORTS: Range<u64> = 20_000..29_000;
const MOST_RANKS: usize = 1 << 20;

/// The environment variables that one launcher sets.
pub struct Convention {
    pub launcher: &'static str,
    rank: &'static str,
    pub size: &'static str,
    /// The number of ranks on this host.
    local_size: &'static str,
    /// Together these tell the job from others that run at the same time.
    identity: &'static [&'static str],
}

/// Innermost first: srun may start mpirun's daemons, and either may start torchrun.
const CONVENTIONS: [Convention; 4] = [
    Convention {
        launcher: "torchrun",
        rank: "RANK",
        size: "WORLD_SIZE",
        local_size: "LOCAL_WORLD_SIZE",
        identity: &["MASTER_PORT", "TORCHELASTIC_RUN_ID"],
    },
    Convention {
        launcher: "mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        identity: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    Convention {
        launcher: "pmi",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_size: "MPI_LOCALNRANKS",
        identity: &["PMI_JOBID", "SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    Convention {
        launcher: "srun",
        rank: "SLURM_PROCID",
        // A batch script has SLURM_NTASKS and SLURM_PROCID too, though it is a single process.
        size: "SLURM_STEP_NUM_TASKS",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// This process's place among two or more that a launcher started.
pub struct Launched {
    pub convention: &'static Convention,
    pub rank: usize,
    pub size: usize,
}

impl Launched {
    pub fn detect() -> Result<Option<Self>> {
        let present = |c: &&Convention| variable(c.rank).and(variable(c.size)).is_some();
        let Some(convention) = CONVENTIONS.iter().find(present) else { return Ok(None) };
        let (rank, size) = (number(convention.rank)?, number(convention.size)?);
        ensure!(
            rank < size && size <= MOST_RANKS,
            "{} is {rank} and {} is {size}, which is no place in a job",
            convention.rank,
            convention.size
        );
        Ok((size > 1).then_some(Self { convention, rank, size }))
    }

    /// A number that all ranks of this job, and few others, arrive at.
    pub fn identity(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.convention.identity.iter().for_each(|name| variable(name).hash(&mut hasher));
        hasher.finish()
    }

    /// Where rank 0 listens. `MASTER_PORT` is not used, because torchrun's own store holds it.
    pub fn address(&self, rendezvous: Option<&str>) -> Result<String> {
        let port = (PORTS.start + self.identity() % (PORTS.end - PORTS.start)) as u16;
        if let Some(rendezvous) = rendezvous {
            return with_port(rendezvous, port);
        }
        let one_host = match variable(self.convention.local_size) {
            Some(local_size) => local_size == self.size.to_string(),
            None => variable("SLURM_STEP_NUM_NODES").is_some_and(|nodes| nodes == "1"),
        };
        if one_host {
            return Ok(format!("@oxccl-bench-{:016x}", self.identity()));
        }
        let launcher = self.convention.launcher;
        let host = variable("MASTER_ADDR").or_else(|| self.first_slurm_node());
        let host = host.with_context(|| {
            format!("{launcher} does not say which host has rank 0; name it with --rendezvous HOST")
        })?;
        with_port(&host, port)
    }

    /// The step's first node, provided that the step is this job and not mpirun's daemons.
    fn first_slurm_node(&self) -> Option<String> {
        variable("SLURM_STEP_NUM_TASKS").filter(|tasks| *tasks == self.size.to_string())?;
        variable("SLURM_STEP_NODELIST").map(|nodes| first_node(&nodes))
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn number(name: &str) -> Result<usize> {
    let text = variable(name).unwrap_or_default();
    text.parse().ok().with_context(|| format!("{name} is '{text}', which is not a number"))
}

/// `address` as `host:port`, with `default` if it names no port.
fn with_port(address: &str, default: u16) -> Result<String> {
    let bare = address.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(address);
    if let Ok(ip) = bare.parse::<IpAddr>() {
        return Ok(SocketAddr::new(ip, default).to_string());
    }
    let (host, port) = match address.rsplit_once(':') {
        Some((host, port)) => (host, port.parse().unwrap_or(0)),
        None => (address, default),
    };
    ensure!(
        port != 0 && !host.is_empty() && !host.contains([' ', '@']),
        "'{address}' is no address; use HOST or HOST:PORT"
    );
    Ok(format!("{host}:{port}"))
}

/// The first name in a Slurm host list such as `rack[2-3]-gpu[07,09-12],login`.
fn first_node(list: &str) -> String {
    let mut name = String::new();
    let mut rest = list;
    while let Some((plain, range)) = rest.split_once('[').filter(|(plain, _)| !plain.contains(','))
    {
        name += plain;
        name.extend(range.chars().take_while(char::is_ascii_digit));
        rest = range.split_once(']').map_or("", |(_, after)| after);
    }
    name + rest.split(',').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_node_of_a_slurm_list_is_found() {
        assert_eq!(first_node("solo"), "solo");
        assert_eq!(first_node("a,b[1-2]"), "a");
        assert_eq!(first_node("gpu[007-010,012],login"), "gpu007");
        assert_eq!(first_node("rack[2-3]-gpu[07,09-12].lan,login"), "rack2-gpu07.lan");
    }

    #[test]
    fn an_address_gets_a_port_only_if_it_has_none() {
        let complete = |address| with_port(address, 7).ok();
        assert_eq!(complete("node").as_deref(), Some("node:7"));
        assert_eq!(complete("node:9").as_deref(), Some("node:9"));
        assert_eq!(complete("::1").as_deref(), Some("[::1]:7"));
        assert_eq!(complete("[::1]").as_deref(), Some("[::1]:7"));
        assert_eq!(complete("[::1]:9").as_deref(), Some("[::1]:9"));
        for bad in ["", ":9", "node:", "node:0", "node:70000", "two words"] {
            assert_eq!(complete(bad), None, "{bad}");
        }
    }
}
