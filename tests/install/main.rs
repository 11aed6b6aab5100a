//! `oxccl run` and `oxccl completions`, as cargo builds them. `run`, beside this, tests packages.

#![cfg(feature = "cli")]

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const OXCCL: &str = env!("CARGO_BIN_EXE_oxccl");
const OURS: &str = "23207\n";
const VENDORS: &str = "1\n";
const UNUSED: &str = "no process of";
/// As wheels are linked. It beats `LD_LIBRARY_PATH`.
const RPATH: &str = "-L. -Wl,--disable-new-dtags,-rpath,$PWD";

/// A folder in which shell commands build and run stand-ins for a framework's wheel.
struct Wheel(TempDir);

impl Wheel {
    fn new() -> Self {
        let wheel = Self(tempfile::tempdir().unwrap());
        wheel.prints(&format!("cc $SOURCES/framework.c -ldl {RPATH} -o opener"));
        wheel
    }

    fn shell(&self, line: &str) -> Command {
        let mut command = Command::new("bash");
        command.args(["-ec", line]).current_dir(&self.0).env("XDG_CACHE_HOME", self.0.path());
        command.env("SOURCES", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/install"));
        command.envs([("OXCCL", OXCCL), ("OXCCL_BACKEND", "host"), ("NCCL_SOCKET_IFNAME", "lo")]);
        command
    }

    fn output(&self, line: &str) -> Output {
        self.shell(line).output().unwrap()
    }

    /// The line must succeed, with nothing on stderr.
    fn prints(&self, line: &str) -> String {
        let output = self.output(line);
        assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn complaint(&self, line: &str) -> (Option<i32>, String) {
        let output = self.output(line);
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    }

    fn bundle(&self, name: &str) {
        self.prints(&format!("cc -shared -fPIC $SOURCES/vendor.c -Wl,-soname,{name} -o {name}"));
    }

    fn assert_redirected(&self, program: &str) {
        assert_eq!(self.prints(program), VENDORS, "{program}");
        assert_eq!(self.prints(&format!("$OXCCL run -- {program}")), OURS, "{program}");
    }

    /// Returns once the script has printed a line.
    fn start(&self, script: &str) -> Child {
        // A shell cannot trap a signal that it inherits as ignored, as under nohup.
        let line = format!("exec env --default-signal $OXCCL run -q -- bash -c '{script}'");
        let mut command = self.shell(&line);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        child
    }
}

#[test]
fn every_way_to_a_bundled_library_leads_to_ours() {
    let wheel = Wheel::new();
    for name in ["librccl.so", "librccl.so.1", "libnccl.so.2", "librccl-0123abcd.so.1.0.70100"] {
        wheel.bundle(name);
        wheel.prints(&format!("cc -DLINKED $SOURCES/framework.c {RPATH} -l:{name} -o linked"));
        wheel.assert_redirected("./linked");
        wheel.assert_redirected(&format!("./opener ./{name}"));
        wheel.assert_redirected(&format!("sh -c './opener $PWD/{name}; true'"));
        wheel.assert_redirected(&format!("env -u LD_LIBRARY_PATH ./opener {name}"));
    }
}

#[test]
fn a_program_needs_no_library_of_its_own_and_gets_one_copy_of_ours() {
    let line = "LD_DEBUG=files $OXCCL run ./opener librccl.so libnccl.so.2 /absent/librccl.so.1";
    let output = Wheel::new().output(line);
    assert_eq!(String::from_utf8_lossy(&output.stdout), OURS.repeat(3));
    let log = String::from_utf8_lossy(&output.stderr);
    let starts =
        log.lines().filter(|line| line.contains("calling init") && line.contains("ccl-so"));
    assert_eq!(starts.count(), 1, "{log}");
}

#[test]
fn plugins_are_left_alone() {
    let wheel = Wheel::new();
    for name in ["librccl-net.so", "libnccl-net-ofi.so", "librccl-anp.so", "librccl.sox"] {
        wheel.bundle(name);
        assert_eq!(wheel.prints(&format!("$OXCCL run -q -- ./opener ./{name}")), VENDORS, "{name}");
    }
}

#[test]
fn pytorch_still_gets_the_smi_library_that_rccl_brought_in() {
    let wheel = Wheel::new();
    wheel.prints(&format!(
        "library() {{ cc -shared -fPIC -Wl,--no-as-needed {RPATH} \"$@\"; }}
         library -xc - -o librocm_smi64.so <<<'int rsmi_init(void) {{ return 0; }}'
         library $SOURCES/vendor.c -lrocm_smi64 -o librccl.so
         library -xc - -lrccl -o libtorch_hip.so <<<'int rsmi_init(); int f() {{ return rsmi_init(); }}'"
    ));
    wheel.assert_redirected("./opener ./libtorch_hip.so");

    wheel.prints(&format!(
        "cc -shared -xc /dev/null -Wl,--no-as-needed {RPATH} -lrccl -o libtorch_hip.so
         rm librocm_smi64.so"
    ));
    assert_eq!(wheel.prints("$OXCCL run ./opener ./libtorch_hip.so librccl.so"), OURS.repeat(2));
}

#[test]
fn a_preloaded_allocator_has_room_for_its_thread_local_storage() {
    let wheel = Wheel::new();
    wheel.prints(
        "cc -shared -fPIC -ftls-model=initial-exec -xc - -o allocator.so \
         <<<'__thread char cache[8000]; char* f(void) { return cache; }'",
    );
    assert_eq!(wheel.prints("LD_PRELOAD=./allocator.so $OXCCL run ./opener librccl.so"), OURS);
}

#[test]
fn it_says_once_when_no_process_used_the_library() {
    let wheel = Wheel::new();
    for line in ["$OXCCL run true", "$OXCCL run -- $OXCCL run true"] {
        let (code, text) = wheel.complaint(line);
        assert_eq!((code, text.matches(UNUSED).count()), (Some(0), 1), "{line}: {text}");
    }
    assert_eq!(wheel.prints("$OXCCL run -- $OXCCL run ./opener librccl.so"), OURS);
    assert_eq!(wheel.prints("$OXCCL run --quiet true"), "");
}

#[test]
fn arguments_input_and_the_way_it_ended_pass_through() {
    let wheel = Wheel::new();
    assert_eq!(
        wheel.prints("$OXCCL run -q printf '%s|' --help -q '' -- 'a b'"),
        "--help|-q||--|a b|"
    );
    assert_eq!(wheel.prints("echo in | $OXCCL run -q cat"), "in\n");
    assert_eq!(wheel.complaint("$OXCCL run -q -- sh -c 'exit 42'").0, Some(42));
    let killed = wheel.output("exec $OXCCL run -q -- sh -c 'kill -TERM $$'");
    assert_eq!(killed.status.signal(), Some(libc::SIGTERM));
}

#[test]
fn signals_reach_the_program() {
    let wheel = Wheel::new();
    for signal in [Signal::TERM, Signal::HUP, Signal::USR1, Signal::USR2] {
        let number = signal.as_raw();
        let mut job =
            wheel.start(&format!("sleep 60 & trap \"kill $!; exit 7\" {number}; echo; wait"));
        kill_process(Pid::from_child(&job), signal).unwrap();
        assert_eq!(job.wait().unwrap().code(), Some(7), "{signal:?}");
    }
}

#[test]
fn killing_the_command_kills_the_program() {
    let wheel = Wheel::new();
    let mut job = wheel.start("echo; for i in {1..200}; do sleep 0.1; done; echo survived");
    job.kill().unwrap();
    let mut rest = String::new();
    job.stdout.take().unwrap().read_to_string(&mut rest).unwrap();
    job.wait().unwrap();
    assert_eq!(rest, "");
}

#[test]
fn what_cannot_run_is_named() {
    let wheel = Wheel::new();
    let cases = [
        ("$OXCCL run ./absent", 127, "cannot run ./absent"),
        ("touch plain; $OXCCL run ./plain", 126, "cannot run ./plain"),
        ("cp $OXCCL alone; ./alone run true", 1, "make install"),
        ("XDG_CACHE_HOME=$PWD/opener $OXCCL run true", 1, "set XDG_CACHE_HOME"),
        ("XDG_CACHE_HOME=$PWD/a:b $OXCCL run true", 1, "colon"),
    ];
    for (line, status, words) in cases {
        let (code, text) = wheel.complaint(line);
        assert!(code == Some(status) && text.contains(words), "{line}: {code:?}, {text}");
    }
}

#[test]
fn bash_completes_commands_and_their_flags() {
    let wheel = Wheel::new();
    fs::write(wheel.0.path().join("script"), wheel.prints("$OXCCL completions bash")).unwrap();
    let complete = |before: &str, word: &str| {
        wheel.prints(&format!(
            "set +e; . ./script; COMP_WORDS=({before} {word}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _oxccl oxccl {word} none; echo ${{COMPREPLY[*]}}"
        ))
    };
    assert_eq!(complete("oxccl", "do"), "doctor\n");
    assert_eq!(complete("oxccl run", "--qu"), "--quiet\n");
}
