//! What the library does to the store that `torchrun`'s attempts share.

mod store;

use std::env;
use std::ffi::c_int;
use std::net::TcpListener;
use std::process::Command;
use std::time::{Duration, Instant};

use oxccl as _;

use self::store::Store;

const DUMP_SIGNAL: &str = "/exception_dump";
const USE_AGENT_STORE: &str = "TORCHELASTIC_USE_AGENT_STORE";

unsafe extern "C" {
    safe fn ncclGetVersion(version: &mut c_int) -> c_int;
    safe fn ncclGetUniqueId(id: &mut Id) -> c_int;
    safe fn ncclCommInitRank(comm: &mut usize, ranks: c_int, id: Id, rank: c_int) -> c_int;
    safe fn ncclGroupStart() -> c_int;
    safe fn ncclGroupEnd() -> c_int;
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u8; 128]);

/// Runs the body of the test `name` in a process of its own, and returns what that printed.
fn in_worker(name: &str, body: impl FnOnce()) -> String {
    const IS_WORKER: &str = "TORCHRUN_TEST_WORKER";
    if env::var_os(IS_WORKER).is_some() {
        body();
        println!("the body ran");
        std::process::exit(0);
    }
    let mut worker = Command::new("timeout");
    worker.arg("60").arg(env::current_exe().unwrap()).args([name, "--exact", "--nocapture"]);
    worker.envs([(IS_WORKER, "1"), ("NCCL_DEBUG", "INFO"), ("NCCL_SOCKET_IFNAME", "lo")]);
    let output = worker.env("OXCCL_BACKEND", "host").env_remove(USE_AGENT_STORE).output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && said.contains("the body ran"), "{}\n{said}", output.status);
    said
}

fn set_variable(name: &str, value: &str) {
    // SAFETY: the process runs one test, and its other threads do not read the environment.
    unsafe { env::set_var(name, value) };
}

/// As after a change of membership, which leaves the restart count at 0.
fn run_under_agent(port: u16) {
    set_variable("MASTER_ADDR", "127.0.0.1");
    set_variable("MASTER_PORT", &port.to_string());
    set_variable("TORCHELASTIC_RESTART_COUNT", "0");
    set_variable(USE_AGENT_STORE, "True");
}

fn get_version() {
    let mut version = 0;
    assert_eq!(ncclGetVersion(&mut version), 0);
    assert!(version > 0);
}

#[test]
fn only_the_stale_signal_is_deleted() {
    let said = in_worker("only_the_stale_signal_is_deleted", || {
        let store = Store::start();
        store.set(DUMP_SIGNAL, &[0; 4]);
        store.set("/other", b"kept");
        run_under_agent(store.port);
        get_version();
        assert_eq!(store.keys(), ["/other"]);

        store.set(DUMP_SIGNAL, &[0; 4]);
        get_version();
        assert_eq!(store.keys(), [DUMP_SIGNAL, "/other"]);
    });
    assert!(said.contains("deleted an earlier attempt's dump signal"), "{said}");
}

#[test]
fn a_child_that_only_loads_the_library_leaves_the_signal() {
    in_worker("a_child_that_only_loads_the_library_leaves_the_signal", || {
        let store = Store::start();
        store.set(DUMP_SIGNAL, &[0; 4]);
        run_under_agent(store.port);
        let child = Command::new(env::current_exe().unwrap()).arg("--list").output().unwrap();
        assert!(child.status.success());
        assert_eq!(store.keys(), [DUMP_SIGNAL]);
    });
}

#[test]
fn only_an_agents_store_is_touched() {
    in_worker("only_an_agents_store_is_touched", || {
        let store = Store::start();
        store.set(DUMP_SIGNAL, &[0; 4]);
        for (name, value) in [(USE_AGENT_STORE, "False"), ("MASTER_PORT", "no port")] {
            run_under_agent(store.port);
            set_variable(name, value);
            get_version();
            assert_eq!(store.keys(), [DUMP_SIGNAL], "{name}={value}");
        }
        // With --run-path, a worker gets its variables after it has loaded the library.
        run_under_agent(store.port);
        get_version();
        assert!(store.keys().is_empty());
    });
}

#[test]
fn a_silent_store_costs_a_short_wait_and_a_warning() {
    let said = in_worker("a_silent_store_costs_a_short_wait_and_a_warning", || {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        run_under_agent(silent.local_addr().unwrap().port());
        let start = Instant::now();
        get_version();
        assert!(start.elapsed() < Duration::from_secs(15));
    });
    assert!(said.contains("cannot use torchrun's store at 127.0.0.1:"), "{said}");
    assert!(said.contains("(timed out)"), "{said}");
}

#[test]
fn an_id_is_deleted_once_all_ranks_have_joined() {
    in_worker("an_id_is_deleted_once_all_ranks_have_joined", || {
        let store = Store::start();
        run_under_agent(store.port);
        let keys = ["/default_pg/0//cuda//0", "/default_pg/1//cuda//0"];
        let [used, pending] = keys.map(|key| {
            let mut id = Id([0; 128]);
            assert_eq!(ncclGetUniqueId(&mut id), 0);
            store.set(key, &id.0);
            id
        });
        store.set("/the program's own", &used.0);
        assert_eq!(ncclCommInitRank(&mut 0, 1, used, 0), 0);
        assert_eq!(store.keys(), [keys[1], "/the program's own"]);

        let mut comms = [0; 2];
        assert_eq!(ncclGroupStart(), 0);
        assert_eq!(ncclCommInitRank(&mut comms[0], 2, pending, 0), 0);
        assert_eq!(store.keys(), [keys[1], "/the program's own"]);
        assert_eq!(ncclCommInitRank(&mut comms[1], 2, pending, 1), 0);
        assert_eq!(ncclGroupEnd(), 0);
    });
}
