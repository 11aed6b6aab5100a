//! Checks each operation's arguments, plans it, and adds it to the thread's group.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::log_lines::{self, CallFields};
use super::work_list::{self, RemoteEnds};
use super::{copy_call, group, overlap};
use crate::algo::{self, Call, DataType, P2pCall, Selection};
use crate::comm::{Comm, Engine, Progress};
use crate::device::Stream;
use crate::error::{Error, Result};
use crate::kernel_abi::{Address, BLOCK_THREADS};
use crate::log;
use crate::profiler::{CollectiveInfo, GroupEvents, P2pInfo};

/// One side of an uneven all-to-all: each rank's count and offset, in elements.
#[derive(Clone, Copy)]
pub struct Extents<'a> {
    pub buffer: Address,
    pub counts: &'a [usize],
    pub offsets: &'a [usize],
}

impl Extents<'_> {
    /// By rank. Only an empty part's offset is unchecked.
    fn parts(self, data_type: DataType) -> impl Iterator<Item = Range<Address>> + Clone {
        self.counts.iter().zip(self.offsets).map(move |(&count, &offset)| {
            let offset = if count == 0 { 0 } else { offset as u64 * data_type.bytes() };
            self.buffer + offset..self.buffer + offset + count as u64 * data_type.bytes()
        })
    }
}

/// What a caller may add to a collective.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    /// A buffer like the output, which is added to the result.
    pub bias: Option<Address>,
    pub most_blocks: Option<u32>,
    /// Whether its `CTAPolicy` asks for no blocks.
    pub zero_ctas: Option<bool>,
    /// An event of the caller's, to record when the launch is next in its stream.
    pub event: Option<usize>,
    pub profiler_tag: u64,
}

/// Checks that `count` elements fit at `buffer`, and returns their size.
fn span(name: &str, buffer: Address, count: u64, times: u64, data_type: DataType) -> Result<u64> {
    let bytes = count.checked_mul(times).and_then(|count| count.checked_mul(data_type.bytes()));
    let fits = |&bytes: &u64| bytes <= i64::MAX as u64 && buffer.checked_add(bytes).is_some();
    match bytes.filter(fits) {
        None => Err(Error::argument(format!(
            "the size of the {name} buffer overflows with {count} elements of {}; check the count",
            data_type.name()
        ))),
        Some(1..) if buffer == 0 => Err(Error::argument(format!(
            "the {name} buffer is NULL; pass one of {} elements",
            count * times
        ))),
        Some(bytes) => Ok(bytes),
    }
}

impl Comm {
    /// Checks that `rank` names a rank. `role` says what the call uses it for.
    pub fn rank_in_range(&self, role: &str, rank: i64) -> Result<usize> {
        usize::try_from(rank).ok().filter(|&rank| rank < self.ranks).ok_or_else(|| {
            Error::argument(format!("{role} {rank} is out of range; use 0 to {}", self.ranks - 1))
        })
    }

    pub(super) fn engine_for(&self, stream: Stream) -> Result<&Arc<Engine>> {
        let engine = self.working_engine()?;
        if !engine.has_streams() && stream != Stream::NULL {
            return Err(Error::argument(
                "the host back end has no streams; pass NULL, or check why no GPU is in use \
                 with NCCL_DEBUG=INFO",
            ));
        }
        self.operations.fetch_add(1, Relaxed);
        Ok(engine)
    }

    pub fn collective(
        self: &Arc<Self>,
        call: Call,
        extras: Extras,
        stream: Stream,
    ) -> Result<Progress> {
        let (inputs, outputs) = call.collective.extents(self.ranks as u64, call.root == self.rank);
        let input_bytes = span("send", call.input, call.count, inputs, call.data_type)?;
        let output_bytes = span("receive", call.output, call.count, outputs, call.data_type)?;
        // Every rank must refuse a count that overflows at the root.
        let (inputs, outputs) = call.collective.extents(self.ranks as u64, true);
        span("root's", 1, call.count, inputs.max(outputs), call.data_type)?;
        if call.overlaps_badly(self.rank, self.ranks) {
            return Err(Error::argument(format!(
                "the send buffer at {:#x} overlaps the receive buffer at {:#x}; keep them apart, \
                 or work in place, with {}",
                call.input,
                call.output,
                call.collective.in_place_form()
            )));
        }
        if let Some(bias) = extras.bias
            && span("bias", bias, call.count, 1, call.data_type)? > bias.abs_diff(call.output)
        {
            return Err(Error::argument("the bias overlaps the receive buffer; give it its own"));
        }
        let engine = self.engine_for(stream)?;
        if extras.event.is_some() && !engine.has_streams() {
            return Err(Error::argument(
                "the host back end has no events; leave launchCompletionEvent NULL",
            ));
        }
        let agreement = &engine.agreement;
        if call.collective.reduces() {
            agreement.check_reduction(call.data_type)?;
        }
        if log_lines::is_wanted() {
            log_lines::collective(self, &call, stream);
        }
        if call.count == 0 && self.ranks == 1 {
            return Ok(Progress::Done);
        }
        let context = &agreement.context;
        let selection = algo::select(&call, context)?;
        let blocks = if engine.has_streams() { agreement.share } else { 1 };
        // What can fail comes first, so that a call is added whole or not at all.
        // `plan` and `ends` are kilobytes long, so they are never moved, not even into a tuple.
        let mut plan = selection.plan(&call, context);
        if log::wants_info(log::Subsystem::Tuning) {
            log_lines::choice(self, &call, &selection, &plan);
        }
        let mut ends = RemoteEnds::new();
        if let Some(schedule) = &mut plan.schedule {
            work_list::resolve(engine, schedule, &mut ends)?;
        }
        let find = || {
            let input = call.input..call.input + input_bytes;
            self.registered(engine, &[input, call.output..call.output + output_bytes], stream)
        };
        let buffers = plan.can_be_direct().then(find).flatten();
        if buffers.as_ref().is_some_and(|it| it.are_mapped) {
            plan.use_registered(&call, context);
        }
        let describe = |events: &mut GroupEvents| {
            let threads = plan.single(context).map_or(BLOCK_THREADS, |single| single.1);
            let info = CollectiveInfo {
                call,
                algorithm: selection.algorithm.name,
                protocol: plan.op.protocol,
                warps: threads.div_ceil(context.choices.hardware.wave) as u8,
                tag: extras.profiler_tag,
            };
            events.add_collective(info, (self.rank, self.ranks), plan.p2p.is_some());
        };
        let wants_copies = self.wants_zero_ctas(extras.zero_ctas);
        let copies = wants_copies.then(|| copy_call::plan(self, engine, &call)).flatten();
        group::add(self, stream, describe, |work| {
            work.copies.extend(copies.map(|it| (work.collectives.len(), it)));
            work.add_collective((&call, &plan), &ends, buffers.as_ref(), context);
            work.collective_microseconds += selection.cost.total();
            work.additions.extend(extras.bias.map(|bias| algo::addition(&call, bias, blocks)));
            work.events.extend(extras.event);
            work.most_blocks = work.most_blocks.into_iter().chain(extras.most_blocks).min();
        })
    }

