//! Short messages in both directions, over two connections of the TCP transport.

use std::collections::VecDeque;
use std::sync::Arc;

use oxccl_net::{
    Connection, Error, ErrorKind, Handle, Host, Key, Level, Memory, MemoryKind, Net, Opening,
    Request, Result,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const LONGEST_MESSAGE: usize = 8 << 10;

/// The caller's settings, but one stream and no threads.
struct SingleStreamHost(Arc<dyn Host>);

impl Host for SingleStreamHost {
    fn variable(&self, name: &str) -> Option<String> {
        match name {
            "NCCL_SOCKET_NTHREADS" => Some("0".into()),
            "NCCL_NSOCKS_PERTHREAD" => None,
            _ => self.0.variable(name),
        }
    }

    fn log(&self, level: Level, message: &str) {
        self.0.log(level, message);
    }

    fn warn_of_setting(&self, message: &str) {
        self.0.warn_of_setting(message);
    }
}

enum PipeStage {
    Unstarted,
    Opening(Box<dyn Opening>),
    Open(Box<dyn Connection>, Key, Option<Request>),
}

/// One direction, with one message in flight.
struct Pipe {
    /// Comes first, so that it is dropped before the buffer.
    stage: PipeStage,
    buffer: Vec<u8>,
}

impl Pipe {
    fn new(stage: PipeStage) -> Self {
        Self { stage, buffer: vec![0; LONGEST_MESSAGE] }
    }

    /// If no message is in flight, `fill` may begin one by giving its length. Gives a message that
    /// has been moved.
    fn advance(&mut self, fill: impl FnOnce(&mut [u8]) -> Option<usize>) -> Result<Option<&[u8]>> {
        if let PipeStage::Opening(opening) = &mut self.stage
            && let Some(mut connection) = opening.poll()?
        {
            let address = self.buffer.as_mut_ptr() as usize;
            let memory = Memory { address, bytes: LONGEST_MESSAGE, kind: MemoryKind::Host };
            // SAFETY: the buffer never moves, and outlives the connection.
            let key = unsafe { connection.register(memory) }?;
            self.stage = PipeStage::Open(connection, key, None);
        }
        let PipeStage::Open(connection, key, request) = &mut self.stage else { return Ok(None) };
        if request.is_none()
            && let Some(bytes) = fill(&mut self.buffer)
        {
            // SAFETY: the buffer is registered, and is left alone while there is a request.
            *request = unsafe { connection.post(*key, self.buffer.as_mut_ptr() as usize, bytes) }?;
        }
        let Some(in_flight) = *request else { return Ok(None) };
        // SAFETY: the request is forgotten as soon as it ends, and the pipe after an error.
        let Some(bytes) = unsafe { connection.test(in_flight) }? else { return Ok(None) };
        *request = None;
        Ok(self.buffer.get(..bytes))
    }
}

/// Hides or reveals the sender's handle, which holds a secret and crosses TCP. Only the two ends
/// know the receiver's handle, and it serves one connection.
fn mask(senders: &[u8], receivers: &Handle) -> Handle {
    let mut masked: Handle = [0; size_of::<Handle>()];
    let mut hasher = blake3::Hasher::new_derive_key("oxccl IB side channel 2");
    hasher.update(receivers).finalize_xof().fill(&mut masked);
    masked.iter_mut().zip(senders).for_each(|(pad, byte)| *pad ^= byte);
    masked
}

pub struct SideChannel {
    /// Where the peer is to connect.
    pub handle: Handle,
    /// This end's handle as the peer is told it, or nothing if the peer has it already.
    pub masked_handle: Vec<u8>,
    incoming: Pipe,
    outgoing: Pipe,
    outbox: VecDeque<Vec<u8>>,
    /// It is reported only after the peer's earlier messages have been read.
    send_failure: Option<Error>,
}

impl SideChannel {
    pub fn transport(host: Arc<dyn Host>) -> Result<Arc<dyn Net>> {
        oxccl_net_socket::open(Arc::new(SingleStreamHost(host)))
    }

    pub fn listen(tcp: &dyn Net) -> Result<Self> {
        let (opening, handle) = tcp.listen(0)?;
        Ok(Self {
            handle,
            masked_handle: Vec::new(),
            incoming: Pipe::new(PipeStage::Opening(opening)),
            outgoing: Pipe::new(PipeStage::Unstarted),
            outbox: VecDeque::new(),
            send_failure: None,
        })
    }

    /// For the sender, which the caller has given the receiver's handle.
    pub fn connect(&mut self, tcp: &dyn Net, handle: &Handle) -> Result<()> {
        self.masked_handle = mask(&self.handle, handle).into();
        self.outgoing.stage = PipeStage::Opening(tcp.connect(0, handle)?);
        Ok(())
    }

    /// For the receiver, once it has the sender's hello.
    pub fn connect_back(&mut self, tcp: &dyn Net, masked_handle: &[u8]) -> Result<()> {
        let handle = mask(masked_handle, &self.handle);
        self.outgoing.stage = PipeStage::Opening(tcp.connect(0, &handle)?);
        Ok(())
    }

    pub fn has_sent_all(&self) -> bool {
        self.outbox.is_empty()
    }

    pub fn send(&mut self, message: &impl Serialize) {
        match postcard::to_stdvec(message) {
            Ok(bytes) if bytes.len() <= LONGEST_MESSAGE => self.outbox.push_back(bytes),
            _ => self.fail(Error::new(ErrorKind::Internal, "a note to the peer is too long")),
        }
        self.push();
    }

    fn fail(&mut self, error: Error) {
        self.outgoing.stage = PipeStage::Unstarted;
        self.send_failure.get_or_insert(error);
    }

    /// Sends what it can. Gives the error if sending has failed.
    pub fn push(&mut self) -> Option<&Error> {
        loop {
            let next = self.outbox.front();
            let fill = |buffer: &mut [u8]| {
                next.inspect(|next| buffer[..next.len()].copy_from_slice(next)).map(Vec::len)
            };
            match self.outgoing.advance(fill) {
                Ok(Some(_)) => drop(self.outbox.pop_front()),
                Ok(None) => return self.send_failure.as_ref(),
                Err(error) => self.fail(error),
            }
        }
    }

    /// Is not called again after an error.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let failure = self.push().cloned();
        let Some(bytes) = self.incoming.advance(|buffer| Some(buffer.len()))? else {
            return failure.map_or(Ok(None), Err);
        };
        postcard::from_bytes(bytes).map(Some).map_err(|_| {
            let text = "the peer does not speak this version of the IB transport; give every rank \
                        the same library and the same NCCL_NET";
            Error::new(ErrorKind::InvalidUsage, text)
        })
    }
}
