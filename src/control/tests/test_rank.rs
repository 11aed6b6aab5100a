//! A process that takes a command a line on stdin, and says on stdout what comes of them.

use std::io::Write;
use std::net::TcpStream;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix_futex_sync::Mutex;

use crate::control::process::this_build;
use crate::control::requests::BuildInfo;
use crate::control::server::ControlServer;
use crate::control::{
    self, BootstrapId, ControlEndpoint, Handler, Loss, ServerAddress, Topic, Tree, decode,
};
use crate::error::{Error, Result};
use crate::os::{self, Token};
use crate::settings::Settings;

pub const MARKER: &str = "CONTROL_TEST_PROCESS";
pub const PREFIX: &str = "answer: ";

static ABORTED: AtomicBool = AtomicBool::new(false);
static ENDPOINT: Mutex<Option<(ControlEndpoint, Arc<TestHandler>)>> = Mutex::new(None);
static COMMUNICATOR: Mutex<Option<Communicator>> = Mutex::new(None);

/// The name of the last communicator, the rank in it, and all its addresses.
type Communicator = (Token, usize, Arc<[ServerAddress]>);

fn say(line: &str) {
    println!("{PREFIX}{line}");
}

fn cancel() -> Result<()> {
    if ABORTED.load(Ordering::Relaxed) { Err(Error::usage("it was aborted")) } else { Ok(()) }
}

/// Passes what it receives to a channel, or else to the test.
struct TestHandler(Option<Sender<String>>);

impl TestHandler {
    fn open(
        self,
        name: Token,
        rank: usize,
        all: &Arc<[ServerAddress]>,
    ) -> Result<(ControlEndpoint, Arc<Self>)> {
        let handler = Arc::new(self);
        let weak: Weak<Self> = Arc::downgrade(&handler);
        Ok((ControlEndpoint::open(name, Topic::Health, rank, all.clone(), weak)?, handler))
    }

    fn note(&self, line: String) {
        match &self.0 {
            Some(sender) => drop(sender.send(line)),
            None => say(&line),
        }
    }
}

impl Handler for TestHandler {
    fn receive(&self, from: usize, message: &[u8]) {
        let (number, padding): (usize, Vec<u8>) = decode(message).unwrap();
        assert!(padding.iter().all(|&byte| byte == number as u8));
        self.note(format!("got {number} from {from}"));
    }

    fn lost(&self, peer: usize, loss: Loss) {
        self.note(format!("lost {peer}: {loss:?}"));
    }
}

fn send(endpoint: &ControlEndpoint, to: usize, count: usize, bytes: usize) {
    (0..count).for_each(|number| endpoint.send(to, &(number, vec![number as u8; bytes])));
}

fn parse_id(hex: &str) -> Result<BootstrapId> {
    let byte = |index: usize| u8::from_str_radix(&hex[2 * index..][..2], 16).unwrap();
    BootstrapId::from_bytes(&std::array::from_fn(byte))
}

/// `stop_in` is an all-gather before which the process stops itself.
fn init(id: &BootstrapId, rank: usize, ranks: usize, stop_in: Option<usize>) -> Result<()> {
    let step = |number| {
        if stop_in == Some(number) {
            say("stopping");
            super::namespaces::signal(std::process::id(), rustix::process::Signal::STOP);
            // The signal takes effect at once only in the thread that it is given to.
            std::thread::sleep(Duration::from_millis(500));
        }
    };
    Tree::from_unique_id(id, rank, ranks, &cancel)?.together(|tree| {
        step(0);
        let all = tree.all_gather((rank, Token::new()?, control::own_address()?))?;
        assert!(all.iter().map(|entry| entry.0).eq(0..ranks));
        let addresses = all.iter().map(|entry| entry.2).collect();
        *ENDPOINT.lock() = None;
        *ENDPOINT.lock() = Some(TestHandler(None).open(all[0].1, rank, &addresses)?);
        *COMMUNICATOR.lock() = Some((all[0].1, rank, addresses));
        step(1);
        tree.barrier()
    })
}

fn init_many(id: BootstrapId, own: std::ops::Range<usize>, ranks: usize) -> Result<()> {
    let join = move |rank: usize| {
        let all = Tree::from_unique_id(&id, rank, ranks, &cancel)?
            .together(|it| it.all_gather(rank as u16))?;
        assert!(all.into_iter().map(usize::from).eq(0..ranks));
        Ok(())
    };
    let (sender, outcomes) = channel();
    for (rank, sender) in own.clone().zip(std::iter::repeat(sender)) {
        let thread = std::thread::Builder::new().stack_size(256 << 10);
        thread.spawn(move || sender.send(join(rank))).unwrap();
    }
    own.into_iter().try_for_each(|_| outcomes.recv().unwrap())
}

fn with_new_tree<T>(label: usize, work: impl FnOnce(&mut Tree) -> Result<T>) -> Result<T> {
    let (name, rank, addresses) = COMMUNICATOR.lock().clone().unwrap();
    let names = std::rc::Rc::new(|rank| format!("rank {rank}"));
    let name = (name, [label as u64, 0]);
    Tree::from_addresses(name, &addresses, rank, &cancel, &|| Ok(()), names)?.together(work)
}

