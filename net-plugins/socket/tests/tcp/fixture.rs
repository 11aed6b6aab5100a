//! What the tests share.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oxccl_net::{Connection, Handle, Host, Key, Level, Net, Opening, Request, Result};

pub type Variables<'a> = &'a [(&'a str, &'a str)];
pub type Link = Box<dyn Connection>;

pub const INLINE: Variables = &[("NCCL_SOCKET_NTHREADS", "0")];
pub const THREADED: Variables = &[("NCCL_SOCKET_NTHREADS", "2"), ("NCCL_NSOCKS_PERTHREAD", "2")];

pub struct TestHost {
    variables: Vec<(String, String)>,
    warnings: Mutex<String>,
}

impl TestHost {
    pub fn new(variables: Variables) -> Arc<Self> {
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        Arc::new(Self { variables: variables.collect(), warnings: Mutex::default() })
    }

    pub fn warnings(&self) -> String {
        self.warnings.lock().unwrap().clone()
    }
}

impl Host for TestHost {
    fn variable(&self, wanted: &str) -> Option<String> {
        self.variables.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.clone())
    }

    fn log(&self, level: Level, message: &str) {
        if level == Level::Warning {
            self.warnings.lock().unwrap().push_str(message);
        }
    }
}

pub fn loopback(variables: Variables) -> Arc<dyn Net> {
    let variables = [variables, &[("NCCL_SOCKET_IFNAME", "=lo")]].concat();
    oxccl_net_socket::open(TestHost::new(&variables)).unwrap()
}

pub fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(began.elapsed() < Duration::from_secs(70), "it did not happen");
        std::thread::sleep(Duration::from_micros(100));
    }
}

pub fn for_a_while(time: Duration, mut action: impl FnMut()) {
    let began = Instant::now();
    until(|| (action(), began.elapsed() > time).1.then_some(()));
}

/// Polls both ends until they are open.
pub fn join(
    mut sending: impl FnMut() -> Result<Option<Link>>,
    mut receiving: impl FnMut() -> Result<Option<Link>>,
) -> Result<(Link, Link)> {
    let (mut sender, mut receiver) = (None, None);
    let mut step = || {
        sender = sender.take().map_or_else(&mut sending, |open| Ok(Some(open)))?;
        receiver = receiver.take().map_or_else(&mut receiving, |open| Ok(Some(open)))?;
        Ok((sender.is_some() && receiver.is_some()).then_some(()))
    };
    until(|| step().transpose())?;
    Ok((sender.unwrap(), receiver.unwrap()))
}

pub fn accept(net: &dyn Net, (mut receiving, handle): (Box<dyn Opening>, Handle)) -> (Link, Link) {
    let mut sending = net.connect(0, &handle).unwrap();
    join(|| sending.poll(), || receiving.poll()).unwrap()
}

pub fn pair(net: &dyn Net) -> (Link, Link) {
    accept(net, net.listen(0).unwrap())
}

/// Where a handle says that its listener is on IPv4 loopback.
pub fn loopback_port(handle: &Handle) -> SocketAddr {
    assert_eq!(handle[36..41], [4, 127, 0, 0, 1]);
    ([127, 0, 0, 1], u16::from_le_bytes([handle[41], handle[42]])).into()
}

/// A request and its memory. It must end, or its link be dropped, before it is.
pub struct Posted {
    request: Request,
    pub memory: Vec<u8>,
}

impl Posted {
    /// Posts the first `bytes` of the memory.
    pub fn part(link: &mut Link, mut memory: Vec<u8>, bytes: usize) -> Result<Option<Self>> {
        // SAFETY: the memory lives with the request, and this transport has one key.
        let request = unsafe { link.post(Key(0), memory.as_mut_ptr() as usize, bytes) }?;
        Ok(request.map(|request| Self { request, memory }))
    }

    pub fn new(link: &mut Link, memory: Vec<u8>) -> Self {
        let bytes = memory.len();
        Self::part(link, memory, bytes).unwrap().unwrap()
    }

    pub fn test(&self, link: &mut Link) -> Result<Option<usize>> {
        // SAFETY: the tests stop asking once it has ended.
        unsafe { link.test(self.request) }
    }

    pub fn wait(&self, link: &mut Link) -> Result<usize> {
        until(|| self.test(link).transpose())
    }
}

pub fn pattern(seed: u64, bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

pub fn finish((sender, receiver): &mut (Link, Link), send: Posted, receive: Posted) {
    let (mut sent, mut received) = (None, None);
    let lengths = until(|| {
        sent = sent.or_else(|| send.test(sender).unwrap());
        received = received.or_else(|| receive.test(receiver).unwrap());
        sent.zip(received)
    });
    assert_eq!(lengths, (send.memory.len(), send.memory.len()));
    assert!(send.memory == receive.memory);
}

pub fn carry(pair: &mut (Link, Link), bytes: usize) {
    let send = Posted::new(&mut pair.0, pattern(1, bytes));
    let receive = Posted::new(&mut pair.1, vec![0; bytes]);
    finish(pair, send, receive);
}

/// The error that the receiver gets when the sender goes, which names the link.
pub fn closing_error((sender, mut receiver): (Link, Link)) -> String {
    drop(sender);
    Posted::new(&mut receiver, vec![0; 8]).wait(&mut receiver).unwrap_err().message
}

pub fn count(folder: &str) -> usize {
    std::fs::read_dir(folder).unwrap().count()
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    words.iter().for_each(|word| assert!(text.contains(word), "no {word:?} in {text:?}"));
}
