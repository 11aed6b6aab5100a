//! One rank is allowed a little more on each attempt, and so runs out at each point in turn.

use std::fs::{self, File};
use std::{env, iter};

use anyhow::{Context, Result, bail, ensure};
use oxccl_harness::api::{ResultCode, UniqueId};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::case::{Case, Needs, RankContext};
use crate::rank::{API, Comm, library_error};

pub fn cases() -> Vec<Case> {
    // Only the host back end, as a GPU runtime has needs of its own.
    let case = |name: &str, body| {
        Case::new(&format!("exhaustion::{name}"), 2, body)
            .needs(Needs::Host)
            .set("NCCL_BUFFSIZE", "262144")
            .set("MALLOC_ARENA_MAX", "1")
    };
    let cases = [
        case("descriptors_where_the_id_is_made", |cx| starve(cx, 0, Resource::Nofile)),
        case("descriptors_on_another_rank", |cx| starve(cx, 1, Resource::Nofile)),
        case("memory_where_the_id_is_made", |cx| starve(cx, 0, Resource::As)),
        case("memory_on_another_rank", |cx| starve(cx, 1, Resource::As)),
        case("file_size", |cx| starve(cx, 1, Resource::Fsize)),
    ];
    cases.into_iter().flat_map(Case::both_ways).collect()
}

fn starve(cx: &mut RankContext, victim: usize, resource: Resource) -> Result<()> {
    API.version()?;
    // By now the harness's own thread has started.
    cx.job.barrier()?;
    let shortage = (cx.rank == victim).then(|| Shortage::new(resource, cx.attempt)).transpose()?;
    // A rank that cannot even connect is a late rank to the other, which only a timeout ends.
    // SAFETY: only this thread reads the environment, in the library too.
    unsafe { env::set_var("OXCCL_TIMEOUT", "3") };
    let mut comm = None;
    let outcome = init_and_call(cx, &mut comm);
    shortage.map_or(Ok(()), Shortage::end)?;
    // SAFETY: as above.
    unsafe { env::remove_var("OXCCL_TIMEOUT") };
    if outcome.is_err() {
        comm.take().map_or(Ok(()), Comm::abort)?;
    }

    let failure = match outcome {
        Ok(()) => None,
        Err(error) => match library_error(&error) {
            Some((code, message)) => Some((code.0, message.to_owned())),
            None => return Err(error),
        },
    };
    let failures = cx.job.all_gather(&failure)?;
    comm.map_or(Ok(()), Comm::destroy)?;
    if failures.iter().all(Option::is_none) {
        ensure!(cx.attempt > 2, "the limit had no effect");
        return cx.note(format!("it ran out at {} limits", cx.attempt));
    }
    let words: &[_] = match resource {
        Resource::Nofile => &["descriptor", "open files"],
        Resource::Fsize => &["ulimit -f"],
        _ => &["memory"],
    };
    match &failures[victim] {
        Some((_, message)) if words.iter().any(|word| message.contains(word)) => {}
        other => bail!("the rank that ran out does not say of what: {other:?}"),
    }
    if let Some((code, message)) = failure {
        let codes = [ResultCode::SYSTEM_ERROR.0, ResultCode::REMOTE_ERROR.0];
        ensure!(codes.contains(&code), "the code {code} does not suit {message:?}");
        let names_victim = message.contains(&format!("rank {victim}"));
        let is_clear = names_victim || words.iter().any(|word| message.contains(word));
        ensure!(is_clear, "{message:?} names neither the cause nor rank {victim}");
    }
    cx.join_and_check().context("once the limit is lifted")?.destroy()?;
    cx.run_again()
}

/// Init and the first calls, which make the network's connections.
fn init_and_call(cx: &mut RankContext, comm: &mut Option<Comm>) -> Result<()> {
    let made = (cx.rank == 0).then(|| API.unique_id()).transpose();
    let own = made.as_ref().ok().and_then(|id| Some(id.as_ref()?.0.to_vec()));
    let shared = cx.job.all_gather(&own)?.swap_remove(0);
    made?;
    let Some(id) = shared else { return Ok(()) };
    let joined = Comm::join(UniqueId(id[..].try_into()?), cx.rank, cx.job.size())?;
    cx.workspace.check_traffic(*comm.insert(joined))
}

enum Shortage {
    SoftLimit(Resource, Rlimit),
    /// The library raises the soft limit on descriptors, and a hard one cannot be raised again. So
    /// these take up the room.
    Descriptors(Vec<File>),
}

impl Shortage {
    fn new(resource: Resource, attempt: usize) -> Result<Self> {
        let current = match resource {
            Resource::Nofile => {
                setrlimit(resource, Rlimit { current: Some(256), maximum: Some(256) })?;
                let mut files = Vec::from_iter(iter::from_fn(|| File::open("/dev/null").ok()));
                files.truncate(files.len() - attempt);
                return Ok(Self::Descriptors(files));
            }
            Resource::Fsize => (1 << (4 * attempt)) - 1,
            _ => address_space(attempt as u64)?,
        };
        let before = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(current), ..before })?;
        Ok(Self::SoftLimit(resource, before))
    }

    fn end(self) -> Result<()> {
        match self {
            Self::SoftLimit(resource, before) => setrlimit(resource, before)?,
            Self::Descriptors(files) => drop(files),
        }
        Ok(())
    }
}

fn address_space(attempt: u64) -> Result<u64> {
    // A Rust program ends when a small allocation fails. So the heap gets its room beforehand, and
    // what fails is what the library maps: links, tables and stacks.
    // SAFETY: the block is freed at once, and the other calls take no pointer.
    let page_bytes = unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
        libc::free(std::hint::black_box(libc::malloc(8 << 20)));
        libc::sysconf(libc::_SC_PAGESIZE) as u64
    };
    let statm = fs::read_to_string("/proc/self/statm")?;
    let pages: u64 = statm.split(' ').next().context("no size")?.parse()?;
    Ok(pages * page_bytes + attempt * (attempt + 1) * (64 << 10))
}
