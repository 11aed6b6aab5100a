//! A client for the little that we need of PyTorch's `TCPStore`.
//!
//! A request is a byte that names it, then its arguments. Numbers are in the host's byte order, and
//! a string is a 64-bit length and its bytes. PyTorch's own client puts a slash before each key.

use std::io::{self, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

/// For each step. The store answers at once, unless thousands of workers are connecting to it.
const TIMEOUT: Duration = Duration::from_secs(3);

const VALIDATE: u8 = 0;
const DELETE_KEY: u8 = 8;
const MULTI_GET: u8 = 10;
const LIST_KEYS: u8 = 17;
/// The store ignores a client that does not start with this.
const MAGIC: u32 = 0x3C85_F7CE;

pub struct Store(BufReader<TcpStream>);

impl Store {
    pub fn connect(host: &str, port: u16) -> io::Result<Self> {
        let mut connected = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in (host, port).to_socket_addrs()? {
            connected = connected.or_else(|_| TcpStream::connect_timeout(&address, TIMEOUT));
        }
        let socket = connected?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let mut store = Self(BufReader::new(socket));
        store.send(VALIDATE, &MAGIC.to_ne_bytes())?;
        Ok(store)
    }

    /// Whether the key was there.
    pub fn delete(&mut self, key: &[u8]) -> io::Result<bool> {
        self.send(DELETE_KEY, &string(key))?;
        Ok(self.receive_number()? == 1)
    }

    /// An older store lacks this request, and closes the connection.
    pub fn keys(&mut self) -> io::Result<Vec<Vec<u8>>> {
        self.send(LIST_KEYS, &[])?;
        (0..self.receive_number()?).map(|_| self.receive_string()).collect()
    }

    /// A key that has gone reads as empty.
    pub fn values(&mut self, keys: &[Vec<u8>]) -> io::Result<Vec<Vec<u8>>> {
        let mut arguments = Vec::from((keys.len() as u64).to_ne_bytes());
        arguments.extend(keys.iter().flat_map(|key| string(key)));
        self.send(MULTI_GET, &arguments)?;
        keys.iter().map(|_| self.receive_string()).collect()
    }

    fn send(&mut self, request: u8, arguments: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(&[&[request], arguments].concat())
    }

    fn receive_number(&mut self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })?;
        Ok(u64::from_ne_bytes(bytes))
    }

    fn receive_string(&mut self) -> io::Result<Vec<u8>> {
        let (length, mut bytes) = (self.receive_number()?, Vec::new());
        if (&mut self.0).take(length).read_to_end(&mut bytes)? as u64 != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(bytes)
    }
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}
