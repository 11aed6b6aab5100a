//! The matrix, for people. However many hosts there are, a rail takes at most a screen.

use std::fmt::{Display, Formatter, Result};
use std::ops::Range;

use super::judge::{SLOW, usual_rate};
use super::problems::{MOST_NAMED, host, list, rate};
use super::results::{Matrix, Place, Rail, median};

const MOST_HOSTS_WITH_RATES: usize = 8;
/// With more hosts, a cell stands for several.
const MOST_CELLS: usize = 32;

/// From the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Mark {
    Itself,
    Passed,
    Untested,
    Slow,
    Failed,
}

impl Display for Matrix {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let size = self.hosts.len();
        let Some(transport) = self.transport.as_ref().filter(|_| size > 1) else {
            let why = if size == 1 { "the job has only this host" } else { "none was tested" };
            return writeln!(out, "\nPairs of hosts: {why}");
        };
        writeln!(out, "\nPairs of {size} hosts, over {transport}, in Gb/s")?;
        self.write_summary(out)?;
        self.write_joined_rails(out)?;
        for rail in self.rails.iter().filter(|it| it.gigabits.iter().flatten().any(Option::is_some))
        {
            let usual = usual_rate(self, rail).filter(|_| self.rates_judged);
            let grid = Grid { rail, slow: SLOW * usual.unwrap_or(0.0) };
            if size <= MOST_HOSTS_WITH_RATES {
                grid.write_rates(out)?;
            } else if grid.worst(0..size, 0..size) > Mark::Passed {
                grid.write_marks(out)?;
            }
        }
        self.write_hosts(out)
    }
}

impl Matrix {
    fn write_summary(&self, out: &mut Formatter) -> Result {
        let width = self.rails.iter().map(|rail| rail.name.len()).fold(4, usize::max);
        let mut row = |name: &str, [up, passed, failed, least, middle, most]: [String; 6]| {
            let counts = format!("{up:>8} {passed:>7} {failed:>7}");
            writeln!(out, "  {name:<width$}  {counts} {least:>8} {middle:>7} {most:>8}")
        };
        row(
            "Rail",
            ["ports up", "passed", "failed", "slowest", "median", "fastest"].map(From::from),
        )?;
        self.rails.iter().try_for_each(|rail| {
            let up = (0..self.hosts.len()).filter_map(|host| rail.usable(host)).count();
            let rates = || rail.gigabits.iter().flatten().flatten().copied().filter(|&it| it > 0.0);
            let counts = [up, rates().count() / 2, rail.failed_pairs().count()];
            let [up, passed, failed] = counts.map(|count| count.to_string());
            let figures = [rates().reduce(f64::min), median(rates()), rates().reduce(f64::max)];
            let [least, middle, most] = figures.map(|figure| figure.map_or("-".into(), rate));
            row(&rail.name, [up, passed, failed, least, middle, most])
        })
    }

    fn write_joined_rails(&self, out: &mut Formatter) -> Result {
        let works = |port: Place| self.rails[port.rail].best_rates(port.host)[0] > 0.0;
        let (mut joined, mut tested) = (Vec::new(), 0);
        for pair in (0..self.rails.len()).flat_map(|b| (0..b).map(move |a| [a, b])) {
            let Some(is_joined) = self.are_joined(pair, works) else { continue };
            joined.extend(is_joined.then(|| pair.map(|it| &*self.rails[it].name).join(" with ")));
            tested += 1;
        }
        match joined.len() {
            _ if tested == 0 => Ok(()),
            0 => writeln!(out, "  The rails are isolated from each other, which is no fault"),
            all if all == tested => writeln!(out, "  The rails are joined to each other"),
            _ => writeln!(out, "  Only some rails are joined: {}", list(joined)),
        }
    }

