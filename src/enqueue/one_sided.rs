//! Checks the arguments of puts, signals and waits, and adds them to the thread's group.

use std::sync::Arc;

use super::group;
use super::log_lines::{self, CallFields};
use super::one_sided_call::{OneSidedCall, OneSidedKind};
use crate::algo::DataType;
use crate::comm::{Comm, Engine, Progress};
use crate::device::Stream;
use crate::error::{Error, Result};
use crate::health::SignalArea;
use crate::kernel_abi::{Address, MAX_LINKS, OneSidedOp};
use crate::mem::{WindowSpan, registry};

/// One of the signals that this rank and a peer have for each other.
#[derive(Clone, Copy)]
pub struct SignalName {
    pub peer: i32,
    pub context: i32,
    pub signal: i32,
}

/// Bytes of this rank's, and where in the peer's window they go.
#[derive(Clone, Copy)]
pub struct PutCall {
    pub source: Address,
    pub bytes: u64,
    pub window: Address,
    pub offset: u64,
}

fn word_at(page: Address, number: usize) -> Address {
    page + 8 * number as u64
}

impl Comm {
    /// Raises the peer's signal, once the data of `put` is there.
    pub fn put(
        self: &Arc<Self>,
        put: Option<PutCall>,
        signal: SignalName,
        stream: Stream,
    ) -> Result<Progress> {
        let engine = self.engine_for(stream)?;
        let mut call = self.one_sided_call(engine, signal, true)?;
        put.map(|put| self.add_data(engine, &mut call, put)).transpose()?;
        let function = if put.is_some() { "PutSignal" } else { "Signal" };
        self.add_one_sided(engine, function, vec![call], stream)
    }

    /// Holds the stream until so many more of each signal have come.
    pub fn wait_for_signals(
        self: &Arc<Self>,
        waits: impl Iterator<Item = (SignalName, i32)>,
        stream: Stream,
    ) -> Result<Progress> {
        let engine = self.engine_for(stream)?;
        let calls = waits.map(|(signal, count)| {
            if count <= 0 {
                return Err(Error::argument(format!(
                    "opCnt is {count}; wait for 1 signal or more"
                )));
            }
            let mut call = self.one_sided_call(engine, signal, false)?;
            call.op.bytes = count as u64;
            Ok(call)
        });
        self.add_one_sided(engine, "WaitSignal", calls.collect::<Result<_>>()?, stream)
    }

    /// With no data yet.
    fn one_sided_call(
        &self,
        engine: &Engine,
        signal: SignalName,
        sending: bool,
    ) -> Result<OneSidedCall> {
        let (health, area, own) = (&engine.health, &engine.health.signals, engine.status_page);
        let rank = self.rank_in_range("peer", signal.peer.into())?;
        let slot = area.shape.slot(signal.context, signal.signal)?;
        let peer = health.local_rank_of(rank).unwrap_or(MAX_LINKS + rank) as u16;
        let mut op = OneSidedOp { slot, signals: 1, rank: rank as u16, peer, ..Default::default() };
        let is_direct = engine.puts_directly(rank);
        if !is_direct {
            op.gone = word_at(own, area.broken(rank, sending));
        }
        if is_direct || !sending {
            op.count = engine.puts.arguments().state + area.count_at(rank, slot, sending);
        }
        let kind = if !sending {
            op.signal = word_at(own, area.arrived(rank, slot));
            OneSidedKind::Wait
        } else if is_direct {
            let page = engine.page_of(rank)?;
            op.signal = word_at(page, area.arrived(self.rank, slot));
            op.mark = word_at(page, area.writer(engine.agreement.context.local.rank as usize));
            op.gone = word_at(page, SignalArea::LEFT);
            OneSidedKind::DirectPut
        } else {
            OneSidedKind::ProxiedPut
        };
        Ok(OneSidedCall { kind, op, most_blocks: 1, windows: [None, None], spans: [None, None] })
    }

    fn add_data(&self, engine: &Engine, call: &mut OneSidedCall, put: PutCall) -> Result<()> {
        let PutCall { source, bytes, offset, .. } = put;
        let (op, target) = (&mut call.op, self.window(put.window)?);
        let written = target.span(op.rank.into(), offset, bytes)?;
        if bytes == 0 {
            return Ok(());
        }
        // A target cannot check what a peer's kernel writes, so the sender does.
        if engine.health.has_closed(op.rank.into(), target.id) {
            return Err(Error::argument(format!(
                "rank {} has deregistered the window; deregister a window only after its puts have \
                 arrived",
                op.rank
            )));
        }
        let end = source.checked_add(bytes).filter(|_| source != 0).ok_or_else(|| {
            Error::argument(format!("{bytes} bytes at {source:#x} are no buffer; pass a real one"))
        })?;
        let read = WindowSpan::own(source..end);
        if let Some(written) = written.as_ref().filter(|written| read.overlaps(written)) {
            if read.coincides(written) {
                return Ok(());
            }
            return Err(Error::argument("the source overlaps the target; keep them apart"));
        }
        // A transport can read only a source that lies in a window.
        let is_proxied = call.kind == OneSidedKind::ProxiedPut;
        let around = || registry::window_around(self.identity(), &(source..end));
        let window = is_proxied.then(around).flatten();
        (op.source, op.target) = match (call.kind, &written) {
            (OneSidedKind::DirectPut, Some(written)) => (source, written.address),
            (OneSidedKind::DirectPut, None) => {
                return Err(Error::argument(format!(
                    "rank {} is on this host, and the window has NCCL_WIN_GIN_ONLY; register it \
                     without that flag",
                    op.rank
                )));
            }
            _ => (source - window.as_ref().map_or(0, |window| window.buffer), offset),
        };
        op.source_window = window.as_ref().map_or(0, |window| window.id);
        (op.bytes, op.target_window) = (bytes, target.id);
        call.most_blocks = self.put_blocks(engine, op.rank.into(), bytes);
        (call.windows, call.spans) = ([window, Some(target)], [Some(read), written]);
        Ok(())
    }

    fn add_one_sided(
        self: &Arc<Self>,
        engine: &Engine,
        function: &str,
        calls: Vec<OneSidedCall>,
        stream: Stream,
    ) -> Result<Progress> {
        let proxied = calls.iter().filter(|call| call.involves_proxy());
        engine.puts.link(proxied.map(|call| (call.op.rank.into(), call.is_put())))?;
        for OneSidedCall { op, .. } in
            calls.iter().filter(|it| !it.is_put() && !it.involves_proxy())
        {
            let word = engine.health.signals.arrived(op.rank.into(), op.slot);
            engine.puts.windows().note_direct_wait(word, op.bytes);
        }
        for OneSidedCall { op, .. } in calls.iter().filter(|_| log_lines::is_wanted()) {
            let (buffers, count, root) = ((op.source, op.target), op.bytes, op.rank.into());
            let data_type = DataType::ALL[1];
            let fields = CallFields { function, buffers, count, data_type, operator: 0, root };
            log_lines::call(
                self,
                fields,
                stream,
                format_args!("signal {} of rank {root}", op.slot),
            );
        }
        group::add(self, stream, |_| (), |work| work.one_sided.extend(calls))
    }
}
