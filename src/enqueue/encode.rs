//! Shares a launch's blocks among its members, and lays out the kernel's arguments.

use zerocopy::{Immutable, IntoBytes};

use super::one_sided_launch;
use super::short_remote::ShortRemoteLaunch;
use super::work_list::{Member, WorkList, append};
use crate::algo::{self, Class};
use crate::comm::Engine;
use crate::device::{self, Arguments, Event, Kernel, Launch, Stream};
use crate::error::{Error, Result};
use crate::kernel_abi::{
    self, BLOCK_THREADS, P2pOp, Shortcut, Task, Traffic, short_direct, short_remote, single,
};
use crate::kernel_abi::{DIRECT_FEATURES, SCHEDULE_FEATURES, WITH_DIRECT, WITH_P2P, WITH_SIMPLE};

pub struct Encoder {
    arguments: Box<Arguments>,
    tasks: Vec<Task>,
    /// The tasks, then their operations.
    words: Vec<u64>,
}

impl Default for Encoder {
    fn default() -> Self {
        let arguments = Box::new([0; kernel_abi::ARGUMENT_WORDS + 2]);
        Self { arguments, tasks: Vec::new(), words: Vec::new() }
    }
}

impl Encoder {
    /// For `ended` see [`device::Device::launch`].
    pub fn launch(
        &mut self,
        members: &[Member],
        stream: Stream,
        ended: Option<&Event>,
    ) -> Result<()> {
        let engine = &members[0].engine;
        one_sided_launch::launch(members, &mut self.arguments, stream, ended)?;
        let Some(first) = members.iter().find(|it| it.work.is_two_sided()) else { return Ok(()) };
        members.iter().try_for_each(|member| self.launch_copies(member, stream))?;
        self.assign_blocks(members)?;
        if let Some(launch) = self.put_single(&first.work) {
            engine.device.launch(&launch, stream, ended)?;
        } else if let Some(launch) = self.put_short_direct(&first.work) {
            engine.device.launch(&launch, stream, ended)?;
        } else if let Some(launch) = self.put_short_remote(members) {
            engine.device.launch(&launch, stream, ended)?;
            note_launch(members, 1);
        } else {
            let blocks = self.tasks.iter().map(|task| task.blocks).sum();
            let words = self.lay_out(members, stream)?;
            engine.device.launch(
                &self.launch_of(kernel_for(members), words, blocks),
                stream,
                ended,
            )?;
            note_launch(members, u32::MAX);
        }
        members.iter().flat_map(|member| &member.work.additions).try_for_each(|addition| {
            let words = self.put(0, addition);
            engine.device.launch(
                &self.launch_of(Kernel::AddBias, words, addition.blocks),
                stream,
                ended,
            )
        })
    }

