//! Launches a group: one kernel for each GPU, whatever communicators and streams it spans.

use std::sync::Arc;
use std::time::Duration;

use super::connect::{is_connecting, wait_for_links};
use super::copy_launch;
use super::encode::Encoder;
use super::overlap::Ranges;
use super::work_list::{Member, WorkList};
use crate::comm::{Comm, Engine, Progress};
use crate::device::Stream;
use crate::error::{Error, Result};
use crate::health::{self, Caller};
use crate::mem::gate;
use crate::os;
use crate::profiler::{CommProfiler, GroupEvents};

/// How long a non-blocking call waits for its links. Most connect long before.
const NON_BLOCKING_WAIT: Duration = Duration::from_secs(1);

/// Keeps its buffers between groups, so that a call allocates nothing.
#[derive(Default)]
pub struct Launcher {
    members: Vec<Member>,
    #[expect(clippy::vec_box, reason = "a box is cheaper to hand to a member")]
    spare: Vec<Box<WorkList>>,
    encoder: Encoder,
    written: Ranges,
    /// For the members that have a profiler.
    profiled: Vec<GroupEvents>,
}

impl Launcher {
    pub fn work_of(&mut self, comm: &Arc<Comm>, stream: Stream) -> Result<&mut WorkList> {
        let index = self.members.iter().position(|member| Arc::ptr_eq(&member.comm, comm));
        let index = index.unwrap_or(self.members.len());
        if index == self.members.len() {
            let (engine, work) = (comm.engine()?.clone(), self.spare.pop().unwrap_or_default());
            self.members.push(Member { comm: comm.clone(), engine, work, capture: None });
        }
        let work = &mut self.members[index].work;
        if !work.streams.contains(&stream) {
            work.streams.push(stream);
        }
        Ok(work)
    }

    #[cold]
    pub fn events_of(
        &mut self,
        profiler: &Arc<CommProfiler>,
        engine: &Engine,
        stream: Stream,
        depth: u32,
    ) -> &mut GroupEvents {
        let known = self.profiled.iter().position(|events| Arc::ptr_eq(&events.profiler, profiler));
        let index = known.unwrap_or_else(|| {
            // The launch asks again, and reports any error.
            let capture =
                engine.device.streams().and_then(|streams| streams.capture(stream).ok()?);
            self.profiled.push(GroupEvents::new(profiler, depth, capture.is_some()));
            self.profiled.len() - 1
        });
        self.profiled[index].set_stream(stream);
        &mut self.profiled[index]
    }

    pub fn clear(&mut self) {
        self.profiled.clear();
        for Member { mut work, .. } in self.members.drain(..) {
            work.clear();
            self.spare.push(work);
        }
    }

    fn prepare(&mut self) -> Result<()> {
        self.members
            .iter_mut()
            .try_for_each(|member| member.prepare().map_err(|error| member.report(error)))
    }

    /// In microseconds.
    pub fn estimate(&mut self) -> Result<f64> {
        self.prepare()?;
        let each = |Member { engine, work, .. }: &Member| {
            let costs = &engine.agreement.context.costs;
            costs.launch(work.collective_microseconds, &work.local_p2p, &work.remote_p2p)
        };
        Ok(self.members.iter().map(each).fold(0.0, f64::max))
    }

    /// Nothing runs unless every member is in order.
    /// With `may_defer`, one that must wait long for its links goes on in the background.
    pub fn launch(&mut self, may_defer: bool) -> Result<Progress> {
        self.profiled.iter().for_each(GroupEvents::end_calls);
        self.prepare()?;
        if self.members.iter().any(is_connecting) {
            // Another thread has another per-thread stream, and may find a capture ended.
            let is_bound =
                |it: &Member| it.capture.is_some() || it.work.streams.contains(&Stream::PER_THREAD);
            let may_defer = may_defer && !self.members.iter().any(is_bound);
            let patience = if may_defer { NON_BLOCKING_WAIT } else { Duration::MAX };
            if !wait_for_links(&self.members, patience)? {
                return std::mem::take(self).launch_in_background().map(|()| Progress::Started);
            }
        }
        self.launch_prepared().map(|()| Progress::Done)
    }

    #[cold]
    fn launch_in_background(mut self) -> Result<()> {
        let in_progress = Vec::from_iter(self.members.iter().map(|it| it.comm.defer_launch()));
        let launch = move || {
            let outcome =
                wait_for_links(&self.members, Duration::MAX).and_then(|_| self.launch_prepared());
            for Member { engine, .. } in self.members.drain(..) {
                engine.health.note_caller(Caller::Outside);
                // No call is left to return it.
                if let (Err(error), false) = (&outcome, engine.health.has_left()) {
                    engine.health.fail(error.clone());
                }
            }
            drop(in_progress);
        };
        os::spawn("launch", launch).map(drop)
    }

