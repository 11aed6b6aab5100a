//! Rank 0's calls to the hosts. A host that fails or falls silent is lost, and the others go on.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use oxccl_harness::job::Job;
use serde::de::DeserializeOwned;

use super::agent::{Agent, Answer, Identity, Request};
use crate::doctor::matrix::Host;
use crate::doctor::options::DoctorOptions;
use crate::doctor::privacy::Mask;

/// For an answer to travel, and for a host to give up on its own worker first.
const MARGIN: Duration = Duration::from_secs(5);

/// By host.
pub type ByHost<T> = BTreeMap<usize, T>;

/// Groups the ranks into hosts, in the order of their lowest ranks, and masks what names them.
pub fn find(job: &Job, options: &DoctorOptions, mask: &mut Mask) -> Result<Vec<Host>> {
    let mut identities = BTreeMap::from([(0, Identity::own())]);
    while identities.len() < job.size() {
        let next = job.receive(options.patience())?;
        identities.extend([next.context("a rank joined, and then fell silent")?]);
    }
    let (mut hosts, mut known) = (Vec::<Host>::new(), HashMap::new());
    for (rank, Identity { key, name, home }) in identities {
        mask.add(&name, &home);
        let name = key.id.as_ref().map_or(name.clone(), |id| format!("{name}/{id}"));
        let index = *known.entry(key).or_insert_with(|| {
            hosts.push(Host { name: options.unmasked.then_some(name), ..Host::default() });
            hosts.len() - 1
        });
        hosts[index].ranks.push(rank);
    }
    Ok(hosts)
}

/// The answers of the hosts that are not lost. `own` acts for host 0.
pub fn ask<T: DeserializeOwned>(
    (job, own): (&Job, &mut Agent),
    hosts: &mut [Host],
    mut requests: ByHost<Request>,
    limit: Duration,
) -> Result<ByHost<T>> {
    requests.retain(|&host, _| hosts[host].lost.is_none());
    let (start, limit, mut awaited) = (Instant::now(), limit + MARGIN, HashMap::new());
    for (&host, request) in requests.range(1..) {
        job.send_to(hosts[host].ranks[0], request)?;
        awaited.insert(hosts[host].ranks[0], host);
    }
    let mut answers = ByHost::from_iter(requests.get(&0).map(|request| (0, own.answer(request))));
    while !awaited.is_empty() {
        let next = job.receive::<Answer>(limit.saturating_sub(start.elapsed()))?;
        let Some((rank, answer)) = next else { break };
        // A host that was lost may still answer an earlier request.
        answers.extend(awaited.remove(&rank).map(|host| (host, answer)));
    }
    let silent = format!("it gave no answer in {} s", limit.as_secs());
    answers.extend(awaited.into_values().map(|host| (host, Err(silent.clone()))));
    let decode = |(host, answer): (usize, Answer)| {
        let misfit = |error| format!("{error}; do all hosts have the same oxccl?");
        let value = answer.and_then(|json| serde_json::from_str(&json).map_err(misfit));
        value.map(|value| (host, value)).map_err(|cause| hosts[host].lost = Some(cause)).ok()
    };
    Ok(answers.into_iter().filter_map(decode).collect())
}
