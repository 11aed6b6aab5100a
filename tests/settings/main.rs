//! Settings and logging as a program sees them through the C ABI.
//!
//! Both belong to the process, so each test runs its calls in a child with a clean environment.

mod child;
mod jobs;
mod snapshots;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::{env, fs, ptr};

use oxccl as _;
use tracing::span;

use self::child::{Child, Output};

const INVALID_ARGUMENT: c_int = 4;
const BANNER: &str = "NCCL version 2.32.7+oxccl (oxccl ";

unsafe extern "C" {
    safe fn ncclGetUniqueId(id: &mut [u64; 16]) -> c_int;
    safe fn ncclResetDebugInit();
    fn ncclCommInitAll(comms: *mut *mut c_void, count: c_int, devices: *const c_int) -> c_int;
    fn ncclCommDestroy(comm: *mut c_void) -> c_int;
    fn ncclSetEncryption(config: *const c_void) -> c_int;
    fn ncclGetLastError(comm: *mut c_void) -> *const c_char;
    static environ: *const *const c_char;
}

/// Creates and destroys a communicator of two ranks.
fn init() {
    let mut comms = [ptr::null_mut(); 2];
    // SAFETY: there is room for two handles, and each is destroyed once.
    unsafe {
        assert_eq!(ncclCommInitAll(comms.as_mut_ptr(), 2, ptr::null()), 0);
        assert_eq!(comms.map(|comm| ncclCommDestroy(comm)), [0, 0]);
    }
}

fn set(name: &str, value: &str) {
    // SAFETY: the child's only other threads are the idle main one and the library's.
    unsafe { env::set_var(name, value) };
}

/// Makes the library read its settings, and name `variable` on stderr.
fn provoke_notice(variable: &str) {
    set(variable, "1");
    assert_eq!(ncclGetUniqueId(&mut [0; 16]), 0);
}

fn host() -> String {
    rustix::system::uname().nodename().to_str().unwrap().split('.').next().unwrap().into()
}

/// Whether `text` starts as `pattern` does, where `#` is a number and `*` a run of non-colons.
fn starts_like(text: &str, pattern: &str) -> bool {
    let step = |rest: &str, symbol| match symbol {
        '#' => rest.find(|c: char| !c.is_ascii_digit()).filter(|&length| length > 0),
        '*' => rest.find(':'),
        _ => rest.starts_with(symbol).then_some(1),
    };
    pattern.chars().try_fold(text, |rest, symbol| Some(&rest[step(rest, symbol)?..])).is_some()
}

#[test]
fn nothing_is_printed_by_default_and_one_line_at_version() {
    let child = Child::new(|| (0..2).for_each(|_| init()));
    let output = child.run(&[("NCCL_VERSION", "2.27.7")]);
    assert_eq!((&*output.stdout, &*output.stderr), ("", ""));

    let (version, path) = (env!("CARGO_PKG_VERSION"), env::current_exe().unwrap());
    let expected = format!("{BANNER}{version} at {}, host back end)\n", path.display());
    assert_eq!(child.run(&[("NCCL_DEBUG", "version")]).stdout, expected);
}

#[test]
fn each_info_line_is_one_write_in_nccls_format() {
    let child = Child::new(init);
    let (ours, theirs) = UnixDatagram::pair().unwrap();
    let reader = ours.try_clone().unwrap();
    let writes = std::thread::spawn(move || {
        let mut buffer = [0; 4096];
        let receive = || {
            let length = reader.recv(&mut buffer).ok().filter(|&length| length > 0)?;
            Some(String::from_utf8_lossy(&buffer[..length]).into_owned())
        };
        std::iter::from_fn(receive).collect::<Vec<_>>()
    });
    let pid = child.run_with_stdout(&[("NCCL_DEBUG", "INFO")], OwnedFd::from(theirs).into()).pid;
    ours.shutdown(std::net::Shutdown::Read).unwrap();

    let mut lines = writes.join().unwrap();
    lines.retain(|line| !line.trim().is_empty() && !line.contains("running 1 test"));
    assert_eq!(lines.iter().filter(|line| line.contains(BANNER)).count(), 1);
    assert!(lines.len() > 1);
    for line in lines {
        assert!(starts_like(&line, &format!("{}:{pid}:# [#] NCCL INFO ", host())), "{line}");
        assert_eq!(line.find('\n'), Some(line.len() - 1), "{line}");
    }
}