    fn launch_prepared(&mut self) -> Result<()> {
        self.written.set_to_targets(self.members.iter().flat_map(|it| it.work.p2p_ops()));
        for member in &mut self.members {
            let staged = member.work.stage_overlaps(&member.engine, &self.written);
            staged.map_err(|error| member.report(error))?;
        }
        for Member { engine, work, capture, .. } in &self.members {
            engine.health.note_launch(work.issued(&engine.agreement.context), capture.is_some());
            engine.network.iter().for_each(|network| network.wake());
        }
        self.profiled.iter_mut().for_each(|events| announce_launch(events, &self.members));
        let mut outcome = Ok(());
        let mut rest = &mut self.members[..];
        while !rest.is_empty() {
            let count = gather_companions(rest);
            let (together, later) = rest.split_at_mut(count);
            if let Err(error) = launch_together(together, &mut self.encoder) {
                // Peers may already wait for this launch, so they must hear that it failed.
                for member in together {
                    member.engine.health.fail(error.clone());
                    outcome = outcome.and(member.engine.health.check());
                }
            }
            rest = later;
        }
        self.profiled.iter_mut().for_each(GroupEvents::after_launch);
        outcome?;
        // On the host the work is done by now, and a call returns its own failure.
        let mut finished = self.members.iter().filter(|member| !member.engine.has_streams());
        finished.try_for_each(|member| {
            if member.work.local_p2p.iter().any(|op| op.is_send()) {
                member.engine.health.check_receivers();
            }
            member.comm.check_completed().map_err(|error| member.report(error))
        })
    }
}

impl Member {
    fn report(&self, error: Error) -> Error {
        health::report(self.comm.blame(error))
    }

    fn prepare(&mut self) -> Result<()> {
        self.comm.working_engine()?;
        self.work.complete(&self.engine)?;
        if let Some(streams) = self.engine.device.streams() {
            self.capture = streams.capture(self.work.streams[0])?;
            for &stream in &self.work.streams[1..] {
                if streams.capture(stream)?.map(|capture| capture.id) != self.capture_id() {
                    return Err(Error::usage(
                        "a group's streams are not all in the same capture; capture all or none",
                    ));
                }
            }
        }
        Ok(())
    }

    fn capture_id(&self) -> Option<u64> {
        self.capture.map(|capture| capture.id)
    }

    fn shares_launch_with(&self, other: &Self) -> bool {
        let (own, others) = (self.engine.device.info(), other.engine.device.info());
        (own.backend, own.ordinal) == (others.backend, others.ordinal)
            && self.capture_id() == other.capture_id()
    }
}

#[cold]
fn announce_launch(events: &mut GroupEvents, members: &[Member]) {
    let is_own = |member: &&Member| {
        member.comm.profiler().is_some_and(|it| Arc::ptr_eq(it, &events.profiler))
    };
    let Some(Member { engine, work, capture, .. }) = members.iter().find(is_own) else { return };
    // The kernels add up the first list, without the parts of collectives.
    let first = [&work.local_p2p, &work.remote_p2p].into_iter().find(|ops| !ops.is_empty());
    let p2p_bytes =
        first.map(|ops| ops.iter().filter(|op| op.signature == op.bytes).map(|op| op.bytes).sum());
    let kept = events.before_launch(work.streams[0], capture.is_some(), p2p_bytes);
    if let (Some(kept), Some(streams), Some(capture)) = (kept, engine.device.streams(), *capture) {
        // A failure only costs the replays their events.
        let _ = streams.keep(capture, kept);
    }
}

/// Moves the members that share the first one's launch to the front, and counts them.
fn gather_companions(members: &mut [Member]) -> usize {
    let mut count = 1;
    for index in 1..members.len() {
        if members[index].shares_launch_with(&members[0]) {
            members[count..=index].rotate_right(1);
            count += 1;
        }
    }
    count
}

/// The kernel runs on the first stream; the others join it before and follow it after.
fn launch_together(members: &[Member], encoder: &mut Encoder) -> Result<()> {
    let first = &members[0];
    let (main, capture) = (first.work.streams[0], first.capture);
    let (Some(streams), Some(order)) =
        (first.engine.device.streams(), &first.engine.memory.launches)
    else {
        return encoder.launch(members, main, None);
    };
    let orders = || {
        members
            .iter()
            .filter_map(|member| Some((&member.engine, member.engine.memory.launches.as_ref()?)))
    };
    let others =
        || members.iter().flat_map(|member| &member.work.streams).filter(|&&stream| stream != main);

    let copying = copy_launch::sole_member(members);
    let _passing = gate::pass();
    others().try_for_each(|&other| streams.chain(&order.events.chain, other, main))?;
    orders().try_for_each(|(engine, order)| order.before_launch(engine, streams, main, capture))?;
    if let Some(capture) = capture {
        let mut registrations = members.iter().flat_map(|member| &member.work.registrations);
        registrations
            .try_for_each(|registration| order.keep_in_graph(streams, capture, registration))?;
        for Member { engine, work, .. } in members {
            engine.memory.launches.iter().for_each(|order| order.watch_buffers(capture, work));
        }
        let mut calls = copying.iter().flat_map(|member| &member.work.copies);
        calls.try_for_each(|(_, call)| streams.keep(capture, call.window.clone()))?;
        let mut areas = members.iter().flat_map(|member| &member.work.staging);
        areas.try_for_each(|area| streams.keep(capture, area.clone()))?;
    }
    let mut events = members.iter().flat_map(|member| &member.work.events);
    events.try_for_each(|&event| streams.record_foreign(event, main))?;
    // Some kernels may have been enqueued even if this fails, and they keep memory in use.
    let ended = capture.is_none().then_some(&order.events.finished);
    let launched = match copying {
        Some(member) => copy_launch::launch(member, encoder, main, ended),
        None => encoder.launch(members, main, ended),
    };
    let noted = orders().enumerate().try_for_each(|(index, (_, order))| {
        order.after_launch(streams, main, capture, index == 0 && launched.is_ok())
    });
    launched.and(noted)?;
    others().try_for_each(|&other| streams.chain(&order.events.chain, main, other))
}