    /// How `call` would run, and on how many blocks.
    pub fn selection(&self, call: &Call) -> Result<(Selection, u32)> {
        span("send", 1, call.count, self.ranks as u64, call.data_type)?;
        let agreement = &self.ready_engine()?.agreement;
        let selection = algo::select(call, &agreement.context)?;
        let plan = selection.plan(call, &agreement.context);
        let (channels, wanted) = (u32::from(plan.op.channels), plan.blocks_a_channel());
        Ok((selection, channels * wanted.unwrap_or(1).min(agreement.blocks / channels)))
    }

    /// A send, or a receive. An empty one still pairs up with its counterpart.
    pub fn p2p(
        self: &Arc<Self>,
        sending: bool,
        buffer: Address,
        count: u64,
        data_type: DataType,
        peer: usize,
        stream: Stream,
    ) -> Result<Progress> {
        let name = if sending { "send" } else { "receive" };
        let bytes = span(name, buffer, count, 1, data_type)?;
        let context = &self.engine_for(stream)?.agreement.context;
        if log_lines::is_wanted() {
            let (function, buffers) =
                if sending { ("Send", (buffer, 0)) } else { ("Recv", (0, buffer)) };
            let fields =
                CallFields { function, buffers, count, data_type, operator: 0, root: peer };
            log_lines::call(
                self,
                fields,
                stream,
                format_args!("{name} of {bytes} bytes with rank {peer}"),
            );
        }
        let call = P2pCall { peer, sending, buffer, bytes, signature: bytes };
        let describe = |events: &mut GroupEvents| {
            events.add_p2p([P2pInfo { sending, buffer, count, data_type, peer, tag: 0 }])
        };
        group::add(self, stream, describe, |work| work.add_p2p(call, context))
    }

    /// A send to every rank and a receive from every rank.
    pub fn all_to_all_v(
        self: &Arc<Self>,
        send: Extents,
        receive: Extents,
        data_type: DataType,
        stream: Stream,
    ) -> Result<Progress> {
        let sides = [("send", send, true), ("receive", receive, false)];
        for (name, side, _) in sides {
            for (&count, &offset) in
                side.counts.iter().zip(side.offsets).filter(|(count, _)| **count > 0)
            {
                span(name, side.buffer, count.saturating_add(offset) as u64, 1, data_type)?;
            }
        }
        let is_in_place = send.buffer == receive.buffer;
        overlap::check_uneven(send.parts(data_type), receive.parts(data_type), is_in_place)?;
        let context = &self.engine_for(stream)?.agreement.context;
        if log_lines::is_wanted() {
            let count = send.counts.iter().fold(0, |sum, &it| u64::saturating_add(sum, it as u64));
            let (function, buffers, name) =
                ("AlltoAllv", (send.buffer, receive.buffer), data_type.name());
            let fields = CallFields { function, buffers, count, data_type, operator: 0, root: 0 };
            log_lines::call(
                self,
                fields,
                stream,
                format_args!("alltoallv sending {:?} x {name}", send.counts),
            );
        }
        let calls = sides.into_iter().flat_map(|(_, side, sending)| {
            side.parts(data_type).enumerate().map(move |(peer, part)| {
                let bytes = part.end - part.start;
                P2pCall { peer, sending, buffer: part.start, bytes, signature: bytes }
            })
        });
        let describe = |events: &mut GroupEvents| {
            events.add_p2p(calls.clone().map(
                |P2pCall { peer, sending, buffer, bytes, .. }| P2pInfo {
                    sending,
                    buffer,
                    count: bytes / data_type.bytes(),
                    data_type,
                    peer,
                    tag: 0,
                },
            ));
        };
        group::add(self, stream, describe, |work| {
            calls.clone().for_each(|each| work.add_p2p(each, context))
        })
    }
}
