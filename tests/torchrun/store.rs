//! A mock of PyTorch's `TCPStore`, on loopback.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

type Entries = Mutex<BTreeMap<String, Vec<u8>>>;

pub struct Store {
    pub port: u16,
    entries: Arc<Entries>,
}

impl Store {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let store = Self { port: listener.local_addr().unwrap().port(), entries: Arc::default() };
        let entries = store.entries.clone();
        thread::spawn(move || {
            for client in listener.incoming() {
                _ = serve(&client.unwrap(), &entries);
            }
        });
        store
    }

    pub fn set(&self, key: &str, value: &[u8]) {
        self.entries.lock().unwrap().insert(key.into(), value.into());
    }

    pub fn keys(&self) -> Vec<String> {
        self.entries.lock().unwrap().keys().cloned().collect()
    }
}

fn serve(mut client: &TcpStream, entries: &Entries) -> io::Result<()> {
    assert_eq!(receive(client)?, [0]);
    assert_eq!(u32::from_ne_bytes(receive(client)?), 0x3C85_F7CE);
    loop {
        let reply = match receive(client)? {
            [8] => {
                let key = receive_key(client)?;
                number(entries.lock().unwrap().remove(&key).iter().len())
            }
            [10] => {
                let mut reply = Vec::new();
                for _ in 0..u64::from_ne_bytes(receive(client)?) {
                    reply.extend(string(&entries.lock().unwrap()[&receive_key(client)?]));
                }
                reply
            }
            [17] => {
                let entries = entries.lock().unwrap();
                let keys = entries.keys().flat_map(|key| string(key.as_bytes()));
                number(entries.len()).into_iter().chain(keys).collect()
            }
            [other] => panic!("unknown request {other}"),
        };
        client.write_all(&reply)?;
    }
}

fn receive<const N: usize>(mut client: &TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    client.read_exact(&mut bytes).map(|()| bytes)
}

fn receive_key(client: &TcpStream) -> io::Result<String> {
    io::read_to_string(client.take(u64::from_ne_bytes(receive(client)?)))
}

fn number(value: usize) -> Vec<u8> {
    (value as u64).to_ne_bytes().into()
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&number(bytes.len()), bytes].concat()
}
