//! The search on a made-up machine, whose true times are known.

use std::cell::RefCell;

use clap::{Args, Command, FromArgMatches};
use oxccl::tools::tune::TunedRange;

use super::*;
use crate::tune::ranges;

struct Model {
    default: TunedChoice,
    random: RefCell<fastrand::Rng>,
    /// How far off a time may be, as a part of it.
    noise: f64,
    /// All the calls' microseconds.
    spent: RefCell<f64>,
}

fn truth(bytes: usize, choice: TunedChoice, buffers: BufferKind) -> f64 {
    let can_hold = bytes <= usize::from(choice.channels) << 13;
    let form = match (buffers, choice.form) {
        (BufferKind::Plain, _) => DirectForm::Staged,
        (BufferKind::InPlace, DirectForm::OneStep) if !can_hold => DirectForm::TwoStep,
        (_, form) => form,
    };
    let trips = if choice.algorithm_name() == "one-shot" { 1.0 } else { 2.0 };
    let (latency, load) = match form {
        DirectForm::Staged if choice.is_ll => (2.0 * trips, 12.0 / trips),
        DirectForm::Staged => (6.0 * trips, 4.0 / trips),
        DirectForm::Chunked => (14.0, 1.0),
        DirectForm::OneStep => (4.0, 3.0),
        DirectForm::TwoStep => (6.0, 1.3),
    };
    let channels = f64::from(choice.channels);
    latency + 0.02 * channels + bytes as f64 * load / (2e4 * channels.min(16.0))
}

impl Stopwatch for Model {
    fn planned(&self, _: &Case, choice: Option<TunedChoice>) -> Result<TunedChoice> {
        Ok(choice.filter(|it| it.algorithm_name() != "RING").unwrap_or(self.default))
    }

    fn time(&self, case: &Case, run: Run, _: f64) -> Result<f64> {
        let time = truth(case.bytes, self.planned(case, run.choice)?, run.buffers);
        *self.spent.borrow_mut() += time;
        Ok(time * (1.0 + self.noise * (2.0 * self.random.borrow_mut().f64() - 1.0)))
    }

    fn spent(&self) -> f64 {
        0.0
    }

    fn verify(&self, _: &Case, _: Run) -> Result<()> {
        Ok(())
    }
}

/// Every point, and the microseconds that they took.
fn search(flags: &str, default: TunedChoice, (seed, noise): (u64, f64)) -> (Vec<Point>, f64) {
    let command = Scope::augment_args(Command::new("tune").no_binary_name(true));
    let flags = flags.split_whitespace().chain(["--collective", "all_reduce"]);
    let scope = Scope::from_arg_matches(&command.get_matches_from(flags)).unwrap();
    let machine = serde_json::json!({
        "device": "", "pci_id": "", "compute_units": 0, "cpu": "", "links": "", "direct": true,
        "ranks": 4, "ranks_a_gpu": 1, "channels": 32, "slot_bytes": 0,
    });
    let mut search =
        Search::new(&scope, Collective::AllReduce, &serde_json::from_value(machine).unwrap());
    let random = fastrand::Rng::with_seed(seed).into();
    let model = Model { default, random, noise, spent: 0.0.into() };
    let cases = scope.cases(4, true).unwrap();
    let points = cases.iter().map(|case| search.measure(&model, case).unwrap()).collect();
    (points, model.spent.into_inner())
}

fn ranges_of(points: &[Point]) -> Vec<TunedRange> {
    ranges::of(points, Collective::AllReduce, true).unwrap().ranges
}

fn all_choices() -> impl Iterator<Item = TunedChoice> {
    let staged =
        (1..=32).flat_map(TunedChoice::all_with).filter(|it| it.algorithm_name() != "RING");
    staged.flat_map(|it| DirectForm::ALL.map(|form| TunedChoice { form, ..it }))
}

#[test]
fn from_any_default_the_profile_comes_close_to_the_best_at_and_between_the_sizes() {
    for (seed, default) in (0..).zip(all_choices().step_by(37)) {
        let ranges = ranges_of(&search("", default, (seed, 0.01)).0);
        for (bytes, allowed) in
            (10..=28).flat_map(|it| [(1usize << it, 1.05), (11 << it >> 3, 1.1)])
        {
            let range = ranges.iter().find(|it| (it.from..=it.to).contains(&(bytes as u64)));
            // In place a time jumps where the sums stop fitting, which may be between two sizes.
            for &buffers in &BufferKind::ALL[..if bytes.is_power_of_two() { 3 } else { 2 }] {
                let time = |choice| truth(bytes, choice, buffers);
                let best = all_choices().map(time).fold(f64::MAX, f64::min);
                let got = time(range.map_or(default, |it| it.choice));
                assert!(
                    got <= allowed * best,
                    "from {default}, {bytes} {buffers}: {got} for {best}"
                );
            }
        }
    }
}

#[test]
fn a_default_that_is_the_best_is_kept_and_hopeless_candidates_are_dropped() {
    let is_best = |it: &TunedChoice| it.to_string() == "two-shot Simple 16 chunked";
    let best = all_choices().find(is_best).unwrap();
    let [(points, spent), (_, spent_on_all)] =
        ["-b 8M", "-b 8M --exhaustive"].map(|flags| search(flags, best, (0, 0.01)));
    assert!(points.iter().all(|point| point.choice.is_none()), "{points:?}");
    assert!(3.0 * spent < spent_on_all);
}

#[test]
fn near_sizes_leave_no_gap_and_a_lone_choice_reaches_twice_its_size() {
    let worst = all_choices().find(|it| it.to_string() == "two-shot LL 1 staged").unwrap();
    let ranges = ranges_of(&search("-b 64K -e 4M -f 64", worst, (0, 0.01)).0);
    let ends = Vec::from_iter(ranges.iter().map(|it| (it.from >> 10, it.to >> 10)));
    assert_eq!(ends, [(32, 128), (2048, 8192)]);
    let ranges = ranges_of(&search("-f 4", worst, (0, 0.01)).0);
    assert!(ranges.len() > 2 && ranges.is_sorted_by(|a, b| a.to + 1 == b.from), "{ranges:?}");
}

#[test]
fn noise_as_on_pcie_seldom_hides_the_best() {
    let worst = all_choices().find(|it| it.to_string() == "two-shot LL 1 staged").unwrap();
    let points = Vec::from_iter((0..20).flat_map(|seed| search("", worst, (seed, 0.08)).0));
    let misses = |point: &&Point| {
        BufferKind::ALL.into_iter().any(|buffers| {
            let time = |choice| truth(point.case.bytes, choice, buffers);
            time(point.choice.unwrap_or(worst))
                > 1.05 * all_choices().map(time).fold(f64::MAX, f64::min)
        })
    };
    let missed = points.iter().filter(misses).count();
    println!("{missed} of {}", points.len());
    assert!(missed <= points.len() / 50, "{missed} of {}", points.len());
}
