//! Runs part of a test in a process with a clean environment.

use std::process::{Command, Stdio};
use std::{env, fs};

/// A process that runs part of the current test, in a folder that is also its home.
pub struct Child {
    pub home: tempfile::TempDir,
}

pub struct Output {
    pub pid: u32,
    pub stdout: String,
    pub stderr: String,
}

impl Child {
    /// In the child, this runs `body` and exits.
    pub fn new(body: fn()) -> Self {
        if env::var_os("SETTINGS_CHILD").is_some() {
            body();
            std::process::exit(0);
        }
        Self { home: tempfile::tempdir().unwrap() }
    }

    pub fn run(&self, variables: &[(&str, &str)]) -> Output {
        self.run_with_stdout(variables, Stdio::piped())
    }

    pub fn run_with_stdout(&self, variables: &[(&str, &str)], stdout: Stdio) -> Output {
        self.run_command(Command::new(env::current_exe().unwrap()), variables, stdout)
    }

    /// `wrapper` gets the child's command line as its last arguments.
    pub fn run_under(&self, wrapper: &[&str], variables: &[(&str, &str)]) -> Output {
        let mut command = Command::new(wrapper[0]);
        command.args(&wrapper[1..]).arg(env::current_exe().unwrap());
        self.run_command(command, variables, Stdio::piped())
    }

    fn run_command(&self, mut command: Command, variables: &[(&str, &str)], out: Stdio) -> Output {
        let child = command
            .args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--quiet"])
            .arg("--include-ignored")
            .current_dir(&self.home)
            .env_clear()
            .envs([
                ("SETTINGS_CHILD", "1"),
                ("OXCCL_BACKEND", "host"),
                ("NCCL_SOCKET_IFNAME", "lo"),
            ])
            .env("HOME", self.home.path())
            .envs(variables.iter().copied())
            .stdout(out)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let pid = child.id();
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
        assert!(output.status.success(), "{}\n{stdout}\n{stderr}", output.status);
        Output { pid, stdout: stdout.replacen("\nrunning 1 test\n", "", 1), stderr }
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.home.path().join(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: &str) {
        fs::write(self.home.path().join(name), content).unwrap();
    }
}