/// Two ranks open endpoints, write to each other at once, and take turns to drop theirs first.
fn churn(tree: &mut Tree, rounds: usize) -> Result<()> {
    let (addresses, peer) = (COMMUNICATOR.lock().clone().unwrap().2, 1 - tree.rank);
    for round in 0..rounds {
        let (sender, notes) = channel();
        let name = Token::from_bytes((round as u128).to_le_bytes());
        let (endpoint, _handler) = TestHandler(Some(sender)).open(name, tree.rank, &addresses)?;
        tree.barrier()?;
        send(&endpoint, peer, 3, 10);
        let mut due: Vec<_> = (0..3).map(|number| format!("got {number} from {peer}")).collect();
        due.extend((round % 2 == peer).then(|| format!("lost {peer}: Closed")));
        for note in due {
            assert_eq!(notes.recv_timeout(Duration::from_secs(30)), Ok(note), "round {round}");
        }
    }
    Ok(())
}

/// Does what scanners and stray clients do, and gives the connections that it keeps open.
fn connect_as_scanner(address: &ServerAddress, silent: usize) -> Vec<Box<dyn Write>> {
    let unix = SocketAddr::from_abstract_name(&address.unix_path()[1..]).unwrap();
    let connect = || -> [Box<dyn Write>; 2] {
        let tcp = TcpStream::connect(("127.0.0.1", address.port())).unwrap();
        [Box::new(tcp), Box::new(UnixStream::connect_addr(&unix).unwrap())]
    };
    let greeting = b"\0oxccl\r\n0123456789abcdef\xff\xff\xff\xff";
    let starts = (0..=greeting.len()).map(|length| &greeting[..length]);
    let mut kept = Vec::new();
    for bytes in starts.chain([&b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"[..], b"\x16\x03\x01"]) {
        let mut connections: Vec<_> = connect().into_iter().chain(connect()).collect();
        connections.iter_mut().for_each(|connection| drop(connection.write_all(bytes)));
        kept.extend(connections.drain(2..));
    }
    kept.extend((0..silent).flat_map(|_| connect()));
    kept
}

/// The hard limit too, or the library would raise the soft one again.
fn set_limit(descriptors: u64) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(descriptors), maximum: Some(descriptors) })
        .unwrap();
}

/// Gives the answer, if the command has one.
fn run_command(words: &[&str]) -> Result<Option<String>> {
    let number = |index: usize| words[index].parse::<usize>().unwrap();
    let done = |word: &str| Ok(Some(word.into()));
    match words[0] {
        "id" => done(&BootstrapId::for_job()?.to_bytes()?.map(|it| format!("{it:02x}")).concat()),
        "init" => {
            let stop_in = (words.len() > 4).then(|| number(4));
            init(&parse_id(words[1])?, number(2), number(3), stop_in).and_then(|()| done("ready"))
        }
        "init-many" => {
            init_many(parse_id(words[1])?, number(2)..number(3), number(4)).and(done("ready"))
        }
        "gather" => with_new_tree(number(1), |tree| {
            let all = tree.all_gather(vec![tree.rank as u8; number(2)])?;
            assert!(all.iter().enumerate().all(|it| *it.1 == vec![it.0 as u8; number(2)]));
            done("gathered")
        }),
        "churn" => with_new_tree(0, |tree| churn(tree, number(1))).and(done("churned")),
        "send" => {
            send(&ENDPOINT.lock().as_ref().unwrap().0, number(1), number(2), number(3));
            Ok(None)
        }
        "send-and-exit" => {
            let endpoint = &ENDPOINT.lock().take().unwrap().0;
            send(endpoint, number(1), number(2), number(3));
            endpoint.flush(Duration::from_secs(30));
            std::process::exit(0)
        }
        "send-close-and-exit" => {
            send(&ENDPOINT.lock().take().unwrap().0, number(1), number(2), number(3));
            std::process::exit(0)
        }
        "close" => {
            *ENDPOINT.lock() = None;
            done("closed")
        }
        "abort" => {
            ABORTED.store(true, Ordering::Relaxed);
            Ok(None)
        }
        "fork" => done(&os::fork_sleeper().to_string()),
        "limit" => {
            set_limit(number(1) as u64);
            done("limited")
        }
        "exhaust" => {
            set_limit(64);
            let mut files: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/").ok()).collect();
            files.truncate(files.len() - number(1));
            std::mem::forget(files);
            done("exhausted")
        }
        "version" => {
            let (version, library) = (number(1) as u32, words[2].into());
            ControlServer::start(BuildInfo { version, library, ..this_build() }).and(done("set"))
        }
        "scan" => {
            std::mem::forget(connect_as_scanner(&parse_id(words[1])?.server, number(2)));
            done("scanned")
        }
        "stale" => {
            let mut id = parse_id(words[1])?;
            id.server.secret = Token::new()?;
            init(&id, 0, 2, None).and(done("ready"))
        }
        other => panic!("no command is called {other}"),
    }
}

#[test]
#[ignore = "this is the program that the other tests start"]
fn main() {
    assert!(std::env::var_os(MARKER).is_some(), "this is no test; leave it out with --skip");
    control::configure(&Settings::read().unwrap());
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let may_wait = ["init ", "gather "].iter().any(|command| line.starts_with(command));
        let run = move || match run_command(&line.split(' ').collect::<Vec<_>>()) {
            Ok(answer) => answer.iter().for_each(|answer| say(answer)),
            Err(error) => say(&format!("{:?}: {error}", error.kind())),
        };
        if may_wait { drop(std::thread::spawn(run)) } else { run() }
    }
}