    fn launch_of(&self, kernel: Kernel, used_words: usize, blocks: u32) -> Launch<'_> {
        Launch { kernel, arguments: &self.arguments, used_words, blocks, threads: BLOCK_THREADS }
    }

    /// Fills the staging area. The flight recorder does not know this launch, so it is not counted.
    fn launch_copies(&mut self, member: &Member, stream: Stream) -> Result<()> {
        let Member { engine, work, .. } = member;
        let Some(area) = &work.staging else { return Ok(()) };
        let (context, copies) = (&engine.agreement.context, &work.overlaps.copies);
        let task = Task {
            offset: size_of::<Task>() as u32,
            ..new_task(member, Traffic::P2p, copies.len(), context.local.channels)?
        };
        self.words.clear();
        append(&mut self.words, &[task]);
        for copy in copies {
            let target = area.address() + copy.offset;
            append(&mut self.words, &[algo::local_copy(copy.source, target, copy.bytes, context)]);
        }
        let used_words = self.pass_words(engine, stream)?;
        engine.device.launch(&self.launch_of(Kernel::P2p, used_words, task.blocks), stream, None)
    }

    /// If the work needs no work list, writes its arguments and returns its launch.
    fn put_single(&mut self, work: &WorkList) -> Option<Launch<'_>> {
        let &[task @ Task { waiting_blocks: 0, .. }] = &self.tasks[..] else { return None };
        let (kernel, blocks, threads) = if let [op] = &work.collectives[..] {
            let (pattern, threads) = work.single.filter(|_| task.blocks == op.channels as u32)?;
            self.put(single::PATTERN, &pattern);
            self.put(single::COLLECTIVE, op);
            let is_one_shot = pattern.shortcut != Shortcut::None;
            (if is_one_shot { Kernel::OneShot } else { Kernel::Ll }, task.blocks, threads)
        } else {
            let ops = &work.local_p2p;
            let threads = algo::short_p2p_threads(ops, &task.geometry, task.blocks)?;
            // The first block reports to the host, which would slow a sender's fence.
            let with = |sends| ops.iter().filter(move |op| op.is_send() == sends);
            with(false).chain(with(true)).fold(single::P2P_OPS, |at, op| self.put(at, op));
            (Kernel::ShortP2p, ops.iter().map(|op| u32::from(op.channels)).sum(), threads)
        };
        self.put(0, &task);
        Some(Launch { threads, ..self.launch_of(kernel, single::WORDS, blocks) })
    }

    /// The same for one registered collective. It is a work list too, in case a peer cannot follow.
    fn put_short_direct(&mut self, work: &WorkList) -> Option<Launch<'_>> {
        let (&[task], [op], &[Some(short)]) =
            (&self.tasks[..], &work.collectives[..], &work.short_direct[..])
        else {
            return None;
        };
        if task.blocks != u32::from(op.channels) {
            return None;
        }
        let offset = 8 * (short_direct::OP - 1) as u32;
        self.arguments[0] = 0;
        let after = self.put(1, &Task { offset, is_short_direct: 1, ..task });
        let after = self.put(after, &short.plan);
        self.put(after, &work.appendices[size_of_val(op) / 8..]);
        let after = self.put(short_direct::OP, op);
        let words = self.put(after, &work.appendices[..]);
        Some(Launch {
            threads: short.threads,
            ..self.launch_of(Kernel::Direct, words, task.blocks)
        })
    }

    /// The same for work that is one trip to remote ranks.
    fn put_short_remote(&mut self, members: &[Member]) -> Option<Launch<'_>> {
        let [Member { comm, engine, work, .. }] = members else { return None };
        // A profiler would know the launch by its local operations alone.
        if !work.local_p2p.is_empty() && comm.profiler().is_some() {
            return None;
        }
        let (agreement, task) = (&engine.agreement, *self.tasks.first()?);
        let short = ShortRemoteLaunch::of(work, &agreement.context, task, agreement.blocks)?;
        self.put(0, &short.call);
        let after = self.put(short_remote::MESSAGES, short.messages);
        self.put(after, &short.own);
        self.put(short_remote::ENDS, short.ends);
        Some(self.launch_of(Kernel::ShortRemote, short_remote::WORDS, short.blocks))
    }

    /// Writes to the arguments from word `at`, and returns the word after the last.
    fn put(&mut self, at: usize, value: &(impl IntoBytes + Immutable + ?Sized)) -> usize {
        let end = at + size_of_val(value) / 8;
        self.arguments[at..end].as_mut_bytes().copy_from_slice(value.as_bytes());
        end
    }

    /// Every block must be able to run at once, beside those of other ranks on the same GPU.
    fn assign_blocks(&mut self, members: &[Member]) -> Result<()> {
        let name = |member: &Member| member.engine.agreement.name;
        let is_first = |(index, member): &(usize, &Member)| {
            members[..*index].iter().all(|other| name(other) != name(member))
        };
        let communicators = members.iter().enumerate().filter(is_first).count() as u32;

        self.tasks.clear();
        members.iter().try_for_each(|member| self.add_tasks(member, communicators))
    }

    fn add_tasks(&mut self, member: &Member, communicators: u32) -> Result<()> {
        let Member { engine, work, .. } = member;
        let (context, share) = (&engine.agreement.context, engine.agreement.share);
        let (local, remote) = (context.local, context.remote[Class::P2p as usize]);
        let collective_channels = work.collectives.iter().map(|op| op.channels).max().unwrap_or(0);
        let remote_ports = work.remote_ends.len() as u32;
        let fewest_remote_blocks =
            (remote.channels * remote_ports).div_ceil(kernel_abi::MAX_QUEUES);
        if fewest_remote_blocks > share {
            return Err(Error::usage(format!(
                "a group has {remote_ports} remote peers and directions, too many for this GPU; \
                 split it"
            )));
        }

        // Each kind of work: its operations, the blocks that it could use, and those it must have.
        let kinds = [
            (
                work.collectives.len(),
                u32::from(collective_channels).min(work.most_blocks.unwrap_or(u32::MAX)),
                1,
            ),
            (
                work.local_p2p.len(),
                algo::p2p_blocks(&work.local_p2p, context),
                local.channels.div_ceil(kernel_abi::MAX_QUEUES / (2 * local.ranks)),
            ),
            (work.remote_p2p.len(), remote.channels * remote_ports, fewest_remote_blocks),
        ];
        let all_blocks = engine.agreement.blocks.min(share / communicators);
        let pooled = pooled_task(member, all_blocks)?;
        let all_blocks = all_blocks.saturating_sub(pooled.map_or(0, |task| task.blocks));
        let mut budget = all_blocks.min(local.channels);
        // Blocks beyond one for each channel can only help collectives.
        let spare = all_blocks - budget;
        let mut takers = kinds.iter().filter(|kind| kind.0 > 0).count() as u32;
        let mut counts_launch = 1;
        for (kind, (count, most, fewest)) in kinds.into_iter().enumerate() {
            if count == 0 {
                continue;
            }
            let blocks = most.min(budget / takers).max(fewest);
            let room = (budget / takers + spare).min(work.most_blocks.unwrap_or(u32::MAX));
            let wanted = work.blocks_a_channel.filter(|_| kind == 0).unwrap_or(1);
            let blocks_a_channel = wanted.min(room / blocks).max(1);
            let taken = (blocks * blocks_a_channel).saturating_sub(spare).max(blocks);
            (budget, takers) = (budget.saturating_sub(taken), takers - 1);
            let mut task = Task {
                blocks_a_channel: blocks_a_channel as u8,
                ..new_task(member, Traffic::Collectives, count, blocks * blocks_a_channel)?
            };
            if kind > 0 {
                task.traffic = Traffic::P2p;
                task.counts_launch = std::mem::take(&mut counts_launch);
            }
            if kind == 1 {
                let waiting = algo::waiting_blocks(&work.local_p2p, context).max(fewest);
                task.waiting_blocks = if waiting < blocks { waiting as u8 } else { 0 };
            }
            if kind == 2 {
                // There are two ports for each rank at most.
                (task.remote_ports, task.geometry.channels) =
                    (remote_ports as u16, remote.channels);
                task.geometry.slot_bytes[Traffic::P2p as usize] = remote.slot_bytes;
            }
            self.tasks.push(task);
        }
        self.tasks.extend(pooled);
        Ok(())
    }

    /// Returns how many words of the arguments are in use.
    fn lay_out(&mut self, members: &[Member], stream: Stream) -> Result<usize> {
        let Self { words, tasks, .. } = self;
        words.clear();
        words.resize(size_of_val(&tasks[..]) / 8, 0);
        let mut unplaced = tasks.iter_mut();
        let mut place = |words: &[u64], is_empty: bool| {
            if let Some(task) = (!is_empty).then(|| unplaced.next()).flatten() {
                task.offset = size_of_val(words) as u32;
            }
        };
        for Member { engine, work, .. } in members {
            place(words, work.collectives.is_empty());
            append(words, &work.collectives);
            words.extend(&work.appendices);
            place(words, work.local_p2p.is_empty());
            append(words, &work.local_p2p);
            place(words, work.remote_p2p.is_empty());
            let ports = work.remote_p2p.chunk_by(|a, b| a.port == b.port);
            for (port, ops) in (0..).zip(ports) {
                for op in ops {
                    let first = algo::first_chunk(op, &engine.agreement.context);
                    append(words, &[P2pOp { port, ..first.unwrap_or(*op) }]);
                }
            }
            append(words, &work.remote_ends);
            place(words, work.pooled.count() == 0);
            work.pooled.ops(&work.remote_p2p, engine).for_each(|op| append(words, &[op]));
            append(words, &work.pooled.slots);
        }
        u32::try_from(size_of_val(&words[..])).map_err(|_| too_large())?;
        words.as_mut_bytes()[..size_of_val(&tasks[..])].copy_from_slice(tasks.as_bytes());
        self.pass_words(&members[0].engine, stream)
    }

    /// Gets the words to the kernel. Returns how many words of the arguments are in use.
    fn pass_words(&mut self, engine: &Engine, stream: Stream) -> Result<usize> {
        let length = self.words.len();
        if length <= kernel_abi::ARGUMENT_WORDS {
            self.arguments[0] = 0;
            self.arguments[1..=length].copy_from_slice(&self.words);
            return Ok(1 + length);
        }
        self.arguments[0] = engine.spill_area(length)?;
        device::store(&*engine.device, self.arguments[0], &self.words, stream)?;
        Ok(1)
    }
}

