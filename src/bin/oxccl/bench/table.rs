//! The table of one library's results. It has nccl-tests' columns, and every other line starts
//! with `#`, so that the same scripts can read both.

use std::io::{Result, Write};

use super::case::Case;
use super::collective::Collective;
use super::footprint::Footprint;
use super::options::{Average, Blocking, Method, Registration};
use super::results::{Document, Measurement, Row, Run, Setup};

pub const ABSENT: &str = "N/A";

pub fn write_method(out: &mut impl Write, document: &Document) -> Result<()> {
    let Method { iters, agg_iters, warmup_iters, repeats, checks, unalign, .. } = document.method;
    let Document { ranks, launcher, method, .. } = document;
    let launch = match method.graph_launches {
        0 => "eager".to_owned(),
        launches => format!("graph replays: {launches}"),
    };
    let whose = match method.average {
        Average::Rank0 => "on rank 0",
        Average::Mean => "averaged over the ranks",
        Average::Min => "on the fastest rank",
        Average::Max => "on the slowest rank",
    };
    let buffers = if method.fixed_buffers { "fixed" } else { "rotating" };
    let registered_by = match method.local_register {
        Registration::None => None,
        Registration::Local => Some("ncclCommRegister"),
        Registration::Symmetric => Some("ncclCommWindowRegister"),
    };
    writeln!(out, "# oxccl bench {}, ranks: {ranks} ({launcher})", env!("CARGO_PKG_VERSION"))?;
    if let Some(hosts) = document.simulated_hosts {
        writeln!(out, "# Hosts: {hosts}, by NCCL_HOSTID")?;
    }
    let Document { nthreads, ngpus, groups, .. } = *document;
    if nthreads * ngpus > 1 {
        writeln!(out, "# Each process: {nthreads} x {ngpus} ranks (threads x ranks a thread)")?;
    }
    if groups > 1 {
        let each = ranks / groups;
        writeln!(
            out,
            "# Groups: {groups} of {each} ranks, side by side; a bandwidth is one group's"
        )?;
    }
    writeln!(out, "# Loop: {iters} x {agg_iters} calls, {launch}, warm-up: {warmup_iters}")?;
    match method.blocking {
        Blocking::None => {}
        Blocking::Barrier => writeln!(out, "# After each iteration: a wait and a barrier")?,
        Blocking::Wait => writeln!(out, "# After each iteration: a wait")?,
        Blocking::UntimedBarrier => {
            writeln!(out, "# After each iteration: a wait, and a barrier that is not timed")?;
        }
    }
    writeln!(out, "# Time: one call, {whose}; the median of {repeats} loops")?;
    writeln!(out, "# Data: random, {buffers} buffers, unalign: {unalign}, checks: {checks}")?;
    if let Some(call) = registered_by {
        writeln!(out, "# Buffers: from ncclMemAlloc, registered by {call}")?;
    }
    document.environment.iter().try_for_each(|(name, value)| {
        writeln!(out, "# Environment: {name}={}", value.escape_debug())
    })
}

pub fn write_setup(out: &mut impl Write, setup: &Setup) -> Result<()> {
    let Setup { library, version, backend, init_ms, .. } = setup;
    writeln!(out, "#\n# Library: {}, version {version}", setup.path.as_ref().unwrap_or(library))?;
    writeln!(out, "# Back end: {backend}; init and first call: {init_ms:.0} ms")?;
    let Footprint { resident_bytes, descriptors, threads, .. } =
        Footprint::largest(&setup.init_costs);
    let mebibytes = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    let on_gpu = setup.init_gpu_bytes.map(|bytes| format!("{} on the GPU, ", mebibytes(bytes)));
    writeln!(
        out,
        "# Most that a rank took for it: {}{} resident, {descriptors} descriptors, {threads} threads",
        on_gpu.unwrap_or_default(),
        mebibytes(resident_bytes)
    )?;
    if let Some(split_ms) = setup.split_ms {
        writeln!(out, "# Split and first call: {split_ms:.1} ms")?;
    }
    let has_groups = setup.devices.iter().any(|device| device.group > 0);
    setup.devices.iter().try_for_each(|device| {
        let group = if has_groups { format!(" in group {}", device.group) } else { String::new() };
        let (rank, host, index, name) = (device.rank, &device.host, device.index, &device.name);
        writeln!(out, "#   rank {rank:>2}{group} on {host}, device {index}: {name}")
    })
}

