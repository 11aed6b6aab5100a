//! Checks a workload's output, bit for bit, against the reference model.

use oxccl_harness::Result;
use oxccl_harness::reference::Call;
use oxccl_harness::runtime::CaptureMode;
use serde::{Deserialize, Serialize};

use super::pattern::PERIOD;
use super::workload::{Place, Workload};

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
    period: Vec<u8>,
}

/// Runs the calls of one iteration, the way they were timed, once for each check.
pub fn verify(work: &Workload) -> Result<CheckResult> {
    let (comm, method) = (work.comm, work.method);
    // Calls that share a slot would overwrite each other.
    let calls = work.slots(method.agg_iters as usize);
    let part_bytes = work.case.count * work.case.data_type.size();
    let graph = (method.graph_launches > 0)
        .then(|| comm.stream.capture(CaptureMode::ThreadLocal, || work.enqueue(1, calls)))
        .transpose()?;

    let mut result = CheckResult::default();
    // Timing used phase 0. Each call here gets another, so that stale data cannot pass.
    let mut phases = (1..PERIOD).cycle();
    for _ in 0..method.checks {
        let mut parts = Vec::new();
        for (slot, phase) in (0..calls).zip(&mut phases) {
            for part in expected_parts(work, slot, phase) {
                // The complement differs in every element, so one that is not written counts.
                let poison: Vec<_> = part.period.iter().map(|byte| !byte).collect();
                part.place.tile(&poison, part_bytes, &comm.stream)?;
                parts.push(part);
            }
            work.write_input(slot, phase)?;
        }
        match &graph {
            Some(graph) => graph.launch(&comm.stream)?,
            None => work.enqueue(1, calls)?,
        }
        comm.wait()?;
        for part in &parts {
            compare(work, part, &mut result)?;
        }
    }
    Ok(result)
}

/// The output is as periodic as the inputs, so the model computes one period of each part.
fn expected_parts<'a>(work: &'a Workload, slot: usize, phase: usize) -> Vec<Part<'a>> {
    let (rank, count, width) = (work.comm.rank, work.case.count, work.case.data_type.size());
    if count == 0 {
        return Vec::new();
    }
    let short = count.min(PERIOD);
    let model = Call { count: short, ..work.case.model(rank, work.comm.ranks) };
    let periods = model.output(rank, |source, range| {
        work.pattern.input(source, phase + range.start / short * count, short)
    });
    let output = work.places(slot).1;
    let part = |(part, period): (usize, &[u8])| Part {
        place: Place { offset: output.offset + part * count * width, ..output },
        first_index: part * count,
        period: period.to_vec(),
    };
    periods.unwrap_or_default().chunks(short * width).enumerate().map(part).collect()
}

fn compare(work: &Workload, part: &Part, result: &mut CheckResult) -> Result<()> {
    let data_type = work.case.data_type;
    let (width, period) = (data_type.size(), &part.period);
    let total = work.case.count * width;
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