/// The kernel waits for its sends on at most so many `channels` of each link.
fn note_launch(members: &[Member], channels: u32) {
    for Member { engine, work, .. } in members.iter().filter(|it| it.capture.is_none()) {
        let sent_on = work.sent_on.iter().map(|&(key, used)| (key, used.min(channels)));
        engine.network.iter().for_each(|network| network.note_launch(sent_on.clone()));
    }
}

pub fn new_task(member: &Member, traffic: Traffic, count: usize, blocks: u32) -> Result<Task> {
    let Member { engine, capture, .. } = member;
    let network = engine.network.as_ref().filter(|_| capture.is_none());
    Ok(Task {
        device_comm: engine.device_comm,
        geometry: engine.agreement.context.local,
        traffic,
        offset: 0,
        count: u32::try_from(count).map_err(|_| too_large())?,
        blocks,
        remote_ports: 0,
        counts_launch: 0,
        blocks_a_channel: 1,
        pool_slots: 0,
        is_short_direct: 0,
        waiting_blocks: 0,
        unused: [0; 2],
        launch: network.map_or(u64::MAX, |network| network.next_launch()),
    })
}

/// It takes the share of the blocks that its bytes have among the sends and receives, and at most half
/// beside a large collective.
fn pooled_task(member: &Member, all_blocks: u32) -> Result<Option<Task>> {
    let (work, context) = (&member.work, &member.engine.agreement.context);
    let pool_slots = work.pooled.slots.len() as u32;
    if pool_slots == 0 {
        return Ok(None);
    }
    let bytes = |op: &P2pOp| op.bytes as f64;
    let long = work.remote_p2p.iter().filter(|op| algo::first_chunk(op, context).is_some());
    let share = long.map(bytes).sum::<f64>() / work.p2p_ops().map(bytes).sum::<f64>();
    let others =
        1 + u32::from(!work.collectives.is_empty()) + u32::from(!work.local_p2p.is_empty());
    let has_large = !work.collectives.is_empty() && work.blocks_a_channel > Some(1);
    let most = if has_large { all_blocks / 2 } else { all_blocks.saturating_sub(others) };
    let blocks = ((share * f64::from(all_blocks)) as u32).min(most);
    let blocks = blocks.clamp(pool_slots.div_ceil(kernel_abi::MAX_QUEUES), pool_slots);
    let mut task =
        Task { pool_slots, ..new_task(member, Traffic::P2p, work.pooled.count(), blocks)? };
    let remote = context.remote[Class::Pooled as usize];
    task.geometry.channels = remote.channels;
    task.geometry.slot_bytes[Traffic::P2p as usize] = remote.slot_bytes;
    Ok(Some(task))
}

/// The smallest kernel that has the features that the members' work needs.
pub fn kernel_for(members: &[Member]) -> Kernel {
    let needs = members.iter().fold(0, |needs, member| needs | member.work.features());
    match needs {
        WITH_P2P => Kernel::P2p,
        WITH_SIMPLE => Kernel::Simple,
        SCHEDULE_FEATURES => Kernel::Schedule,
        _ if needs & WITH_DIRECT != 0 && needs & !DIRECT_FEATURES == 0 => Kernel::Direct,
        _ => Kernel::Generic,
    }
}

fn too_large() -> Error {
    Error::usage("a group holds tens of millions of operations; split it")
}
