//! Checks a workload's output, bit for bit, against the reference model.

use oxccl_harness::Result;
use oxccl_harness::reference::Call;
use serde::{Deserialize, Serialize};

use super::pattern::PERIOD;
use super::workload::{Place, Workload, Workloads};

/// How many periods are downloaded at once.
const PERIODS_A_READ: usize = 32;

/// What one rank found.
#[derive(Default, Serialize, Deserialize)]
pub struct CheckResult {
    pub wrong: u64,
    /// A description of the first wrong element.
    pub first: Option<String>,
}

/// One part of an output: `count` elements that repeat `period`.
struct Part<'a> {
    place: Place<'a>,
    first_index: usize,
    count: usize,
    period: Vec<u8>,
}

/// Runs the calls of one iteration, the way they were timed, once for each check. By rank.
pub fn verify(all: &Workloads) -> Result<Vec<CheckResult>> {
    let (ranks, method) = (all.ranks, all.method);
    // Calls that share a slot would overwrite each other.
    let calls = all.slots.min(method.agg_iters as usize);
    let enqueue = || all.enqueue(0..1, calls);
    let graphs = (method.graph_launches > 0).then(|| ranks.capture(&enqueue)).transpose()?;

    let mut results = Vec::from_iter(all.each.iter().map(|_| CheckResult::default()));
    // Timing used phase 0. Each call here gets another, so that stale data cannot pass.
    let mut phases = (1..PERIOD).cycle();
    for _ in 0..method.checks {
        let mut parts = Vec::new();
        for (slot, phase) in (0..calls).zip(&mut phases) {
            for (index, work) in all.each.iter().enumerate() {
                work.comm.select()?;
                for part in expected_parts(work, slot, phase) {
                    // The complement differs in every element, so one that is not written counts.
                    let poison: Vec<_> = part.period.iter().map(|byte| !byte).collect();
                    let bytes = part.count * work.case.data_type.size();
                    part.place.tile(&poison, bytes, &work.comm.stream)?;
                    parts.push((index, part));
                }
                work.write_input(slot, phase)?;
            }
        }
        all.settle()?;
        graphs.as_deref().map_or_else(enqueue, |graphs| ranks.replay(graphs))?;
        ranks.wait()?;
        for (index, part) in &parts {
            all.each[*index].comm.select()?;
            compare(&all.each[*index], part, &mut results[*index])?;
        }
    }
    Ok(results)
}

/// The output is as periodic as the inputs, so the model computes one period of each part.
fn expected_parts<'a>(work: &'a Workload, slot: usize, phase: usize) -> Vec<Part<'a>> {
    let (rank, count, width) = (work.comm.rank, work.case.count, work.case.data_type.size());
    if count == 0 {
        return Vec::new();
    }
    let short = count.min(PERIOD);
    let Some(model) = work.case.model(rank, work.comm.ranks) else {
        return expected_uneven_parts(work, slot, phase);
    };
    let model = Call { count: short, ..model };
    let periods = model.output(rank, |source, range| {
        work.pattern.input(source, phase + range.start / short * count, short)
    });
    let output = work.places(slot).1;
    let part = |(part, period): (usize, &[u8])| Part {
        place: Place { offset: output.offset + part * count * width, ..output },
        first_index: part * count,
        count,
        period: period.to_vec(),
    };
    periods.unwrap_or_default().chunks(short * width).enumerate().map(part).collect()
}

fn expected_uneven_parts<'a>(work: &'a Workload, slot: usize, phase: usize) -> Vec<Part<'a>> {
    let (rank, ranks, output) = (work.comm.rank, work.comm.ranks, work.places(slot).1);
    let received = work.case.uneven_parts(rank, ranks, false);
    let part = |source: usize| {
        let (count, first_index) = (received.counts[source], received.offsets[source]);
        let sent_from = work.case.uneven_parts(source, ranks, true).offsets[rank];
        let offset = output.offset + first_index * work.case.data_type.size();
        let period = work.pattern.input(source, phase + sent_from, count);
        Part { place: Place { offset, ..output }, first_index, count, period }
    };
    (0..ranks).filter(|&source| received.counts[source] > 0).map(part).collect()
}

fn compare(work: &Workload, part: &Part, result: &mut CheckResult) -> Result<()> {
    let data_type = work.case.data_type;
    let (width, period) = (data_type.size(), &part.period);
    let total = part.count * width;
    let mut window = vec![0; total.min(period.len() * PERIODS_A_READ)];
    for start in (0..total).step_by(window.len()) {
        window.truncate(total - start);
        part.place.buffer.download(part.place.offset + start, &mut window, &work.comm.stream)?;
        for (repeat, actual) in window.chunks(period.len()).enumerate() {
            if period.starts_with(actual) {
                continue;
            }
            for index in 0..actual.len() / width {
                let (got, wanted) = (data_type.load(actual, index), data_type.load(period, index));
                if got == wanted {
                    continue;
                }
                result.wrong += 1;
                result.first.get_or_insert_with(|| {
                    let index = part.first_index + (start + repeat * period.len()) / width + index;
                    let found = match got == !wanted & data_type.mask() {
                        true => "was not written".to_owned(),
                        false => format!("is {} ({got:#x})", data_type.value_of(got)),
                    };
                    let value = data_type.value_of(wanted);
                    format!("element {index} {found}, but should be {value} ({wanted:#x})")
                });
            }
        }
    }
    Ok(())
}
