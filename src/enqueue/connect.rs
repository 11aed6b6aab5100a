//! Holds a launch back until a plugin has connected its links.
//!
//! Vendors' plugins wait for running kernels while they connect, so a kernel that waited for its
//! own link would never end. The peer's connector opens the other end, with no call from the peer.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::work_list::Member;
use crate::error::{Error, Result};
use crate::health::{self, Caller};

pub fn is_connecting(member: &Member) -> bool {
    member.engine.network.as_ref().is_some_and(|network| network.is_connecting())
}

/// An abort ends the wait, and so does a failure, such as the watchdog's timeout.
/// False if `patience` ran out first.
pub fn wait_for_links(members: &[Member], patience: Duration) -> Result<bool> {
    let note = |caller| members.iter().for_each(|it| it.engine.health.note_caller(caller));
    let (start, mut pause) = (Instant::now(), Duration::from_micros(50));
    while members.iter().any(is_connecting) {
        note(Caller::Connecting);
        sleep(pause);
        pause = (2 * pause).min(Duration::from_millis(1));
        if members.iter().any(|member| member.engine.health.has_left()) {
            break;
        }
        if start.elapsed() > patience {
            return Ok(false);
        }
    }
    note(Caller::Launching);
    members.iter().try_for_each(check_live).map(|()| true)
}

fn check_live(Member { comm, engine, .. }: &Member) -> Result<()> {
    if !engine.health.has_left() {
        return Ok(());
    }
    let stopped = || Error::usage("the communicator was aborted or revoked during the call");
    Err(health::report(comm.blame(engine.health.await_failure().unwrap_or_else(stopped))))
}
