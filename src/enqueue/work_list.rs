//! One communicator's operations in a group, as the kernels will read them.

use std::sync::Arc;

use arrayvec::ArrayVec;
use zerocopy::{Immutable, IntoBytes};

use super::copy_call::CopyCall;
use super::one_sided_call::OneSidedCall;
use super::one_trip::OneTripMessages;
use super::overlap::{Overlaps, Ranges};
use super::pooled::PooledOps;
use crate::algo::{self, Call, Class, P2pCall, Plan, PlanContext, Reach, Schedule, ShortDirect};
use crate::comm::{Comm, Engine};
use crate::device::{Capture, Stream};
use crate::error::{Error, Result};
use crate::health::IssuedOp;
use crate::kernel_abi::{self, Access, P2pOp, Pattern, RemoteEnd, WITH_P2P, WITH_RAILS};
use crate::mem::registry::RegisteredBuffers;
use crate::mem::{Registration, StagingArea};
use crate::transport::net::FifoKey;

/// One communicator's part in a group.
pub struct Member {
    pub comm: Arc<Comm>,
    pub engine: Arc<Engine>,
    pub work: Box<WorkList>,
    pub capture: Option<Capture>,
}

#[derive(Default)]
pub struct WorkList {
    pub collectives: Vec<kernel_abi::CollectiveOp>,
    pub collective_microseconds: f64,
    /// The most blocks that any collective wants on a channel; `None` if one cannot share it.
    pub blocks_a_channel: Option<u32>,
    /// The first collective's [`Plan::single`].
    pub single: Option<(Pattern, u32)>,
    /// Each collective's [`Plan::short_direct`].
    pub short_direct: Vec<Option<ShortDirect>>,
    /// The collectives that may run on the copy engines, each with its index.
    pub copies: Vec<(usize, CopyCall)>,
    /// The first collective's [`Plan::one_trip`].
    pub one_trip: OneTripMessages,
    /// Whether some collective is made of sends and receives.
    pub has_pairwise: bool,
    /// The collectives' schedules, and their direct forms with the peers' addresses.
    pub appendices: Vec<u64>,
    /// These keep the peers' addresses valid.
    pub registrations: Vec<Arc<Registration>>,
    /// In the order of their calls. They run before all the rest.
    pub one_sided: Vec<OneSidedCall>,
    pub local_p2p: Vec<P2pOp>,
    pub remote_p2p: Vec<P2pOp>,
    /// One for each port of the remote sends and receives.
    pub remote_ends: Vec<RemoteEnd>,
    pub pooled: PooledOps,
    /// For each all-to-all by rail, where in the appendices its ends belong.
    rail_ends: Vec<usize>,
    /// The remote links that the launch sends on, each with how many of its channels.
    pub sent_on: Vec<(FifoKey, u32)>,
    /// The sends that go from copies, and the memory that holds those.
    pub overlaps: Overlaps,
    pub staging: Option<Arc<StagingArea>>,
    /// They run after all the rest.
    pub additions: Vec<kernel_abi::AddArguments>,
    /// The caller's events, to record when the launch is next in its stream.
    pub events: Vec<usize>,
    /// The caller's limit on the blocks for the collectives.
    pub most_blocks: Option<u32>,
    pub streams: Vec<Stream>,
}

/// The ends of a schedule's remote links.
pub type RemoteEnds = ArrayVec<[RemoteEnd; 2], { kernel_abi::MAX_LINKS }>;

/// Gets the schedule its memory and its links.
pub fn resolve(engine: &Engine, schedule: &mut Schedule, ends: &mut RemoteEnds) -> Result<()> {
    if schedule.uses_scratch() {
        schedule.header.scratch = engine.scratch()?;
    }
    for &(peer, used) in &schedule.remote {
        let end = |sending: bool| match used[usize::from(sending)] {
            true => {
                engine.remote_end(FifoKey { peer: peer.into(), class: schedule.class, sending })
            }
            false => Ok(RemoteEnd::default()),
        };
        ends.push([end(false)?, end(true)?]);
    }
    Ok(())
}

pub fn append(words: &mut Vec<u64>, items: &[impl IntoBytes + Immutable]) {
    let start = words.len();
    words.resize(start + size_of_val(items) / 8, 0);
    words[start..].as_mut_bytes().copy_from_slice(items.as_bytes());
}

