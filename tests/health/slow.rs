//! Jobs that crawl: who is named, and who is not.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::thread::sleep;
use std::time::Duration;
use std::{env, fs};

use serde_json::Value;

use crate::job::{Job, Layout, assert_says};
use crate::protocol::{Request, Training};
use crate::status::{command, status};

/// Tensor, data and pipeline ranks.
const SHAPES: [[usize; 3]; 7] =
    [[2, 2, 1], [2, 1, 2], [1, 2, 2], [2, 2, 2], [1, 4, 1], [2, 3, 1], [1, 2, 3]];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    LateRank,
    SlowLink,
}

#[derive(Debug)]
pub struct Scenario {
    training: Training,
    pub layout: Layout,
    /// In place of TCP, with the rank whose NIC has half the speed.
    slow_nic: Option<Option<usize>>,
}

/// Needs only `cc`, so that the executable also runs on a machine without the sources.
fn slow_nic_plugin() -> &'static Path {
    static PLUGIN: OnceLock<PathBuf> = OnceLock::new();
    PLUGIN.get_or_init(|| {
        let plugin = env::current_exe().unwrap().with_file_name("libnccl-net-slow.so");
        let draft = plugin.with_extension(std::process::id().to_string());
        let mut compile = Command::new("cc");
        compile.args(["-O2", "-shared", "-fPIC", "-xc", "-", "-o"]).arg(&draft);
        let mut compiler = compile.stdin(Stdio::piped()).spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(include_bytes!("../network/slow_nic.c")).unwrap();
        assert!(compiler.wait().unwrap().success());
        fs::rename(draft, &plugin).unwrap();
        plugin
    })
}

impl Scenario {
    pub fn new(seed: u64, fault: Fault) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let shape = SHAPES[random.usize(..SHAPES.len())];
        // A pure pipeline's ranks have no peers, so only an even job is one.
        let shape = if fault == Fault::None && seed % 10 == 9 { [1, 1, 2] } else { shape };
        let culprit = random.usize(..shape.iter().product::<usize>());
        let spans_hosts = fault == Fault::SlowLink || random.bool();
        let training = Training {
            seed,
            shape,
            steps: 100,
            compute_ms: 3.0 + 3.0 * random.f64(),
            jitter: 0.05 * random.f64(),
            last_stage: 1.0 + 0.4 * random.f64(),
            checkpoint_every: random.bool().then(|| random.usize(10..30)),
            slow_rank: (fault == Fault::LateRank).then_some(culprit),
            slowness: 1.1,
            has_optimizer: seed % 2 == 1,
            activations: if spans_hosts { 1 << 16 } else { 1 << 12 },
            gradients: 1 << random.usize(17..=18),
        };
        let layout = if spans_hosts { Layout::Hosts(shape[0]) } else { Layout::OneHost };
        let has_slow_nic = fault == Fault::SlowLink || (spans_hosts && random.bool());
        let slow_nic = has_slow_nic.then_some((fault == Fault::SlowLink).then_some(culprit));
        Self { training, layout, slow_nic }
    }

    /// Four ranks on two hosts, of which rank 3 takes 30% longer.
    pub fn with_a_late_rank() -> Self {
        let training = Scenario::new(0, Fault::None).training;
        let (shape, slow_rank, checkpoint_every) = ([2, 2, 1], Some(3), None);
        let training = Training { shape, slow_rank, slowness: 1.3, checkpoint_every, ..training };
        Self { training, layout: Layout::Hosts(2), slow_nic: None }
    }

    /// Returns once all steps are done. A slowdown is logged after `lasting` seconds.
    pub fn run(&self, lasting: &str) -> Job {
        let ranks = self.training.shape.iter().product();
        let mut job = Job::start_with(ranks, self.layout, |rank, command| {
            command.env("OXCCL_SLOW_WARNING", lasting);
            if let Some(slow) = self.slow_nic {
                command.env("NCCL_NET_PLUGIN", slow_nic_plugin()).env("NCCL_NET", "slow");
                command.env("SLOW_NIC_GBPS", if slow == Some(rank) { "0.1" } else { "0.2" });
            }
        });
        for (axis, name) in ["tensor", "data", "pipeline"].into_iter().enumerate() {
            job.all_succeed(|_| Request::Use(0));
            job.all_succeed(|rank| {
                let mut place = self.training.place(rank);
                let key = std::mem::take(&mut place[axis]);
                let color = place.iter().fold(0, |color, at| 16 * color + at);
                Request::SplitBy(color as i32, key as i32, name.into())
            });
        }
        job.all_succeed(|rank| Request::Train(rank, self.training.clone()));
        job
    }

    /// Whether the lines name the fault and nothing else.
    fn is_told_by(&self, job: &Job, lines: &[String]) -> bool {
        let names =
            |rank, line: &str| line.contains(&format!("job rank {rank}, pid {}", job.pid(rank)));
        match (self.training.slow_rank, self.slow_nic.flatten()) {
            (Some(rank), _) => {
                matches!(lines, [it] if it.starts_with("Slow rank") && names(rank, it))
            }
            (_, Some(rank)) => {
                let is_right = |it: &String| it.starts_with("Slow link") && names(rank, it);
                !lines.is_empty() && lines.iter().all(is_right)
            }
            (None, None) => lines.is_empty(),
        }
    }

    /// Asks one process, which need not share a subgroup with the culprit. An even job must also
    /// have logged nothing, though it logs whatever it finds at once.
    pub fn check(&self) -> Result<(), String> {
        let job = self.run("0.001");
        // Time for the last round, and for its verdict to spread.
        sleep(Duration::from_millis(700));
        let asked = self.training.seed as usize % job.ranks.len();
        let text = status(&[&"--pid", &job.pid(asked).to_string()])?;
        let mut lines =
            Vec::from_iter(text.lines().filter(|it| it.starts_with("Slow")).map(String::from));
        if self.is_told_by(&job, &[]) {
            lines.extend(job.warnings());
        }
        self.is_told_by(&job, &lines).then_some(()).ok_or(format!("{self:?} gave {lines:#?}"))
    }
}

