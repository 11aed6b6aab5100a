//! A job of rank processes, and what they print.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use oxccl_harness::launcher::Launcher;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::protocol::{MARK, Op, Reply, Request};

pub const INTERNAL: i32 = 3;
pub const INVALID_USAGE: i32 = 5;
pub const REMOTE: i32 = 6;

/// The contract's two seconds, and as much again for a loaded machine.
pub const PROMPTLY: Duration = Duration::from_secs(4);
/// For what has no deadline.
const EVENTUALLY: Duration = Duration::from_secs(40);
/// Long enough for a rank to be waiting in the call that it was told to make.
pub const SETTLE: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    OneHost,
    /// With this many ranks on each.
    Hosts(usize),
}

impl Layout {
    pub const BOTH: [Self; 2] = [Self::OneHost, Self::Hosts(1)];
}

/// The pipes to one rank's process.
struct Pipes {
    requests: PipeWriter,
    replies: Receiver<Reply>,
}

pub struct Job {
    /// First, so that the ranks are gone before their pipes close and their folder is removed.
    launcher: Launcher,
    layout: Layout,
    folder: TempDir,
    pipes: Vec<Pipes>,
    /// Those that `all` means.
    pub ranks: Vec<usize>,
    /// When the test last did something to the job.
    acted_at: Instant,
}

impl Job {
    pub fn start(ranks: usize, layout: Layout, variables: &[(&str, &str)]) -> Self {
        Self::start_with(ranks, layout, |_, command| _ = command.envs(variables.iter().copied()))
    }

    pub fn start_with(ranks: usize, layout: Layout, adjust: impl Fn(usize, &mut Command)) -> Self {
        let (folder, acted_at) = (TempDir::new().unwrap(), Instant::now());
        let (launcher, ranks) = (Launcher::default(), Vec::from_iter(0..ranks));
        let mut job = Self { launcher, layout, folder, pipes: Vec::new(), ranks, acted_at };
        (0..job.ranks.len()).for_each(|rank| job.spawn(rank, |command| adjust(rank, command)));
        job.join();
        job
    }

    fn spawn(&mut self, rank: usize, adjust: impl FnOnce(&mut Command)) {
        let [(stdin, requests), (output, stdout)] = [(); 2].map(|()| io::pipe().unwrap());
        let (records, log) = (self.records(), File::create(self.log_path(rank)).unwrap());
        let configure = |command: &mut Command| {
            command
                .args(["--exact", "a_healthy_job_is_silent_and_leaves_no_record", "--nocapture"])
                .env("NCCL_SOCKET_IFNAME", "lo")
                .env("NCCL_IB_DISABLE", "1")
                .env("OXCCL_RECORD_DIR", records)
                .env_remove("NCCL_DEBUG")
                .stdin(stdin)
                .stdout(stdout)
                .stderr(log);
            if let Layout::Hosts(each) = self.layout {
                command.env("NCCL_HOSTID", format!("host{}", rank / each));
            }
            adjust(command);
        };
        self.launcher.spawn(rank, configure).unwrap();
        let (sender, replies) = mpsc::channel();
        thread::spawn(move || {
            let lines = BufReader::new(output).lines().map_while(Result::ok);
            let replies = lines.filter_map(|line| Some(line.strip_prefix(MARK)?.to_owned()));
            replies.for_each(|reply| _ = sender.send(serde_json::from_str(&reply).unwrap()));
        });
        self.pipes.push(Pipes { requests, replies });
    }

    /// Gives the ranks a new communicator.
    pub fn join(&mut self) {
        self.request(0, Request::MakeId);
        let (id, ranks) = (self.succeeds(0).id, self.ranks.len());
        self.all_succeed(|rank| Request::Join(id.clone(), rank, ranks));
    }

    pub fn records(&self) -> PathBuf {
        self.folder.path().join("records")
    }

    /// Waits for the first, since a loaded machine may take longer to write it than the rank waits.
    pub fn record_files(&self) -> Vec<PathBuf> {
        let list = |folder| fs::read_dir(folder).into_iter().flatten().map(|it| it.unwrap().path());
        for _ in 0..100 {
            let files = list(self.records()).flat_map(list);
            let files = Vec::from_iter(files.filter(|it| it.extension().unwrap() == "json"));
            if !files.is_empty() {
                return files;
            }
            thread::sleep(Duration::from_millis(50));
        }
        panic!("there is no record")
    }

    fn log_path(&self, rank: usize) -> PathBuf {
        self.folder.path().join(format!("stderr-{rank}"))
    }

    pub fn pid(&self, rank: usize) -> u32 {
        self.launcher.pid(rank).unwrap()
    }

    /// As messages name the rank.
    pub fn name(&self, rank: usize) -> String {
        self.name_as(rank, rank)
    }

    /// The same in a later communicator, where its rank is `number`.
    pub fn name_as(&self, rank: usize, number: usize) -> String {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let id = match self.layout {
            Layout::OneHost => String::new(),
            Layout::Hosts(each) => format!("/host{}", rank / each),
        };
        format!("rank {number} (job rank {rank}, pid {} on {host}{id})", self.pid(rank))
    }