    /// All of a few, and else those that the problems name.
    fn write_hosts(&self, out: &mut Formatter) -> Result {
        let is_named = |&host: &usize| {
            let mut odd = self.faults.iter().flat_map(|fault| fault.hosts.iter().take(MOST_NAMED));
            let is_odd = odd.any(|&it| it == host) || self.hosts[host].lost.is_some();
            is_odd || self.hosts.len() <= MOST_HOSTS_WITH_RATES
        };
        let hint = if self.hosts[0].name.is_none() { "; --unmasked shows their names" } else { "" };
        writeln!(out, "\n  Hosts are numbered in the order of their ranks{hint}")?;
        (0..self.hosts.len()).filter(is_named).take(MOST_CELLS).try_for_each(|index| {
            writeln!(
                out,
                "    {} has rank {}",
                host(&self.hosts, index),
                self.hosts[index].ranks[0]
            )
        })
    }
}

struct Grid<'a> {
    rail: &'a Rail,
    slow: f64,
}

impl Grid<'_> {
    fn mark(&self, from: usize, to: usize) -> Mark {
        match self.rail.gigabits[from][to] {
            None if from == to => Mark::Itself,
            None => Mark::Untested,
            Some(0.0) => Mark::Failed,
            Some(rate) if rate < self.slow => Mark::Slow,
            Some(_) => Mark::Passed,
        }
    }

    fn worst(&self, from: Range<usize>, to: Range<usize>) -> Mark {
        let marks = from.flat_map(|from| to.clone().map(move |to| self.mark(from, to)));
        marks.fold(Mark::Itself, Mark::max)
    }

    fn write_rates(&self, out: &mut Formatter) -> Result {
        let hosts = 0..self.rail.ports.len();
        writeln!(out, "\n  Rail {}, from the row's host to the column's", self.rail.name)?;
        let mut row = |head: String, cells: Vec<String>| {
            let cells: String = cells.iter().map(|cell| format!("{cell:>8}")).collect();
            writeln!(out, "{}", format!("  {head:>4}{cells}").trim_end())
        };
        row(String::new(), hosts.clone().map(|host| format!("{host} ")).collect())?;
        for from in hosts.clone() {
            let figure = |to: usize| rate(self.rail.gigabits[from][to].unwrap_or(0.0));
            let cell = |to| match self.mark(from, to) {
                Mark::Itself => String::new(),
                Mark::Passed => figure(to) + " ",
                Mark::Untested => "- ".into(),
                Mark::Slow => figure(to) + "*",
                Mark::Failed => "FAILED ".into(),
            };
            row(from.to_string(), hosts.clone().map(cell).collect())?;
        }
        let has_slow = hosts.clone().any(|a| hosts.clone().any(|b| self.mark(a, b) == Mark::Slow));
        if has_slow { writeln!(out, "    * under {} Gb/s", rate(self.slow)) } else { Ok(()) }
    }

    fn write_marks(&self, out: &mut Formatter) -> Result {
        let (size, name, slow) = (self.rail.ports.len(), &self.rail.name, rate(self.slow));
        let step = size.div_ceil(MOST_CELLS);
        let blocks = Vec::from_iter((0..size).step_by(step).map(|it| it..size.min(it + step)));
        let unit =
            if step == 1 { String::new() } else { format!("; the worst of {step} by {step}") };
        let slow = if self.slow > 0.0 { format!(", * under {slow} Gb/s") } else { String::new() };
        writeln!(out, "\n  Rail {name}: . passed{slow}, X failed, - not tested{unit}")?;
        let heads = blocks.iter().step_by(4).map(|block| format!("{:<8}", block.start));
        writeln!(out, "  {:4} {}", "", heads.collect::<String>().trim_end())?;
        blocks.iter().try_for_each(|from| {
            let cell = |to: &Range<usize>| self.worst(from.clone(), to.clone()) as usize;
            let cells = blocks.iter().map(|to| ["  ", ". ", "- ", "* ", "X "][cell(to)]);
            writeln!(out, "  {:>4} {}", from.start, cells.collect::<String>().trim_end())
        })
    }
}