impl WorkList {
    /// `buffers` are those on which the plan's direct form rests.
    pub fn add_collective(
        &mut self,
        (call, plan): (&Call, &Plan),
        ends: &RemoteEnds,
        buffers: Option<&RegisteredBuffers>,
        context: &PlanContext,
    ) {
        let mut op = plan.op;
        if let Some(schedule) = &plan.schedule {
            op.appendix = self.next_appendix();
            append(&mut self.appendices, &[schedule.header]);
            append(&mut self.appendices, &schedule.steps);
            append(&mut self.appendices, ends);
            let key = |peer| FifoKey { peer, class: schedule.class, sending: true };
            let targets = schedule.remote.iter().filter(|link| link.1[1]);
            self.sent_on.extend(targets.map(|link| (key(link.0.into()), op.channels.into())));
            if schedule.header.rail_hosts > 0 {
                self.rail_ends.push(self.appendices.len());
                context
                    .rail()
                    .for_each(|_| append(&mut self.appendices, &[RemoteEnd::default(); 2]));
            }
        }
        if let (Some(direct), Some(buffers)) = (&plan.direct, buffers) {
            op.appendix = self.next_appendix();
            append(&mut self.appendices, &[*direct]);
            for rank in 0..context.placement.ranks() {
                append(&mut self.appendices, &[buffers.view_for(rank)]);
            }
        }
        for registration in buffers.into_iter().flat_map(RegisteredBuffers::registrations) {
            if !self.registrations.iter().any(|known| Arc::ptr_eq(known, registration)) {
                self.registrations.push(registration.clone());
            }
        }
        let blocks = plan.blocks_a_channel();
        if self.collectives.is_empty() {
            (self.single, self.blocks_a_channel) = (plan.single(context), blocks);
            if let Some((trip, schedule)) = plan.one_trip.zip(plan.schedule.as_ref()) {
                self.one_trip.set(trip, schedule, ends, context.rank);
            }
        }
        self.blocks_a_channel = self.blocks_a_channel.zip(blocks).map(|(a, b)| a.max(b));
        self.collectives.push(op);
        self.short_direct.push(plan.short_direct(call, context));
        self.has_pairwise |= plan.p2p.is_some();
        plan.p2p_calls().for_each(|call| self.add_p2p(call, context));
    }

    /// The encoder refuses a group so large that this wraps.
    fn next_appendix(&self) -> u32 {
        (1 + size_of_val(&self.appendices[..])) as u32
    }

    pub fn add_p2p(&mut self, call: P2pCall, context: &PlanContext) {
        match algo::p2p_op(call, context) {
            (Reach::Local, op) => self.local_p2p.push(op),
            (Reach::Remote, op) => self.remote_p2p.push(op),
        }
    }

    /// Puts the sends and receives in the kernels' order, once the group has all of them.
    pub fn complete(&mut self, engine: &Engine) -> Result<()> {
        if !self.local_p2p.is_empty() {
            self.local_p2p.sort_by_key(|op| op.port);
            let local_rank = engine.agreement.context.local.rank;
            pair_own_p2p(&mut self.local_p2p, local_rank as usize)?;
        }
        // The kernels begin with the first ports.
        let context = &engine.agreement.context;
        self.remote_p2p.sort_by_key(|op| (!op.is_send(), algo::distance(op, context)));
        for port in self.remote_p2p.chunk_by(|a, b| a.port == b.port) {
            let key =
                FifoKey { peer: port[0].peer(), class: Class::P2p, sending: port[0].is_send() };
            self.remote_ends.push(engine.remote_end(key)?);
            self.sent_on.extend(key.sending.then_some((key, u32::MAX)));
        }
        if self.collectives.len() > 1 || !self.local_p2p.is_empty() {
            for (op, short) in self.collectives.iter_mut().zip(&self.short_direct) {
                if short.is_some_and(|it| it.is_needed) {
                    (op.access, op.appendix) = (Access::Unregistered, 0);
                }
            }
        }
        self.pooled.find(&self.remote_p2p, engine)?;
        self.link_rails(engine)
    }

