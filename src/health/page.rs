//! A rank's status page: shared with its kernels, and read by the local ranks.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::IntoBytes;

use super::call_log::CallLog;
use super::clock;
use super::recorder::{self, Recorder};
use super::snapshot::{
    Caller, Cause, FirstCause, OpCounts, RankState, SILENCE, Snapshot, Waiting, is_one_sided,
};
use crate::error::Result;
use crate::kernel_abi::{Peer, Traffic, Wait, status};
use crate::os::{Mapping, SharedFile};

/// Without the words of `signals.rs`, which follow.
pub const BYTES: u64 = 56 << 10;
// The host's own words follow the kernels'.
pub const STATE: usize = status::KERNEL_WORDS;
const HOST_CALLS_BEGUN: usize = STATE + 1;
const CLOSED: usize = STATE + 2;
const EXITING: usize = STATE + 3;
const HEARTBEAT: usize = STATE + 4;
const STALL_REPORTED_AT: usize = STATE + 5;
const WAITS_ELSEWHERE: usize = STATE + 6;
const HOST_CALLS_OPEN: usize = STATE + 7;
const DEVICE: usize = STATE + 8;
const CLOCK_KHZ: usize = STATE + 9;
const CLOCK_OFFSET: usize = STATE + 10;
const CAUSE: Range<usize> = STATE + 16..STATE + 400;
const FIRST_CAUSE: Range<usize> = CAUSE.end..CAUSE.end + 128;
const WAITING: Range<usize> = FIRST_CAUSE.end..FIRST_CAUSE.end + 64;
const RELEASE: Range<usize> = WAITING.end..WAITING.end + 4;
const RECORDER: Range<usize> = RELEASE.end..RELEASE.end + recorder::WORDS;
const _: () = assert!(RECORDER.end <= BYTES as usize / 8);

/// How many of the latest collectives a snapshot names.
const COMPARED_CALLS: u64 = 64;

/// Texts are cut to these lengths, so that they fit in their areas with the other fields.
const LONGEST_CAUSE: usize = 1800;
const LONGEST_FIRST_CAUSE: usize = 1000;

/// What a kernel gave up on.
#[derive(Clone, Copy, Debug)]
pub struct KernelFault {
    pub kind: u64,
    pub peer: Peer,
    pub ours: u64,
    pub theirs: u64,
}

/// The device that runs a rank's kernels.
#[derive(Clone, Copy)]
pub struct RankDevice {
    pub ordinal: i32,
    pub clock_khz: u64,
}

pub struct StatusPage {
    pub mapping: Arc<Mapping>,
    first_sequence: u64,
}

impl StatusPage {
    /// On zeroed memory.
    pub fn create(mapping: Arc<Mapping>, first_sequence: u64) -> Self {
        let page = Self { mapping, first_sequence };
        for tally in [status::COLLECTIVES_BEGUN, status::P2P_BEGUN, status::DIRECT_CALLS] {
            page.word(tally).store(first_sequence, Relaxed);
        }
        page.heartbeat(None);
        page
    }

    pub fn open(file: &SharedFile, bytes: u64, first_sequence: u64) -> Result<Self> {
        Ok(Self { mapping: Arc::new(file.map(0, bytes)?), first_sequence })
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        &self.mapping.words()[index]
    }