#[test]
fn subsystems_filter_info_lines_but_not_the_banner() {
    let child = Child::new(init);
    for (subsystems, has_env_lines) in [("", true), ("env", true), ("^ENV", false), ("REG", false)]
    {
        let stdout = child.run(&[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", subsystems)]).stdout;
        assert_eq!(stdout.contains("NCCL_DEBUG set by environment to INFO"), has_env_lines);
        assert!(stdout.contains(BANNER), "{stdout}");
    }
}

#[test]
fn a_bad_value_fails_the_call_until_it_is_fixed_and_is_printed_once() {
    const MESSAGE: &str = "NCCL_BUFFSIZE=4M (set by environment) is not valid; allowed: an integer";
    let child = Child::new(|| {
        set("NCCL_BUFFSIZE", "4M");
        assert_eq!(ncclGetUniqueId(&mut [0; 16]), INVALID_ARGUMENT);
        // SAFETY: NULL is allowed, and the text lasts until the next failure.
        let last_error = unsafe { CStr::from_ptr(ncclGetLastError(ptr::null_mut())) };
        assert!(last_error.to_str().unwrap().contains(MESSAGE));
        set("NCCL_BUFFSIZE", "0x400000");
        init();
    });
    for (level, file) in [("", ""), ("WARN", ""), ("WARN", "/dev/stderr"), ("WARN", "log")] {
        let Output { pid, stdout, stderr } =
            child.run(&[("NCCL_DEBUG", level), ("NCCL_DEBUG_FILE", file)]);
        let format = format!("\n[#-#-# #:#:#] {}:{pid}:# [0] *:# NCCL WARN ", host());
        assert!(starts_like(&stderr, &format), "{stderr}");
        assert_eq!([stdout, stderr].map(|text| text.matches(MESSAGE).count()), [0, 1]);
    }
    assert_eq!(child.read("log").matches(MESSAGE).count(), 1);
}

#[test]
fn a_refusal_is_printed_only_on_request() {
    let child = Child::new(|| {
        init();
        // SAFETY: the call refuses without looking at its argument.
        unsafe { ncclSetEncryption(ptr::null()) };
    });
    for (level, count) in [("VERSION", 0), ("WARN", 1)] {
        let Output { stdout, stderr, .. } = child.run(&[("NCCL_DEBUG", level)]);
        assert_eq!((stdout.matches("NCCL WARN ncclSetEncryption").count(), &*stderr), (count, ""));
    }
}

#[test]
fn warnings_carry_the_local_time() {
    let child = Child::new(|| provoke_notice("NCCL_NTHREADS"));
    let day = |zone| child.run(&[("TZ", zone)]).stderr[.."\n[2000-01-01".len()].to_owned();
    // More than a day apart, so the dates differ at any hour.
    assert!(day("AAA+12") < day("BBB-14"));
}

#[test]
fn odd_and_unused_variables_are_each_named_once() {
    let child = Child::new(|| {
        (0..2).for_each(|_| init());
        provoke_notice("OXCCL_BAKEND");
    });
    let variables = [("NCCL_DEBUG", "loud"), ("NCCL_PXN_C2C", "1"), ("NCCL_PROTO", "LL128")];
    let stderr = child.run(&variables).stderr;
    for said in
        ["NCCL_DEBUG=loud", "NCCL_PXN_C2C", "NCCL_PROTO=LL128", "did you mean OXCCL_BACKEND"]
    {
        assert_eq!(stderr.matches(said).count(), 1, "{said} in {stderr}");
    }
}

#[test]
fn the_environment_overrides_the_files_and_is_left_as_it_was() {
    let child = Child::new(|| {
        let before: Vec<_> = env::vars_os().collect();
        init();
        assert_eq!(env::vars_os().collect::<Vec<_>>(), before);
    });
    child.write(".nccl.conf", "\u{feff}export nccl_debug = \"info\"\r\nNCCL_MAX_CTAS=1\r\n");
    child.write("job.conf", "NCCL_DEBUG=INFO\nNCCL_MAX_CTAS=2\n");
    for (variable, said) in [
        (("NCCL_CONF_FILE", ""), "/.nccl.conf:2 to 1"),
        (("NCCL_CONF_FILE", "job.conf"), "NCCL_MAX_CTAS set by job.conf:2 to 2"),
        (("NCCL_MAX_CTAS", "3"), "NCCL_MAX_CTAS set by environment to 3"),
    ] {
        let stdout = child.run(&[variable]).stdout;
        assert!(stdout.contains(said), "{stdout}");
    }
}

#[test]
fn a_debug_file_is_truncated_only_when_first_opened() {
    let child = Child::new(|| {
        for (file, variable) in
            [("a", "NCCL_FIRST"), ("b.%h.%p.%%", "NCCL_MID"), ("a", "NCCL_LAST")]
        {
            set("NCCL_DEBUG_FILE", file);
            provoke_notice(variable);
        }
    });
    child.write("a", "stale");
    let output = child.run(&[("NCCL_DEBUG", "INFO")]);
    let said = ["stale", "NCCL_FIRST", "NCCL_MID", "NCCL_LAST"];
    let found_in = |file: &str| said.map(|text| child.read(file).contains(text));
    assert_eq!(found_in("a"), [false, true, false, true]);
    assert_eq!(found_in(&format!("b.{}.{}.%", host(), output.pid)), [false, false, true, false]);
    assert_eq!(output.stdout, "");
}

#[test]
fn a_debug_file_that_cannot_be_opened_gives_way_to_stdout() {
    let output = Child::new(init).run(&[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", "no/log")]);
    assert!(output.stdout.contains(BANNER));
    let said = "NCCL_DEBUG_FILE=no/log (set by environment) cannot be opened";
    assert_eq!(output.stderr.matches(said).count(), 1);
}

#[test]
fn a_reset_rereads_the_debug_settings() {
    let child = Child::new(|| {
        init();
        set("NCCL_DEBUG", "INFO");
        ncclResetDebugInit();
    });
    assert!(child.run(&[]).stdout.contains("NCCL INFO NCCL_DEBUG set by environment to INFO"));
}

#[test]
fn a_forked_child_logs_as_itself_and_spares_its_parents_file() {
    let child = Child::new(|| {
        init();
        // SAFETY: the forked process makes one failing call, which logs, and then exits.
        unsafe {
            let pid = libc::fork();
            if pid == 0 {
                libc::_exit(ncclCommInitAll(ptr::null_mut(), -1, ptr::null()));
            }
            let mut status = 0;
            libc::waitpid(pid, &mut status, 0);
            assert_eq!(libc::WEXITSTATUS(status), INVALID_ARGUMENT);
            println!("{pid}");
        }
    });
    let run = |file| {
        let output = child.run(&[("NCCL_DEBUG", "WARN"), ("NCCL_DEBUG_FILE", file)]);
        (output.pid, output.stdout.trim().to_owned())
    };
    let (_, forked) = run("log");
    assert!(
        child.read("log").contains(BANNER) && child.read("log").contains(&format!(":{forked}:"))
    );
    let (parent, forked) = run("log.%p");
    assert!(child.read(&format!("log.{forked}")).contains(&format!(":{forked}:")));
    assert!(!child.read(&format!("log.{parent}")).contains(&format!(":{forked}:")));
}

#[test]
fn a_broken_closed_or_reused_stdout_does_no_harm() {
    let child = Child::new(|| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        // SAFETY: nothing else in this process uses stdout from here on.
        unsafe {
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::dup2(writer.as_raw_fd(), 1);
            init();
            libc::close(1);
        }
        let private = fs::File::create("private").unwrap();
        assert_eq!(private.as_raw_fd(), 1);
        set("NCCL_MAX_CTAS", "1");
        init();
        drop(private);
        init();
    });
    assert_eq!(child.run(&[("NCCL_DEBUG", "INFO")]).stderr, "");
    assert_eq!(child.read("private"), "");
}

static EVENTS: Mutex<String> = Mutex::new(String::new());

struct Recorder;

impl tracing::Subscriber for Recorder {
    fn event(&self, event: &tracing::Event) {
        *EVENTS.lock().unwrap() += &format!("{event:?}\n");
    }
    fn enabled(&self, _: &tracing::Metadata) -> bool {
        true
    }
    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn an_applications_subscriber_sees_our_events_and_its_own() {
    let child = Child::new(|| {
        init();
        assert!(!tracing::dispatcher::has_been_set());
        tracing::subscriber::set_global_default(Recorder).unwrap();
        set("NCCL_MAX_CTAS", "1");
        init();
        provoke_notice("NCCL_NTHREADS");
        tracing::info!("from the application");
        let events = EVENTS.lock().unwrap().clone();
        for said in [BANNER, "NCCL_MAX_CTAS set by", "NCCL_NTHREADS", "from the application"] {
            assert_eq!(events.matches(said).count(), 1, "{said} in {events}");
        }
    });
    assert_eq!(child.run(&[]).stdout, "");
    let stdout = child.run(&[("NCCL_DEBUG", "INFO")]).stdout;
    assert!(stdout.contains("NCCL_MAX_CTAS set by") && !stdout.contains("from the application"));
}

static CALLER: AtomicI32 = AtomicI32::new(0);
static READS_ELSEWHERE: AtomicUsize = AtomicUsize::new(0);

/// Replaces the C library's, to count calls from threads other than `CALLER`.
#[unsafe(no_mangle)]
unsafe extern "C" fn getenv(name: *const c_char) -> *const c_char {
    if ![0, rustix::thread::gettid().as_raw_nonzero().get()].contains(&CALLER.load(SeqCst)) {
        READS_ELSEWHERE.fetch_add(1, SeqCst);
    }
    // SAFETY: `name` and the entries of `environ` are C strings, and NULL ends the entries.
    unsafe {
        let name = CStr::from_ptr(name).to_bytes();
        let mut entries = (0..).map(|index| *environ.add(index)).take_while(|e| !e.is_null());
        let value = |entry| CStr::from_ptr(entry).to_bytes().strip_prefix(name)?.strip_prefix(b"=");
        entries.find_map(value).map_or(ptr::null(), |value| value.as_ptr().cast())
    }
}

#[test]
fn the_librarys_threads_never_read_the_environment() {
    let child = Child::new(|| {
        CALLER.store(rustix::thread::gettid().as_raw_nonzero().get(), SeqCst);
        provoke_notice("NCCL_NTHREADS");
        init();
        let by_library = READS_ELSEWHERE.load(SeqCst);
        std::thread::spawn(|| env::var_os("HOME")).join().unwrap();
        eprintln!("reads: {by_library}, then {}", READS_ELSEWHERE.load(SeqCst));
    });
    let stderr = child.run(&[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "ALL")]).stderr;
    assert!(stderr.ends_with("reads: 0, then 1\n"), "{stderr}");
}
