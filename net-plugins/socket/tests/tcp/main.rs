//! The transport through its traits. Each test has a process of its own, since many count
//! descriptors, fork or change limits, and each layout has network namespaces of its own.

use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Trial};

type Test = (&'static str, fn());

macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub const TESTS: &[crate::Test] = &[$((stringify!($name), $name)),*];
    };
}

mod fixture;
mod layouts;
mod messages;
mod openings;
mod process;

const UNSHARE: [&str; 4] = ["unshare", "--user", "--map-root-user", "--net"];
const SLOW: &str = "a_link_that_is_down_for_a_minute_resumes";

fn run(words: &[&str]) -> Result<(), String> {
    let output = Command::new(words[0]).args(&words[1..]).output().map_err(|e| e.to_string())?;
    let said = || format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    output.status.success().then_some(()).ok_or_else(said)
}

fn main() -> ExitCode {
    let local = [messages::TESTS, openings::TESTS, process::TESTS].concat();
    let words: Vec<_> = std::env::args().collect();
    if let [_, flag, wanted] = &words[..]
        && flag == "--alone"
    {
        // SAFETY: it only sets a timer, which ends a test that hangs.
        unsafe { libc::alarm(if wanted == SLOW { 300 } else { 90 }) };
        local.iter().chain(layouts::TESTS).find(|(name, _)| name == wanted).unwrap().1();
        return ExitCode::SUCCESS;
    }
    let trial = |name: &'static str, wrapper: &'static [&str]| {
        Trial::test(name, move || {
            let program = std::env::current_exe()?;
            Ok(run(&[wrapper, &[program.to_str().unwrap(), "--alone", name]].concat())?)
        })
    };
    let probe = run(&[&UNSHARE[..], &["ip", "link", "add", "type", "veth"]].concat());
    if let Err(why) = &probe {
        eprintln!("skipping the layouts, as network namespaces cannot be made: {why}");
    }
    let layouts = layouts::TESTS
        .iter()
        .map(|&(name, _)| trial(name, &UNSHARE).with_ignored_flag(probe.is_err() || name == SLOW));
    let trials = local.iter().map(|(name, _)| trial(name, &[])).chain(layouts).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
