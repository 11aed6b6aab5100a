//! The two inboxes, the two registered buffers and the words at which blocks meet, as loom sees them.
//! All other memory is private to a rank, and is not modelled.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::rc::Rc;
use std::slice;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};

use crate::kernels::LAYOUT;
use crate::waiting;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Actor {
    Kernel,
    Proxy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Word {
    Posted,
    Freed,
    Withdrawn,
    Arrivals,
    Line,
    Other,
}

/// A way in which the model departs from the source.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weakening {
    RelaxedLoad(Actor, Word),
    RelaxedStore(Actor, Word),
    NoFence,
    /// Neither `fence_launches` nor a launch's own ends order anything.
    NoLaunchFence,
    /// The barriers in this function leave accesses in flight.
    Barrier(&'static str),
    OneLlBuffer,
    /// A rank reads its own header for the peer's, and so never waits for one.
    NoHeaderRound,
    /// The same, in this round alone; from 0.
    NoRound(u64),
    NoScrub,
}

pub struct Memory {
    pub first_sequence: u64,
    weakenings: Vec<Weakening>,
    /// What plain accesses really read and write: the inboxes, and then the registered buffers.
    data: Vec<Cell<u64>>,
    /// By offset in `data`. The words before the slots may be used as atomics.
    atomics: BTreeMap<usize, Atomic>,
    /// By address.
    arrivals: RefCell<BTreeMap<usize, Rc<Atomic>>>,
    stores: Cell<usize>,
    plain: RefCell<BTreeMap<usize, UnsafeCell<()>>>,
}

struct Atomic {
    word: AtomicU64,
    latest: Cell<u64>,
}

impl Atomic {
    fn new(value: u64) -> Self {
        Self { word: AtomicU64::new(value), latest: Cell::new(value) }
    }
}

thread_local! {
    static CURRENT: RefCell<Option<Rc<Memory>>> = const { RefCell::new(None) };
}

impl Memory {
    /// Every line starts out holding `old_line`.
    pub fn install(first_sequence: u64, old_line: u64, weakenings: &[Weakening]) {
        let offsets = (0..2 * LAYOUT.inbox_bytes).step_by(8);
        let data = vec![Cell::new(0); 2 * (LAYOUT.inbox_bytes + registered_bytes()) / 8];
        let atomic = |offset| {
            Atomic::new(match word_at(offset) {
                Word::Posted | Word::Freed => first_sequence,
                Word::Line if !is_header(offset) => old_line,
                _ => 0,
            })
        };
        let before_slots = offsets.filter(|offset| offset % LAYOUT.inbox_bytes < LAYOUT.slots_at);
        let atomics = before_slots.map(|offset| (offset, atomic(offset))).collect();
        let (weakenings, stores, plain) = (weakenings.to_vec(), Cell::new(0), RefCell::default());
        let arrivals = RefCell::default();
        let memory = Self { first_sequence, weakenings, data, atomics, arrivals, stores, plain };
        CURRENT.set(Some(Rc::new(memory)));
    }

    pub fn current() -> Rc<Self> {
        CURRENT.with_borrow(|memory| memory.clone().unwrap())
    }

    pub fn inbox(&self, rank: usize) -> usize {
        self.data.as_ptr() as usize + rank * LAYOUT.inbox_bytes
    }

    /// The rank's user fills its buffer, which the peer can reach.
    pub fn register(&self, rank: usize, contents: &[u8]) -> *mut u8 {
        let buffer = self.use_buffer(rank);
        // SAFETY: the buffer lies in `data`, and no other thread runs before this one yields.
        unsafe { slice::from_raw_parts_mut(buffer, registered_bytes()) }.copy_from_slice(contents);
        buffer
    }

    /// The rank's user reads its buffer, and puts it to another use.
    pub fn take_back(&self, rank: usize, contents: &mut [u8]) {
        // SAFETY: as in `register`.
        contents.copy_from_slice(unsafe {
            slice::from_raw_parts(self.use_buffer(rank), registered_bytes())
        });
    }

    fn use_buffer(&self, rank: usize) -> *mut u8 {
        let address = self.inbox(2) + rank * registered_bytes();
        self.touch(address, registered_bytes(), true);
        address as *mut u8
    }

    /// Models the word at which a channel's blocks meet. It wraps at their second meeting.
    pub fn add_arrivals(&self, address: usize) {
        let first = (2 * LAYOUT.arrivals_a_meeting as u64).wrapping_neg();
        self.arrivals.borrow_mut().insert(address, Rc::new(Atomic::new(first)));
    }

    fn arrivals_at(&self, address: usize) -> Option<Rc<Atomic>> {
        self.arrivals.borrow().get(&address).cloned()
    }

    fn arrive(&self, address: usize, value: u64, order: Ordering) {
        let Atomic { word, latest } = &*self.arrivals_at(address).unwrap();
        let is_relaxed = self.has(Weakening::RelaxedStore(Actor::Kernel, Word::Arrivals));
        let old = word.fetch_add(value, if is_relaxed { Relaxed } else { order });
        latest.set(old.wrapping_add(value));
        self.stores.set(self.stores() + 1);
        waiting::note_progress();
    }

    pub fn stores(&self) -> usize {
        self.stores.get()
    }

    pub fn weakens(&self, is_it: impl Fn(Weakening) -> bool) -> bool {
        self.weakenings.iter().copied().any(is_it)
    }

    fn has(&self, weakening: Weakening) -> bool {
        self.weakenings.contains(&weakening)
    }

    fn offset_of(&self, address: usize) -> Option<usize> {
        address.checked_sub(self.inbox(0)).filter(|&offset| offset < 8 * self.data.len())
    }

    fn atomic(&self, mut offset: usize) -> &Atomic {
        let [first, second] = LAYOUT.ll_buffers;
        if self.has(Weakening::OneLlBuffer) && offset % LAYOUT.inbox_bytes >= second {
            offset -= second - first;
        }
        &self.atomics[&offset]
    }

    pub fn load(&self, actor: Actor, address: usize, order: Ordering) -> Option<u64> {
        if let Some(Atomic { word, latest }) = self.arrivals_at(address).as_deref() {
            let is_relaxed = self.has(Weakening::RelaxedLoad(actor, Word::Arrivals));
            let value = word.load(if is_relaxed { Relaxed } else { order });
            waiting::note_load(self.stores(), value != latest.get());
            return Some(value);
        }
        let mut offset = self.offset_of(address)?;
        if !self.atomics.contains_key(&offset) {
            // A remote seal, which is read early on purpose while the transport may be writing it.
            return Some(self.data[offset / 8].get());
        }
        if is_header(offset) {
            let own = (offset + LAYOUT.inbox_bytes) % (2 * LAYOUT.inbox_bytes);
            let flag = self.atomic(own).latest.get() >> 32;
            let round = flag.wrapping_sub(self.first_sequence) % (1 << 31);
            if self.has(Weakening::NoHeaderRound) || self.has(Weakening::NoRound(round)) {
                offset = own;
            }
        }
        let is_relaxed = self.has(Weakening::RelaxedLoad(actor, word_at(offset)));
        let Atomic { word, latest } = self.atomic(offset);
        let value = word.load(if is_relaxed { Relaxed } else { order });
        if word_at(offset) == Word::Withdrawn && order == Acquire && !is_relaxed {
            // A GPU's acquire serves for the lines that the thread has read before it too.
            fence(Acquire);
        }
        waiting::note_load(self.stores(), value != latest.get());
        Some(value)
    }

    pub fn store(&self, actor: Actor, address: usize, value: u64, order: Ordering) -> Option<()> {
        let offset = self.offset_of(address)?;
        if word_at(offset) == Word::Other {
            // A seal is also read plainly.
            self.touch(address, 8, true);
            self.data[offset / 8].set(value);
        }
        if !self.atomics.contains_key(&offset) {
            return Some(());
        }
        let is_wipe = word_at(offset) == Word::Line && value == 0;
        let is_relaxed = self.has(Weakening::RelaxedStore(actor, word_at(offset)));
        if !(is_wipe && self.has(Weakening::NoScrub)) {
            let Atomic { word, latest } = self.atomic(offset);
            word.store(value, if is_relaxed { Relaxed } else { order });
            latest.set(value);
            self.stores.set(self.stores() + 1);
        }
        waiting::note_progress();
        Some(())
    }

    /// loom panics if the access races with another.
    pub fn touch(&self, address: usize, bytes: usize, writes: bool) {
        let Some(start) = self.offset_of(address) else { return };
        waiting::note_progress();
        let mut plain = self.plain.borrow_mut();
        for offset in (start..start + bytes).step_by(8) {
            let cell = plain.entry(offset).or_insert_with(|| UnsafeCell::new(()));
            if writes { cell.with_mut(|_| ()) } else { cell.with(|_| ()) }
        }
    }
}

/// A chunk for each rank.
pub fn registered_bytes() -> usize {
    2 * LAYOUT.slot_bytes
}

fn word_at(offset: usize) -> Word {
    match offset % LAYOUT.inbox_bytes {
        offset if offset >= LAYOUT.slots_at => Word::Other,
        offset if offset >= LAYOUT.ll_buffers[0] => Word::Line,
        offset if offset % LAYOUT.control_bytes == LAYOUT.posted => Word::Posted,
        offset if offset % LAYOUT.control_bytes == LAYOUT.freed => Word::Freed,
        offset if offset == LAYOUT.withdrawn => Word::Withdrawn,
        _ => Word::Other,
    }
}

fn is_header(offset: usize) -> bool {
    let header = |at| at..at + LAYOUT.ll_buffer_header_bytes;
    LAYOUT.ll_buffers.iter().any(|&at| header(at).contains(&(offset % LAYOUT.inbox_bytes)))
}

fn ordering(order: c_int) -> Ordering {
    match order {
        0 => Relaxed,
        2 => Acquire,
        3 => Release,
        _ => panic!("the model does not know the memory order {order}"),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn model_load(at: *const u64, order: c_int) -> u64 {
    let shared = Memory::current().load(Actor::Kernel, at as usize, ordering(order));
    // SAFETY: any other word is one of the rank's own.
    shared.unwrap_or_else(|| unsafe { at.read() })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn model_store(at: *mut u64, value: u64, order: c_int) {
    if Memory::current().store(Actor::Kernel, at as usize, value, ordering(order)).is_none() {
        // SAFETY: any other word is one of the rank's own.
        unsafe { at.write(value) }
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn model_add(at: usize, value: u64, order: c_int) {
    Memory::current().arrive(at, value, ordering(order));
}

/// The GPUs' fence, which is weaker than the CPU's.
#[unsafe(no_mangle)]
extern "C-unwind" fn model_fence() {
    if !Memory::current().has(Weakening::NoFence) {
        fence(AcqRel);
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn model_fence_launches() {
    if !Memory::current().has(Weakening::NoLaunchFence) {
        fence(AcqRel);
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn model_touch(at: usize, bytes: usize, writes: bool) {
    Memory::current().touch(at, bytes, writes);
}