    pub fn request(&mut self, rank: usize, request: Request) {
        let line = serde_json::to_string(&request).unwrap() + "\n";
        self.pipes[rank].requests.write_all(line.as_bytes()).unwrap();
        self.acted_at = Instant::now();
    }

    pub fn request_all(&mut self, request: impl Fn(usize) -> Request) {
        self.ranks.clone().into_iter().for_each(|rank| self.request(rank, request(rank)));
    }

    pub fn signal(&mut self, rank: usize, signal: Signal) {
        self.launcher.signal(rank, signal).unwrap();
        self.acted_at = Instant::now();
    }

    /// From now on, `all` leaves the rank out.
    pub fn exclude(&mut self, rank: usize) {
        self.ranks.retain(|&other| other != rank);
    }

    pub fn kill(&mut self, rank: usize) {
        self.exclude(rank);
        self.signal(rank, Signal::KILL);
    }

    #[track_caller]
    pub fn reply(&self, rank: usize, within: Duration) -> Reply {
        let left = within.saturating_sub(self.acted_at.elapsed());
        match self.pipes[rank].replies.recv_timeout(left) {
            Ok(reply) => reply,
            Err(why) => panic!("rank {rank} gave no reply in {within:?}: {why}"),
        }
    }

    #[track_caller]
    pub fn succeeds(&self, rank: usize) -> Reply {
        let reply = self.reply(rank, EVENTUALLY);
        assert_eq!(reply.code, 0, "rank {rank}: {}", reply.message);
        reply
    }

    #[track_caller]
    pub fn all_succeed(&mut self, request: impl Fn(usize) -> Request) {
        self.request_all(request);
        self.all_finish();
    }

    #[track_caller]
    pub fn all_finish(&self) {
        for &rank in &self.ranks {
            self.succeeds(rank);
        }
    }

    /// One checked collective.
    #[track_caller]
    pub fn check_all_reduce(&mut self) {
        self.all_succeed(|_| Request::run(Op::Sum(100)));
    }

    /// The rank's call fails promptly, and the rank prints that once.
    #[track_caller]
    pub fn fails(&self, rank: usize, code: i32, words: &[&str]) -> String {
        self.check_failure(rank, self.reply(rank, PROMPTLY), code, words)
    }

    /// The same for a call that may have completed before the rank could know better.
    #[track_caller]
    pub fn fails_eventually(&mut self, rank: usize, code: i32, words: &[&str]) {
        let (acted_at, reply) = (self.acted_at, self.reply(rank, PROMPTLY));
        if reply.code == 0 {
            self.request(rank, Request::AwaitError);
            self.acted_at = acted_at;
            self.fails(rank, code, words);
        } else {
            self.check_failure(rank, reply, code, words);
        }
    }

    #[track_caller]
    fn check_failure(&self, rank: usize, reply: Reply, code: i32, words: &[&str]) -> String {
        assert_eq!(reply.code, code, "rank {rank}: {}", reply.message);
        assert_says(&reply.message, words);
        let printed =
            self.warnings_of(rank).into_iter().filter(|line| line.contains(&reply.message));
        assert_eq!(printed.count(), 1, "rank {rank} must print {:?} once", reply.message);
        reply.message
    }

    #[track_caller]
    pub fn all_fail(&self, code: i32, words: &[&str]) {
        for &rank in &self.ranks {
            self.fails(rank, code, words);
        }
    }

    pub fn warnings_of(&self, rank: usize) -> Vec<String> {
        let log = fs::read_to_string(self.log_path(rank)).unwrap();
        let warnings = log.lines().filter_map(|line| Some(line.split_once("NCCL WARN ")?.1));
        // What init says of the machine is not about the ranks.
        let is_about_ranks = |line: &&str| {
            ["rank ", "communicator ", "nccl", "cannot write", "Slow "]
                .iter()
                .any(|s| line.starts_with(s))
                && !line.contains("share")
        };
        warnings.filter(is_about_ranks).map(String::from).collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        (0..self.pipes.len()).flat_map(|rank| self.warnings_of(rank)).collect()
    }

    /// Waits for the job's first warning, and checks that no other follows it.
    #[track_caller]
    pub fn only_warning(&self) -> String {
        while self.warnings().is_empty() {
            assert!(self.acted_at.elapsed() < EVENTUALLY / 3, "no rank warned");
            thread::sleep(Duration::from_millis(20));
        }
        // Ranks far from the cause speak last, two seconds after the others.
        thread::sleep(Duration::from_millis(2600));
        let mut warnings = self.warnings();
        assert_eq!(warnings.len(), 1, "{warnings:#?}");
        warnings.remove(0)
    }

    #[track_caller]
    pub fn exit_code(&mut self, rank: usize) -> Option<i32> {
        let left = PROMPTLY.saturating_sub(self.acted_at.elapsed());
        let Some(status) = self.launcher.wait_for(rank, left).unwrap() else {
            panic!("rank {rank} did not exit")
        };
        status.code()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for rank in 0..self.pipes.len() {
            let log = fs::read_to_string(self.log_path(rank)).unwrap_or_default();
            log.lines().filter(|line| !line.is_empty()).for_each(|line| {
                println!("{:?}, rank {rank}: {line}", self.layout);
            });
        }
    }
}

#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in: {text}");
    }
}
