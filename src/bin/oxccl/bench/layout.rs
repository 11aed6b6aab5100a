//! How ranks are spread over processes and threads, and into groups that run side by side.

use std::collections::BTreeMap;
use std::env;

use anyhow::{Context, Result, bail, ensure};

use super::job_options::JobOptions;

const SPLIT_MASK: &str = "NCCL_TESTS_SPLIT_MASK";
const SPLIT: &str = "NCCL_TESTS_SPLIT";

/// Ranks are numbered process by process, and in a process thread by thread, as in nccl-tests.
#[derive(Debug)]
pub struct Layout {
    pub threads: usize,
    pub ranks_a_thread: usize,
    /// The processes of each group, which has a communicator of its own. All are equally large.
    groups: Vec<Vec<usize>>,
}

/// Where one rank of the job is in the groups.
pub struct GroupPlace {
    pub group: usize,
    /// Its rank in the group's communicator.
    pub rank: usize,
    /// The job's number for that communicator's rank 0.
    pub first: usize,
}

impl Layout {
    pub fn new(options: &JobOptions, processes: usize) -> Result<Self> {
        let color = read_split()?;
        let mut by_color = BTreeMap::<_, Vec<_>>::new();
        (0..processes)
            .for_each(|process| by_color.entry(color(process)).or_default().push(process));
        let groups = Vec::from_iter(by_color.into_values());
        if let Some(other) = groups.iter().find(|group| group.len() != groups[0].len()) {
            bail!(
                "the split gives groups of {} and of {} processes, which one table cannot show; \
                 choose {SPLIT_MASK} or {SPLIT} so that they are equal",
                groups[0].len(),
                other.len()
            );
        }
        let (threads, ranks_a_thread) = (options.nthreads as usize, options.ngpus as usize);
        Ok(Self { threads, ranks_a_thread, groups })
    }

    pub fn ranks_a_process(&self) -> usize {
        self.threads * self.ranks_a_thread
    }

    pub fn groups(&self) -> usize {
        self.groups.len()
    }

    pub fn ranks_a_group(&self) -> usize {
        self.groups[0].len() * self.ranks_a_process()
    }

    pub fn ranks(&self) -> usize {
        self.groups() * self.ranks_a_group()
    }

    pub fn place(&self, job_rank: usize) -> GroupPlace {
        let each = self.ranks_a_process();
        let find = |(group, processes): (usize, &Vec<usize>)| {
            let index = processes.binary_search(&(job_rank / each)).ok()?;
            let rank = index * each + job_rank % each;
            Some(GroupPlace { group, rank, first: processes[0] * each })
        };
        self.groups.iter().enumerate().find_map(find).expect("every process is in a group")
    }
}

/// Each process's colour, from its number. Processes of one colour form a group.
fn read_split() -> Result<Box<dyn Fn(usize) -> usize>> {
    let variable = |name| Some(env::var_os(name)?.to_string_lossy().trim().to_ascii_lowercase());
    let variable = |name| variable(name).filter(|text| !text.is_empty());
    if let Some(text) = variable(SPLIT_MASK) {
        // Hexadecimal even with no prefix.
        let mask = usize::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16);
        let mask =
            mask.ok().with_context(|| format!("{SPLIT_MASK} is '{text}'; use one like 0x7"))?;
        return Ok(Box::new(move |process| process & mask));
    }
    let Some(text) = variable(SPLIT) else { return Ok(Box::new(|_| 0)) };
    let malformed = || format!("{SPLIT} is '{text}'; use AND, OR, MOD or DIV and a number");
    let digit = text.find(|c: char| c.is_ascii_digit()).with_context(malformed)?;
    let (operation, number) = text.split_at(digit);
    let value = match number.as_bytes() {
        [b'0', b'x', ..] => usize::from_str_radix(&number[2..], 16),
        [b'0', b'b', ..] => usize::from_str_radix(&number[2..], 2),
        [b'0', ..] => usize::from_str_radix(number, 8),
        _ => number.parse(),
    };
    let value = value.ok().with_context(malformed)?;
    let (apply, divides): (fn(usize, usize) -> usize, _) = match operation.trim() {
        "and" | "&" => (|process, value| process & value, false),
        "or" | "|" => (|process, value| process | value, false),
        "mod" | "%" => (|process, value| process % value, true),
        "div" | "/" => (|process, value| process / value, true),
        _ => bail!(malformed()),
    };
    ensure!(value > 0 || !divides, "{SPLIT} is '{text}', which divides by zero");
    Ok(Box::new(move |process| apply(process, value)))
}
