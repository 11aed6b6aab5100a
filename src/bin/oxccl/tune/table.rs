//! What a run prints. As in `oxccl bench`, every line but a row starts with `#`.

use std::io::{Result, Write};
use std::time::Duration;

use serde_json::{Value, json};

use super::options::{TuneOptions, usual_cases, usual_largest};
use super::results::{BufferKind, Comparison, Point, Setup, Trial, geometric_mean};
use super::search::REACH;

pub fn write(
    out: &mut impl Write,
    options: &TuneOptions,
    setup: &Setup,
    points: &[Point],
) -> Result<()> {
    let Setup { machine, device_name, .. } = setup;
    writeln!(out, "# oxccl tune {}", env!("CARGO_PKG_VERSION"))?;
    writeln!(
        out,
        "# {} ranks on {device_name}, linked by {}; channels: {}",
        machine.ranks, machine.links, machine.channels
    )?;
    writeln!(out, "# Times: microseconds for one call on floats, on the slowest rank")?;
    writeln!(out, "# Choices: algorithm, protocol, channels, and the form on registered buffers")?;
    let [before, after] = if options.scope.check { ["now", "best"] } else { ["default", "tuned"] };
    let mut collectives = Vec::new();
    for case in points.iter().map(|point| point.case) {
        collectives.extend((!collectives.contains(&case.collective)).then_some(case.collective));
    }
    for collective in collectives {
        writeln!(out, "#\n# {collective}")?;
        writeln!(
            out,
            "# {:>10} {:<10} {before:>9} {after:>9} {:>6}  {before:<27} {after}",
            "bytes", "buffers", "gain"
        )?;
        for point in points.iter().filter(|point| point.case.collective == collective) {
            write_point(out, point, options.verbose)?;
        }
    }
    writeln!(out, "#")?;
    for kind in BufferKind::ALL {
        let gain = |point: &Point| {
            let found = point.comparisons.iter().find(|it| it.before.buffers == kind)?;
            Some((found.gain(), point.case))
        };
        let gains = points.iter().filter_map(gain);
        let Some((most, case)) = gains.clone().max_by(|a, b| a.0.total_cmp(&b.0)) else { continue };
        writeln!(
            out,
            "# Gain on {kind} buffers: {:.2}x in the geometric mean; {most:.2}x for {} of {} bytes",
            geometric_mean(gains.map(|it| it.0)),
            case.collective,
            case.bytes
        )?;
    }
    Ok(())
}

fn write_point(out: &mut impl Write, point: &Point, is_verbose: bool) -> Result<()> {
    for it @ Comparison { before, after } in &point.comparisons {
        let chosen = if after.choice == before.choice {
            "the same".into()
        } else {
            after.choice.to_string()
        };
        writeln!(
            out,
            "{:>12} {:<10} {:>9.2} {:>9.2} {:>6.2}  {:<27} {chosen}",
            point.case.bytes,
            before.buffers.to_string(),
            before.time_us,
            after.time_us,
            it.gain(),
            before.choice
        )?;
    }
    if !is_verbose {
        return Ok(());
    }
    // A line for each way to run, with its time on each count of channels.
    let name = |it: &Trial| match it.buffers {
        BufferKind::Plain => {
            format!("{} {}", it.choice.algorithm_name(), it.choice.protocol_name())
        }
        BufferKind::Registered => format!("direct {}", it.choice.form.name()),
        BufferKind::InPlace => format!("in-place {}", it.choice.form.name()),
    };
    let mut trials = point.trials.clone();
    trials.sort_by_key(|it| (it.buffers as u8, name(it), it.choice.channels));
    for alike in trials.chunk_by(|a, b| name(a) == name(b)) {
        let times = alike.iter().map(|it| format!("  {}: {:.2}", it.choice.channels, it.time_us));
        writeln!(out, "#{:12}{:<17}{}", "", name(&alike[0]), String::from_iter(times))?;
    }
    Ok(())
}

/// `busy` is the part of `whole` that the points took.
pub fn write_time(
    out: &mut impl Write,
    setup: &Setup,
    points: &[Point],
    (whole, busy): (Duration, Duration),
) -> Result<()> {
    let (done, all, usual) = (points.len(), setup.cases.len(), usual_cases(setup.is_gpu));
    write!(out, "# Time: {:.1} s for {done} sizes", whole.as_secs_f64())?;
    // The largest sizes take the longest, so a run without them says little.
    let has_largest = points.iter().any(|it| it.case.bytes * REACH > usual_largest(setup.is_gpu));
    if done < usual && done == all && has_largest {
        let estimate = whole + busy.mul_f64((usual - done) as f64 / done as f64);
        write!(out, "; at this rate the usual {usual} would take {} s", estimate.as_secs())?;
    }
    writeln!(out)?;
    match setup.cases.get(done) {
        Some(case) => writeln!(
            out,
            "# Not measured: {} sizes from {} bytes on; they need a longer --time-limit",
            all - done,
            case.bytes
        ),
        None => Ok(()),
    }
}

/// docs/tune.md describes it.
pub fn json(setup: &Setup, points: &[Point]) -> Value {
    let trial = |&Trial { buffers, choice, time_us }: &Trial| {
        json!({
            "buffers": buffers.to_string(),
            "algorithm": choice.algorithm_name(),
            "protocol": choice.protocol_name(),
            "channels": choice.channels,
            "registered": choice.form.name(),
            "time_us": time_us,
        })
    };
    let point = |Point { case, comparisons, trials, .. }: &Point| {
        json!({
            "collective": case.collective,
            "bytes": case.bytes,
            "before": Vec::from_iter(comparisons.iter().map(|it| trial(&it.before))),
            "after": Vec::from_iter(comparisons.iter().map(|it| trial(&it.after))),
            "candidates": Vec::from_iter(trials.iter().map(trial)),
        })
    };
    json!({
        "format": "oxccl-tune",
        "format_version": 1,
        "machine": setup.machine,
        "complete": points.len() == setup.cases.len(),
        "results": Vec::from_iter(points.iter().map(point)),
    })
}