    fn link_rails(&mut self, engine: &Engine) -> Result<()> {
        let context = &engine.agreement.context;
        for &at in &self.rail_ends {
            let places =
                self.appendices[at..].as_mut_bytes().chunks_mut(2 * size_of::<RemoteEnd>());
            for (peer, place) in context.rail().zip(places).filter(|it| it.0 != context.rank) {
                let [from, to] =
                    [false, true].map(|sending| FifoKey { peer, class: Class::Rail, sending });
                place
                    .copy_from_slice([engine.remote_end(from)?, engine.remote_end(to)?].as_bytes());
                self.sent_on.push((to, 1));
            }
        }
        Ok(())
    }

    /// What a kernel needs to run it all.
    pub fn features(&self) -> u32 {
        let p2p = self.p2p_ops().next().map_or(0, |_| WITH_P2P);
        let rails = if self.rail_ends.is_empty() { 0 } else { WITH_RAILS };
        self.collectives.iter().fold(p2p | rails, |needs, op| needs | op.features())
    }

    /// Whether it has anything but one-sided calls.
    pub fn is_two_sided(&self) -> bool {
        !self.collectives.is_empty() || self.p2p_ops().next().is_some()
    }

    pub fn p2p_ops(&self) -> impl Iterator<Item = &P2pOp> {
        self.local_p2p.iter().chain(&self.remote_p2p)
    }

    /// After [`Self::complete`]. `written` is what the whole group receives into.
    pub fn stage_overlaps(&mut self, engine: &Engine, written: &Ranges) -> Result<()> {
        let Self { local_p2p, remote_p2p, overlaps, .. } = self;
        let bytes = overlaps.find(local_p2p.iter().chain(&*remote_p2p), written);
        if bytes > 0 {
            let area = engine.staging.take(bytes).map_err(|error| {
                error.within(format_args!(
                    "a group receives into {bytes} bytes that it also sends, and cannot copy them \
                     first (separate buffers need no copy)"
                ))
            })?;
            overlaps.redirect(local_p2p.iter_mut().chain(remote_p2p), area.address());
            self.staging = Some(area);
        }
        Ok(())
    }

    pub fn issued(&self, context: &PlanContext) -> impl Iterator<Item = IssuedOp> {
        let issued =
            |op: &P2pOp, peer| IssuedOp::P2pOp { peer, sending: op.is_send(), bytes: op.bytes };
        let local = move |each: &P2pOp| issued(each, context.ranks_on_host()[each.peer()].into());
        let collectives = self.collectives.iter();
        collectives
            .map(|op| IssuedOp::Collective { signature: op.signature })
            .chain(self.local_p2p.iter().map(local))
            .chain(self.remote_p2p.iter().map(move |each| issued(each, each.peer())))
    }

    pub fn clear(&mut self) {
        self.collectives.clear();
        self.short_direct.clear();
        self.copies.clear();
        (self.collective_microseconds, self.single) = (0.0, None);
        self.appendices.clear();
        self.registrations.clear();
        self.one_sided.clear();
        self.local_p2p.clear();
        self.remote_p2p.clear();
        self.remote_ends.clear();
        self.one_trip.clear();
        self.has_pairwise = false;
        self.pooled.clear();
        self.rail_ends.clear();
        self.sent_on.clear();
        self.overlaps.clear();
        self.staging = None;
        self.additions.clear();
        self.events.clear();
        self.most_blocks = None;
        self.streams.clear();
    }
}

/// Turns each send to this rank itself, and its receive, into one local copy.
fn pair_own_p2p(sorted: &mut Vec<P2pOp>, local_rank: usize) -> Result<()> {
    let start_of = |port| sorted.partition_point(|op| op.port < port);
    let receives =
        start_of(kernel_abi::port(local_rank, false))..start_of(kernel_abi::port(local_rank, true));
    let sends = receives.end..start_of(kernel_abi::port(local_rank, true) + 1);
    if sends.len() != receives.len() {
        return Err(Error::usage(format!(
            "a group has {} sends to this rank itself and {} receives from it; put each pair in \
             one group",
            sends.len(),
            receives.len()
        )));
    }
    for (send, receive) in sends.zip(receives.clone()) {
        let (sent, wanted) = (sorted[send].bytes, sorted[receive].bytes);
        if sent != wanted {
            return Err(Error::usage(format!(
                "a send of {sent} bytes to this rank itself meets a receive of {wanted}; make them \
                 equal"
            )));
        }
        sorted[send].target = sorted[receive].target;
    }
    sorted.drain(receives);
    Ok(())
}