#[test]
fn a_late_rank_is_named_on_another_host_and_logged_once() {
    let scenario = Scenario::with_a_late_rank();
    let job = scenario.run("0.5");
    let line = job.only_warning();
    assert!(scenario.is_told_by(&job, &[line]));
    let asked = format!("--pid={}", job.pid(0));
    let (code, json) = command(&[&"status", &"--json", &asked]);
    let slow = serde_json::from_str::<Value>(&json).unwrap()["slow"].take();
    assert_eq!((code, slow.as_array().unwrap().len()), (0, 1), "{slow}");
    let (who, excess) = (&slow[0]["who"], slow[0]["excess"].as_f64().unwrap());
    assert_eq!([&who["job_rank"], &who["pid"]], [3, job.pid(3)]);
    assert!((0.15..0.45).contains(&excess), "{slow}");
    assert!((0.02..0.3).contains(&slow[0]["share"].as_f64().unwrap()), "{slow}");
    assert_says(&status(&[&asked]).unwrap(), &["\nSlow rank: job rank 3", "% of the time"]);
}

#[test]
fn a_link_at_half_speed_is_named_and_no_rank_is() {
    let mut scenario = Scenario::new(1, Fault::SlowLink);
    (scenario.training.shape, scenario.layout) = ([1, 3, 1], Layout::Hosts(1));
    scenario.training.has_optimizer = false;
    scenario.slow_nic = Some(Some(1));
    // These fit in the receivers' slots, so a loaded machine does not make the sends wait.
    scenario.training.gradients = 1 << 16;
    scenario.check().unwrap();
}

#[test]
fn uneven_stages_and_checkpoints_accuse_nobody() {
    let mut scenario = Scenario::new(2, Fault::None);
    (scenario.layout, scenario.slow_nic) = (Layout::OneHost, None);
    let (shape, checkpoint_every) = ([2, 1, 2], Some(10));
    scenario.training = Training { shape, checkpoint_every, last_stage: 1.5, ..scenario.training };
    scenario.check().unwrap();
}

#[test]
fn stages_with_uneven_optimizer_steps_accuse_nobody() {
    let mut scenario = Scenario::new(9, Fault::None);
    (scenario.layout, scenario.slow_nic) = (Layout::OneHost, None);
    let (shape, has_optimizer, steps) = ([1, 1, 2], true, 60);
    scenario.training =
        Training { shape, has_optimizer, steps, last_stage: 1.5, ..scenario.training };
    scenario.check().unwrap();
}