    pub fn recorder(&self) -> Recorder<'_> {
        Recorder(&self.mapping.words()[RECORDER])
    }

    pub fn stop_kernels(&self) {
        self.word(status::STOP).store(1, Release);
    }

    /// Marks the local ranks in `mask` as gone, and returns whether any was not before.
    pub fn add_gone(&self, mask: u64) -> bool {
        mask != 0 && mask & !self.word(status::GONE).fetch_or(mask, Release) != 0
    }

    pub fn fault(&self) -> Option<KernelFault> {
        let kind = self.word(status::FAULT).load(Acquire);
        (kind != status::NO_FAULT).then(|| {
            let words = [status::FAULT_PEER, status::OUR_SIGNATURE, status::THEIR_SIGNATURE];
            let [peer, ours, theirs] = words.map(|index| self.word(index).load(Relaxed));
            KernelFault { kind, peer: Peer::from_code(peer), ours, theirs }
        })
    }

    pub fn begun(&self) -> OpCounts {
        let [collectives, p2p] = [status::COLLECTIVES_BEGUN, status::P2P_BEGUN]
            .map(|index| self.word(index).load(Acquire).wrapping_sub(self.first_sequence));
        OpCounts { collectives, p2p }
    }

    pub fn direct_calls(&self) -> u64 {
        self.word(status::DIRECT_CALLS).load(Relaxed).wrapping_sub(self.first_sequence)
    }

    pub fn has_waits(&self) -> bool {
        [0, 2].iter().any(|offset| self.word(status::WAITS + offset).load(Relaxed) != 0)
    }

    /// What kernels have waited for since the last call, with the signature.
    pub fn take_wait(&self, in_collective: bool) -> Option<(Wait, u64)> {
        let at = status::WAITS + if in_collective { 0 } else { 2 };
        let word = self.word(at).swap(0, Acquire);
        (word != 0).then(|| (Wait(word), self.word(at + 1).load(Relaxed)))
    }

    pub fn set_device(&self, device: RankDevice) {
        self.word(DEVICE).store(device.ordinal as u64, Relaxed);
        self.word(CLOCK_KHZ).store(device.clock_khz, Release);
    }

    pub fn device(&self) -> Option<RankDevice> {
        let clock_khz = Some(self.word(CLOCK_KHZ).load(Acquire)).filter(|&khz| khz != 0)?;
        Some(RankDevice { ordinal: self.word(DEVICE).load(Relaxed) as i32, clock_khz })
    }

    /// From the device's clock to Unix time, in nanoseconds.
    pub fn set_clock_offset(&self, offset: i64) {
        self.word(CLOCK_OFFSET).store(offset as u64 | 1, Relaxed);
    }

    pub fn clock_offset(&self) -> Option<i64> {
        Some(self.word(CLOCK_OFFSET).load(Relaxed) as i64).filter(|&offset| offset != 0)
    }

    pub fn calls(&self) -> CallLog<'_> {
        CallLog { words: self.mapping.words(), first_sequence: self.first_sequence }
    }

    fn recent(&self, begun: u64) -> Vec<(u64, u64)> {
        let call = |number| Some((number, self.calls().signature(Traffic::Collectives, number)?));
        (begun.saturating_sub(COMPARED_CALLS)..begun).filter_map(|it| call(it + 1)).collect()
    }

    pub fn state(&self) -> RankState {
        use RankState::*;
        let states = [Live, Failed, Revoked, Destroyed, Aborted, Finalized];
        states.get(self.word(STATE).load(Acquire) as usize).copied().unwrap_or(Failed)
    }

    /// Only the first reason to leave is kept. Returns whether this was it.
    pub fn leave(&self, state: RankState) -> bool {
        let live = RankState::Live as u64;
        self.word(STATE).compare_exchange(live, state as u64, Release, Relaxed).is_ok()
    }

    /// The communicator is gone. Returns whether it was open.
    pub fn close(&self) -> bool {
        self.word(CLOSED).swap(1, Release) == 0
    }

    pub fn is_closed(&self) -> bool {
        self.word(CLOSED).load(Acquire) != 0
    }

    pub fn note_exit(&self) {
        self.word(EXITING).store(1, Release);
    }

    /// Zero at first; `release.rs` gives them their meaning.
    pub fn release_words(&self) -> &[AtomicU64] {
        &self.mapping.words()[RELEASE]
    }

    pub fn count_host_call(&self, begins: bool) {
        self.word(HOST_CALLS_OPEN).fetch_add(if begins { 1 } else { u64::MAX }, Relaxed);
    }

    pub fn begin_host_call(&self, number: u64, is_idle: bool) {
        self.word(HOST_CALLS_BEGUN).fetch_max(2 * (number + 1) + u64::from(is_idle), Relaxed);
    }

    /// For collectives, then for p2p.
    pub fn progress(&self) -> [u64; 2] {
        [0, 1].map(|traffic| self.word(status::PROGRESS + traffic).load(Relaxed))
    }

    pub fn heartbeat(&self, waits_elsewhere: Option<u64>) {
        self.word(HEARTBEAT).store(clock::of_host(), Relaxed);
        self.word(WAITS_ELSEWHERE).store(waits_elsewhere.unwrap_or(0), Relaxed);
    }

    /// True for only the first caller in a stall that has lasted `lasted_ms`.
    pub fn claim_stall(&self, lasted_ms: u64) -> bool {
        let now = clock::of_host();
        let is_new = |at| (at == 0 || now.saturating_sub(at) > lasted_ms).then_some(now);
        self.word(STALL_REPORTED_AT).fetch_update(Relaxed, Relaxed, is_new).is_ok()
    }

    pub fn set_cause(&self, cause: &Cause) {
        let mut cause = cause.clone();
        shorten(&mut cause.text, LONGEST_CAUSE);
        cause.first.iter_mut().for_each(|first| shorten(first, LONGEST_FIRST_CAUSE));
        self.write(CAUSE, &cause);
    }

    pub fn set_first_cause(&self, mut first: Option<FirstCause>) {
        first.iter_mut().for_each(|first| shorten(&mut first.text, LONGEST_FIRST_CAUSE));
        self.write(FIRST_CAUSE, &first);
    }

    pub fn set_waits(&self, waits: &[Waiting]) {
        self.write(WAITING, &waits);
    }

    /// A seqlock with one writer: the area's first word is odd during a write.
    fn write(&self, area: Range<usize>, value: &impl Serialize) {
        let Some((version, words)) = self.mapping.words()[area].split_first() else { return };
        let mut buffer = vec![0u64; words.len()];
        if postcard::to_slice(value, buffer.as_mut_bytes()).is_ok() {
            version.fetch_add(1, Relaxed);
            fence(Release);
            words.iter().zip(buffer).for_each(|(word, value)| word.store(value, Relaxed));
            version.fetch_add(1, Release);
        }
    }

    fn read<T: DeserializeOwned>(&self, area: Range<usize>) -> Option<T> {
        let (version, words) = self.mapping.words()[area].split_first()?;
        for _ in 0..8 {
            let before = version.load(Acquire);
            let buffer: Vec<_> = words.iter().map(|word| word.load(Relaxed)).collect();
            fence(Acquire);
            if before % 2 == 0 && version.load(Relaxed) == before {
                return postcard::from_bytes(buffer.as_bytes()).ok();
            }
            std::thread::yield_now();
        }
        None
    }

    /// All but who the rank is, with the latest `entries` of its flight recorder.
    pub fn snapshot(&self, local: &[usize], is_dead: bool, entries: usize) -> Snapshot {
        let state = match self.state() {
            RankState::Live if is_dead && self.word(EXITING).load(Acquire) != 0 => {
                RankState::Exited
            }
            RankState::Live if is_dead => RankState::Died,
            RankState::Finalized if self.is_closed() => RankState::Destroyed,
            state => state,
        };
        let begun = self.begun();
        let journal = self.recorder().snapshot(begun, local, entries);
        let host_calls = self.word(HOST_CALLS_BEGUN).load(Relaxed);
        let is_done = journal.finished == begun;
        let mut waits: Vec<Waiting> = self.read(WAITING).unwrap_or_default();
        // One-sided calls are not counted.
        waits.retain(|wait| !is_done || (is_one_sided(wait.signature) && wait.is_fresh()));
        let unheard = clock::of_host().saturating_sub(self.word(HEARTBEAT).load(Relaxed));
        // A page of zeroes reads as a cause with no text.
        let cause = || self.read::<Cause>(CAUSE).filter(|cause| !cause.text.is_empty());
        Snapshot {
            first_local: local.first().copied(),
            state,
            closed: is_dead || self.is_closed(),
            silent: state == RankState::Live && unheard >= SILENCE,
            cause: (state == RankState::Failed).then(cause).flatten(),
            caller: match self.recorder().caller() {
                Caller::Synchronizing => Caller::Synchronizing,
                caller if self.word(HOST_CALLS_OPEN).load(Relaxed) == 0 => caller,
                _ => Caller::HostCall,
            },
            first_cause: self.read(FIRST_CAUSE).flatten(),
            host_calls: host_calls / 2,
            idle_in_host_call: host_calls % 2 == 1,
            waits,
            waits_elsewhere: Some(self.word(WAITS_ELSEWHERE).load(Relaxed)).filter(|&n| n != 0),
            recent: self.recent(begun.collectives),
            ..journal
        }
    }
}

fn shorten(text: &mut String, bytes: usize) {
    text.truncate((0..=bytes).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0));
}
