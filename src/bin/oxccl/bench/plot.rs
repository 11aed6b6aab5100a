//! Draws a run as an SVG: for each sweep, every library's time and bus bandwidth by size.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::case::Case;
use super::results::{Document, Measurement, Row, Run};

const WIDTH: u32 = 1000;
const HEADING_HEIGHT: u32 = 56;
const SWEEP_HEIGHT: u32 = 340;
const FONT: &str = "sans-serif";
/// They differ in lightness too, for readers who do not see the hues.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 90, 160), RGBColor(230, 130, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];
/// More labels than this would run into each other.
const MOST_LABELS: usize = 10;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// One library's out-of-place results for calls that differ in size alone, by the size's logarithm.
struct Curve<'a> {
    name: String,
    points: Vec<(f64, &'a Measurement)>,
}

pub fn draw(document: &Document) -> Result<String> {
    let mut sweeps = Vec::new();
    for row in document.runs.iter().flat_map(drawable_rows) {
        if !sweeps.contains(&sizeless(row)) {
            sweeps.push(sizeless(row));
        }
    }
    let mut svg = String::new();
    {
        let height = HEADING_HEIGHT + SWEEP_HEIGHT * sweeps.len() as u32;
        let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        page.fill(&WHITE)?;
        draw_heading(&page, document)?;
        for (index, sweep) in (0..).zip(&sweeps) {
            let top = HEADING_HEIGHT + SWEEP_HEIGHT * index;
            let area = page.clone().shrink((0, top), (WIDTH, SWEEP_HEIGHT));
            let curves: Vec<_> = document.runs.iter().map(|run| Curve::new(run, sweep)).collect();
            let title = format!("{} of {}{}", sweep.collective, sweep.data_type, sweep.details());
            draw_sweep(&area.titled(&title, (FONT, 20))?, &curves)?;
        }
        page.present()?;
    }
    Ok(svg)
}

/// A logarithmic axis has no place for zero.
fn drawable_rows(run: &Run) -> impl Iterator<Item = &Row> {
    run.results.iter().filter(|row| row.case.bytes > 0 && row.out_of_place.time_us > 0.0)
}

fn sizeless(row: &Row) -> Case {
    Case { bytes: 0, count: 0, ..row.case }
}

impl<'a> Curve<'a> {
    fn new(run: &'a Run, sweep: &Case) -> Self {
        let rows = drawable_rows(run).filter(|row| sizeless(row) == *sweep);
        let mut points: Vec<_> =
            rows.map(|row| ((row.case.bytes as f64).log2(), &row.out_of_place)).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let file = run.setup.library.rsplit('/').next().unwrap_or_default();
        let mut name = match run.setup.path {
            None => "oxccl".to_owned(),
            Some(_) => format!("{file} {}", run.setup.version),
        };
        if run.wrong() > 0 {
            name += ", WITH WRONG RESULTS";
        }
        Self { name, points }
    }
}

fn draw_heading(page: &Area, document: &Document) -> Result<()> {
    let devices = document.runs.first().map_or(&[][..], |run| &run.setup.devices);
    let mut places: Vec<_> = devices.iter().map(|device| (&device.host, device.index)).collect();
    places.sort();
    places.dedup();
    let model = devices.first().map_or("no device", |device| &device.name);
    let launch = if document.method.graph_launches > 0 { "graph replay" } else { "eager calls" };
    let setup = format!("{} ranks on {} × {model}; {launch}", document.ranks, places.len());
    let caveat = match (&document.error, places.len()) {
        (Some(_), _) => "The run failed before its end.",
        (None, 1) => "One device measures kernels and protocols, and no interconnect.",
        _ => "",
    };
    for (line, top) in [(&*setup, 8), (caveat, 30)] {
        page.draw_text(line, &(FONT, 18).into(), (16, top))?;
    }
    Ok(())
}

fn draw_sweep(area: &Area, curves: &[Curve]) -> Result<()> {
    let time = |measurement: &Measurement| measurement.time_us;
    let bandwidth = |measurement: &Measurement| measurement.busbw_gb_s;
    let (fastest, slowest) = extremes(curves, |point| time(point.1));
    let (_, widest) = extremes(curves, |point| bandwidth(point.1));
    let (left, right) = area.split_horizontally(WIDTH / 2);
    let times = (fastest / 2.5..slowest * 1.5).log_scale();
    draw_chart(&left, curves, ("µs a call", times, time), &speed_ups(curves))?;
    let bandwidths = 0.0..(widest * 1.1).max(0.1);
    draw_chart(&right, curves, ("bus bandwidth, GB/s", bandwidths, bandwidth), &[])
}

fn extremes(curves: &[Curve], value: impl Fn(&(f64, &Measurement)) -> f64) -> (f64, f64) {
    let values = curves.iter().flat_map(|curve| &curve.points).map(value);
    values.fold((f64::INFINITY, 0.0), |(low, high), value| (low.min(value), high.max(value)))
}

/// How many times faster the first library is than the second, to go under the lower point.
fn speed_ups(curves: &[Curve]) -> Vec<((f64, f64), String)> {
    let [first, second, ..] = curves else { return Vec::new() };
    let compare = |&(size, a): &(f64, &Measurement)| {
        let b = second.points.iter().find(|point| point.0 == size)?.1;
        Some(((size, a.time_us.min(b.time_us)), format!("{:.2}×", b.time_us / a.time_us)))
    };
    let step = first.points.len().div_ceil(MOST_LABELS).max(1);
    first.points.iter().step_by(step).filter_map(compare).collect()
}

fn draw_chart<Axis>(
    area: &Area,
    curves: &[Curve],
    (unit, axis, value): (&str, Axis, fn(&Measurement) -> f64),
    labels: &[((f64, f64), String)],
) -> Result<()>
where
    Axis: AsRangedCoord<Value = f64>,
    Axis::CoordDescType: ValueFormatter<f64>,
{
    let (smallest, largest) = extremes(curves, |point| point.0);
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .x_label_area_size(24)
        .y_label_area_size(60)
        .build_cartesian_2d(smallest - 1.0..largest + 1.0, axis)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.12))
        .label_style((FONT, 14))
        .x_labels(8)
        .x_label_formatter(&|&logarithm| size_name(logarithm))
        .y_label_formatter(&|&value| format!("{}", value as f32))
        .y_desc(unit)
        .draw()?;
    for (curve, &colour) in curves.iter().zip(COLOURS.iter().cycle()) {
        let points = curve.points.iter().map(|&(size, measurement)| (size, value(measurement)));
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(points, style).point_size(3))?
            .label(&curve.name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let under = (FONT, 14).into_font().color(&COLOURS[0]).pos(Pos::new(HPos::Center, VPos::Top));
    chart.draw_series(labels.iter().map(|(point, label)| {
        EmptyElement::at(*point) + Text::new(label.clone(), (4, 10), under.clone())
    }))?;
    let corner = SeriesLabelPosition::UpperLeft;
    Ok(chart.configure_series_labels().position(corner).label_font((FONT, 15)).draw()?)
}

/// Only whole powers of two get a name.
fn size_name(logarithm: f64) -> String {
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"].get(logarithm as usize / 10);
    match unit.filter(|_| logarithm >= 0.0 && logarithm.fract() == 0.0) {
        Some(unit) => format!("{} {unit}", 1 << (logarithm as u32 % 10)),
        None => String::new(),
    }
}