pub fn write_heading(out: &mut impl Write, collective: Collective) -> Result<()> {
    let names = measurement_columns(["time", "algbw", "busbw", "#wrong"]);
    let units = measurement_columns(["(us)", "(GB/s)", "(GB/s)", ""]);
    write_titles(out, collective, &names, &units)
}

/// The lines above a table, given the names and units of one of its two halves.
pub fn write_titles(
    out: &mut impl Write,
    collective: Collective,
    names: &str,
    units: &str,
) -> Result<()> {
    let case_names = case_columns(["size", "count", "type", "redop", "root"]);
    let case_units = case_columns(["(B)", "(elements)", "", "", ""]);
    let (left, half) = (case_names.len() - 2, names.len());
    let lines = [
        format!("# {collective:left$}{:^half$}{:^half$}", "out-of-place", "in-place"),
        format!("#{}{names}{names}", &case_names[1..]),
        format!("#{}{units}{units}", &case_units[1..]),
    ];
    writeln!(out, "#")?;
    lines.iter().try_for_each(|line| writeln!(out, "{}", line.trim_end()))
}

pub fn write_row(out: &mut impl Write, row: &Row) -> Result<()> {
    let (apart, in_place) =
        (measurement(Some(&row.out_of_place)), measurement(row.in_place.as_ref()));
    writeln!(out, "{}{apart}{in_place}", case(&row.case))
}

pub fn write_footer(out: &mut impl Write, run: &Run) -> Result<()> {
    let checked = run.measurements().any(|measurement| measurement.wrong.is_some());
    let result = match run.wrong() {
        _ if !checked => ABSENT.to_owned(),
        0 => "0 OK".to_owned(),
        wrong => format!("{wrong} FAILED"),
    };
    let total: f64 = run.measurements().map(|measurement| measurement.busbw_gb_s).sum();
    writeln!(out, "# Out of bounds values : {result}")?;
    writeln!(out, "# Avg bus bandwidth    : {:.4}", total / run.measurements().count() as f64)
}

/// The columns that say which case a row is.
pub fn case(case: &Case) -> String {
    case_columns([
        &case.bytes.to_string(),
        &case.count.to_string(),
        case.data_type.name(),
        &case.operation.map_or("none".into(), |operation| operation.to_string()),
        &case.root.map_or("-1".into(), |root| root.to_string()),
    ])
}

/// A time with two decimals where they fit the column.
pub fn time(micros: f64) -> String {
    format!("{micros:.*}", if micros < 1e4 { 2 } else { 0 })
}

fn measurement(measurement: Option<&Measurement>) -> String {
    let Some(measurement) = measurement else { return measurement_columns([ABSENT; 4]) };
    measurement_columns([
        &time(measurement.time_us),
        &format!("{:.2}", measurement.algbw_gb_s),
        &format!("{:.2}", measurement.busbw_gb_s),
        &measurement.wrong.map_or(ABSENT.into(), |wrong| wrong.to_string()),
    ])
}

fn case_columns([size, count, data_type, operation, root]: [&str; 5]) -> String {
    format!("{size:>12} {count:>11} {data_type:>8} {operation:>6} {root:>4}")
}

fn measurement_columns([time, algbw, busbw, wrong]: [&str; 4]) -> String {
    format!("  {time:>7} {algbw:>7} {busbw:>7} {wrong:>6}")
}
