//! Telling a meeting that a rank's init was refused in its own process, so that nobody waits for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::call::Dialer;
use super::control_server::ControlServer;
use super::handshake::Request;
use super::local::Local;
use super::rendezvous::{Origin, Refusal};
use super::{UniqueId, poller};
use crate::error::{Error, Result};
use crate::{log, os};

const LONGEST_REPORT: Duration = Duration::from_secs(2);
/// A cause may quote a variable of any length, and must fit in a short message.
const CAUSE_CHARACTERS: usize = 2000;

/// Tells the ranks that hold `id` why `rank`, which may be out of range, will not join. They fail
/// with that cause unless the call is soon made again. It waits for 2 s at most.
pub fn report_refusal(id: &UniqueId, rank: i64, cause: &Error) {
    // Under `NCCL_COMM_ID`, there is no meeting without rank 0.
    if id.job.is_none() && rank == 0 {
        return;
    }
    if let Err(error) = report(id, rank, cause) {
        log::info!(Init, "the other ranks do not know that rank {rank} was refused: {error}");
    }
}

fn report(id: &UniqueId, rank: i64, cause: &Error) -> Result<()> {
    let began = Instant::now();
    // The settings may be unread, and a control server would then listen on the wrong interfaces.
    let running = ControlServer::running().map(|control_server| control_server.local.clone());
    let local = running.map_or_else(|| Local::for_calling().map(Arc::new), Ok)?;
    let cause: String = cause.to_string().chars().take(CAUSE_CHARACTERS).collect();
    let (pid, host) = (std::process::id(), os::host_name());
    let message = format!("rank {rank} (pid {pid} on host {host}) could not join: {cause}");
    let request = Request::Refusal(Refusal { rank, origin: Origin::current(), message });
    let mut call = Dialer::new(&local, id.meeting_place, &request).for_meeting(id.job);
    while call.poll().map_err(|it| it.explain("the meeting", "is over"))?.is_none() {
        let left = LONGEST_REPORT.checked_sub(began.elapsed());
        let left = left.ok_or_else(|| Error::remote("the meeting does not answer"))?;
        poller::wait(&mut call.descriptors(), call.longest_sleep().min(left));
    }
    Ok(())
}
