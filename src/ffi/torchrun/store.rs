//! A client for the little that we need of PyTorch's `TCPStore`.
//!
//! A request is a byte that names it, then its arguments. Numbers are in the host's byte order, and
//! a string is a 64-bit length and its bytes. PyTorch's own client puts a slash before each key.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

/// For each step. The store answers at once, unless thousands of workers are connecting to it.
const TIMEOUT: Duration = Duration::from_secs(3);

const VALIDATE: u8 = 0;
const DELETE_KEY: u8 = 8;
/// The store ignores a client that does not start with this.
const MAGIC: u32 = 0x3C85_F7CE;

pub struct Store(TcpStream);

impl Store {
    pub fn connect(host: &str, port: u16) -> io::Result<Self> {
        let mut connected = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in (host, port).to_socket_addrs()? {
            connected = connected.or_else(|_| TcpStream::connect_timeout(&address, TIMEOUT));
        }
        let mut store = Self(connected?);
        store.0.set_nodelay(true)?;
        store.0.set_read_timeout(Some(TIMEOUT))?;
        store.0.set_write_timeout(Some(TIMEOUT))?;
        store.send(VALIDATE, &MAGIC.to_ne_bytes())?;
        Ok(store)
    }

    /// Whether the key was there.
    pub fn delete(&mut self, key: &[u8]) -> io::Result<bool> {
        self.send(DELETE_KEY, &string(key))?;
        Ok(self.receive_number()? == 1)
    }

    fn send(&mut self, request: u8, arguments: &[u8]) -> io::Result<()> {
        self.0.write_all(&[&[request], arguments].concat())
    }

    fn receive_number(&mut self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })?;
        Ok(u64::from_ne_bytes(bytes))
    }
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}
