//! The events of one communicator's part in a group, from its first call to its launch.

use std::any::Any;
use std::mem::take;
use std::sync::Arc;

use super::abi::{self, EventHandle, GroupApiFields};
use super::communicator::CommProfiler;
use super::kernels::TimedWork;
use super::operation::{CollectiveInfo, Operation, OperationInfo, P2pInfo};
use super::poller;
use crate::device::Stream;
use crate::kernel_abi::Traffic;

/// Dropping it ends the group's event.
pub struct GroupEvents {
    pub profiler: Arc<CommProfiler>,
    /// The mask as it was at the first call, so that no event lacks its parent.
    wanted: u64,
    group_api: EventHandle,
    kernel_launch: EventHandle,
    /// The latest call's stream, and whether that is being captured.
    stream: (Stream, bool),
    collectives: Vec<TimedWork>,
    p2p: Vec<Operation>,
}

impl GroupEvents {
    /// `depth` counts the groups around the first call, which is one itself.
    pub fn new(profiler: &Arc<CommProfiler>, depth: u32, is_captured: bool) -> Self {
        let started = profiler.while_open(|events| {
            let (context, fields) =
                (&events.context, GroupApiFields { is_captured, depth: depth as _ });
            let wanted = context.wanted();
            let event = context
                .start(wanted, abi::GROUP_API, EventHandle::NULL, |it| it.group_api = fields);
            context.record(event, abi::GROUP_START_API_STOP, None);
            (wanted, event)
        });
        let (wanted, group_api) = started.unwrap_or_default();
        Self {
            profiler: profiler.clone(),
            wanted,
            group_api,
            kernel_launch: EventHandle::NULL,
            stream: (Stream::NULL, is_captured),
            collectives: Vec::new(),
            p2p: Vec::new(),
        }
    }

    /// For the calls that follow.
    pub fn set_stream(&mut self, stream: Stream) {
        self.stream.0 = stream;
    }

    fn report(&self, infos: impl IntoIterator<Item = OperationInfo>) -> Vec<Operation> {
        let reported = self.profiler.while_open(|events| {
            let called = |info| {
                Operation::called(info, (&events.context, self.wanted), self.group_api, self.stream)
            };
            infos.into_iter().map(called).collect()
        });
        reported.unwrap_or_default()
    }

    /// `runs_as_p2p` says that its data moves with the launch's sends and receives.
    pub fn add_collective(
        &mut self,
        info: CollectiveInfo,
        (rank, ranks): (usize, usize),
        runs_as_p2p: bool,
    ) {
        let mut operations = match info.call.collective.is_pairwise() {
            true => self.report(info.as_p2p(rank, ranks).map(OperationInfo::P2p)),
            false => self.report([OperationInfo::Collective(info)]),
        };
        if runs_as_p2p {
            self.p2p.append(&mut operations);
        }
        let (traffic, key) = (Traffic::Collectives, info.call.signature());
        self.collectives.push(TimedWork { traffic, key, operations });
    }

    pub fn add_p2p(&mut self, infos: impl IntoIterator<Item = P2pInfo>) {
        self.p2p.extend(self.report(infos.into_iter().map(OperationInfo::P2p)));
    }

    /// The outermost group is ending.
    pub fn end_calls(&self) {
        self.profiler.while_open(|events| {
            events.context.record(self.group_api, abi::GROUP_END_API_START, None)
        });
    }

    /// `p2p_bytes` is what the kernels will report for the sends and receives, if there are any. For
    /// a captured launch, this returns what the graph must keep.
    pub fn before_launch(
        &mut self,
        Stream(stream): Stream,
        is_captured: bool,
        p2p_bytes: Option<u64>,
    ) -> Option<Arc<dyn Any + Send + Sync>> {
        let mut launch = take(&mut self.collectives);
        let operations = take(&mut self.p2p);
        launch.extend(p2p_bytes.map(|key| TimedWork { traffic: Traffic::P2p, key, operations }));
        self.profiler.while_open(|events| {
            let start = |it: &mut abi::EventFields| it.stream = stream;
            self.kernel_launch =
                events.context.start(self.wanted, abi::KERNEL_LAUNCH, self.group_api, start);
            if !is_captured {
                events.expect(launch, self.wanted);
                return None;
            }
            let launch = Vec::from_iter(launch.into_iter().map(Arc::new));
            events.expect_replays(&launch);
            Some(Arc::new(launch) as _)
        })?
    }

    pub fn after_launch(&mut self) {
        self.profiler.while_open(|events| {
            events.context.stop(take(&mut self.kernel_launch));
            // A busy caller thus keeps up with its kernels even if the poller gets no core.
            events.poll();
        });
        poller::wake();
    }
}

impl Drop for GroupEvents {
    fn drop(&mut self) {
        self.profiler.while_open(|events| events.context.stop(self.group_api));
    }
}
