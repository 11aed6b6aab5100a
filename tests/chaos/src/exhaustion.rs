//! One rank is allowed a little more on each attempt, and so runs out at each point in turn.

use std::env;
use std::fs::{self, File};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, bail, ensure};
use oxccl_harness::api::{ResultCode, UniqueId};
use rustix::process::{Resource, getrlimit};

use crate::crew::{Case, Member, Needs};
use crate::leaks::limit;
use crate::rank::{API, Comm, refusal};

pub fn cases() -> Vec<Case> {
    // Only the host back end, as a GPU runtime has needs of its own.
    let case = |name: &str, body| {
        Case::new(&format!("exhaustion::{name}"), 2, body)
            .needs(Needs::Host)
            .set("NCCL_BUFFSIZE", "262144")
            .set("MALLOC_ARENA_MAX", "1")
    };
    let cases = [
        case("descriptors_where_the_id_is_made", |member| starve(member, 0, Resource::Nofile)),
        case("descriptors_on_another_rank", |member| starve(member, 1, Resource::Nofile)),
        case("memory_where_the_id_is_made", |member| starve(member, 0, Resource::As)),
        case("memory_on_another_rank", |member| starve(member, 1, Resource::As)),
    ];
    cases.into_iter().flat_map(Case::both_ways).collect()
}

fn starve(member: &mut Member, victim: usize, resource: Resource) -> Result<()> {
    API.version()?;
    // By now the harness's own thread has started.
    member.job.barrier()?;
    let before = getrlimit(resource).current;
    if member.rank == victim {
        limit(resource, Some(allowance(resource, member.attempt as u64)?))?;
    }
    // A rank that cannot even call out is a late rank to the other, which only a timeout ends.
    // SAFETY: only this thread reads the environment, in the library too.
    unsafe { env::set_var("OXCCL_TIMEOUT", "3") };
    let mut comm = None;
    let outcome = live(member, &mut comm);
    limit(resource, before)?;
    // SAFETY: as above.
    unsafe { env::remove_var("OXCCL_TIMEOUT") };
    if outcome.is_err() {
        comm.take().map_or(Ok(()), Comm::abort)?;
    }

    let failure = match outcome {
        Ok(()) => None,
        Err(error) => match refusal(&error) {
            Some((code, message)) => Some((code.0, message.to_owned())),
            None => return Err(error),
        },
    };
    let failures = member.job.all_gather(&failure)?;
    comm.map_or(Ok(()), Comm::destroy)?;
    if failures.iter().all(Option::is_none) {
        ensure!(member.attempt > 2, "the limit had no effect");
        return member.note(format!("it ran out at {} limits", member.attempt));
    }
    let words: &[_] = match resource {
        Resource::Nofile => &["descriptor", "open files"],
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
    member.proven().context("once the limit is lifted")?.destroy()?;
    member.run_again()
}

/// Init and the first calls, which make the network's connections.
fn live(member: &mut Member, comm: &mut Option<Comm>) -> Result<()> {
    let made = (member.rank == 0).then(|| API.unique_id()).transpose();
    let own = made.as_ref().ok().and_then(|id| Some(id.as_ref()?.0.to_vec()));
    let shared = member.job.all_gather(&own)?.swap_remove(0);
    made?;
    let Some(id) = shared else { return Ok(()) };
    let joined = Comm::join(UniqueId(id[..].try_into()?), member.rank, member.job.size())?;
    member.station.prove(*comm.insert(joined))
}

fn allowance(resource: Resource, attempt: u64) -> Result<u64> {
    if resource == Resource::Nofile {
        return Ok(File::open("/dev/null")?.as_raw_fd() as u64 + attempt);
    }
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
