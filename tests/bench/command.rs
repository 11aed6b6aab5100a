//! Runs the command on our library or on a stub, and reads what it prints.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;

use serde_json::Value;

pub const OXCCL: &str = env!("CARGO_BIN_EXE_oxccl");
/// Few calls, and a limit that turns a hang into a failure. A later flag overrides these.
pub const BRIEF: &str = "bench -n 2 -w 1 --repeats 1 -T 120";

pub static STUB: LazyLock<PathBuf> = LazyLock::new(|| build_stub("libbench_stub.so", &[]));

pub fn build_stub(name: &str, flags: &[&str]) -> PathBuf {
    let library = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/bench/stub_library.c");
    let mut cc = Command::new("cc");
    let built = cc.args(flags).args(["-shared", "-fPIC", source, "-o"]).arg(&library).status();
    assert!(built.expect("cc runs").success());
    library
}

/// A command that inherits no launcher's or library's variables.
pub fn clean(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME"));
    command.envs([("OXCCL_BACKEND", "host"), ("NCCL_SOCKET_IFNAME", "lo")]);
    command.env("OXCCL_RECORD_DIR", "none");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn bench(flags: &str) -> Command {
    let mut command = clean(OXCCL);
    command.args(BRIEF.split(' ')).args(flags.split_whitespace());
    command
}

pub fn stub(fault: &str, flags: &str) -> Command {
    let mut command = bench(flags);
    command.arg("--library").arg(&*STUB).env("STUB_FAULT", fault);
    command
}

pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Outcome {
    #[track_caller]
    pub fn passes(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn fails(self, code: i32, message: &str) -> Self {
        assert!(self.stderr.contains(message), "no '{message}' in:\n{}", self.stderr);
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect("stdout is JSON alone")
    }

    /// One field of every result of the first library, by JSON pointer.
    pub fn column(&self, field: &str) -> Vec<Value> {
        let rows = self.json()["runs"][0]["results"].as_array().unwrap().clone();
        rows.iter().map(|row| row.pointer(field).cloned().unwrap_or_default()).collect()
    }

    /// The words of each line that is not a comment.
    pub fn rows(&self) -> Vec<Vec<&str>> {
        let rows = self.stdout.lines().filter(|line| !line.starts_with('#'));
        rows.map(|line| line.split_whitespace().collect()).collect()
    }
}

pub fn run(mut command: Command) -> Outcome {
    command.output().unwrap().into()
}
