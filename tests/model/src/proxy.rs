//! What the real `FifoChannel` needs around it, and a thread that drives both ends of a remote link.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::thread::JoinHandle;

use crate::fifo_channel::FifoChannel;
use crate::kernels::{LAYOUT, spawn};
use crate::memory::{Actor, Memory};
use crate::waiting;

pub const SLOTS: u32 = 2;

pub mod remote_control {
    pub const POSTED: usize = 0;
    pub const LENGTHS: usize = 2;
    pub const FREED: usize = 16;
    pub const LANDED: usize = 24;
}

#[derive(Clone, Copy)]
pub struct RemoteGeometry {
    pub slot_bytes: u32,
}

impl RemoteGeometry {
    pub const HEADER_BYTES: u64 = 128;

    pub fn message_bytes(&self) -> u64 {
        Self::HEADER_BYTES + u64::from(self.slot_bytes)
    }
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub struct Error;

impl Error {
    pub fn internal(text: std::fmt::Arguments) -> Self {
        panic!("{text}")
    }
}

pub struct ControlWord(usize);

impl ControlWord {
    pub fn load(&self, order: Ordering) -> u64 {
        Memory::current().load(Actor::Proxy, self.0, order).unwrap()
    }

    pub fn store(&self, value: u64, order: Ordering) {
        Memory::current().store(Actor::Proxy, self.0, value, order).unwrap();
    }

    pub fn swap(&self, _: u64, _: Ordering) -> u64 {
        unreachable!("the model's peers never leave")
    }
}

pub struct Key {
    pub sending: bool,
}

pub struct NetFifo {
    pub key: Key,
    pub geometry: RemoteGeometry,
    control: Vec<ControlWord>,
}

impl NetFifo {
    pub fn control(&self, _channel: u32) -> &[ControlWord] {
        &self.control
    }

    /// The model has no host data path in which writes could wait.
    pub fn flush_for_nic(&self) {}
}

#[derive(Default)]
struct Wire {
    messages: VecDeque<Vec<u8>>,
    delivered: usize,
}

/// A transport may use a buffer at any time from `post` to `poll`, so this one does at both.
pub struct Pipe {
    slots: usize,
    sending: bool,
    requests: VecDeque<(usize, usize)>,
    wire: Rc<RefCell<Wire>>,
}

impl Pipe {
    pub fn post(&mut self, offset: usize, bytes: usize) -> Result<bool> {
        Memory::current().touch(self.slots + offset, bytes, !self.sending);
        self.requests.push_back((self.slots + offset, bytes));
        Ok(true)
    }

    pub fn read_ahead(&mut self) -> u64 {
        unreachable!("the model's peers never leave")
    }

    pub fn poll(&mut self) -> Result<Option<usize>> {
        let mut wire = self.wire.borrow_mut();
        if !self.sending && wire.messages.is_empty() {
            return Ok(None);
        }
        let (address, bytes) = self.requests.pop_front().unwrap();
        Memory::current().touch(address, bytes, !self.sending);
        // SAFETY: the request lies in an inbox, and no other thread runs before this one yields.
        let slot = unsafe { slice::from_raw_parts_mut(address as *mut u8, bytes) };
        if self.sending {
            wire.messages.push_back(slot.to_vec());
        } else {
            let message = wire.messages.pop_front().unwrap();
            slot[..message.len()].copy_from_slice(&message);
            wire.delivered += 1;
        }
        Ok(Some(bytes))
    }
}

/// Carries `chunks` from the rank `sender` to the other.
pub fn start(sender: usize, chunks: usize) -> JoinHandle<()> {
    assert_eq!(SLOTS as usize, LAYOUT.slots);
    spawn(move || {
        let (memory, wire) = (Memory::current(), Rc::<RefCell<Wire>>::default());
        let mut channels = [sender, 1 - sender].map(|rank| {
            let (inbox, sending) = (memory.inbox(rank), rank == sender);
            let words = (inbox..inbox + LAYOUT.control_bytes).step_by(8);
            let geometry = RemoteGeometry { slot_bytes: LAYOUT.slot_bytes as u32 };
            let control = words.map(ControlWord).collect();
            let fifo = Arc::new(NetFifo { key: Key { sending }, geometry, control });
            let (slots, requests) = (inbox + LAYOUT.slots_at, VecDeque::new());
            let pipe = Pipe { slots, sending, requests, wire: wire.clone() };
            FifoChannel::new(fifo, 0, pipe, memory.first_sequence)
        });
        while wire.borrow().delivered < chunks {
            channels[0].look();
            if !(channels[0].advance(true).unwrap() | channels[1].advance(true).unwrap()) {
                waiting::pause();
            }
        }
    })
}
