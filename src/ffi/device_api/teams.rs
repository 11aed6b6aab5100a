//! Teams of ranks. These calls have no result code: after a failure they give an empty team, or -1.

use std::ffi::c_int;

use crate::comm::Comm;
use crate::error::Result;
use crate::ffi::guard_on;
use crate::ffi::handles::CommHandle;

/// `ncclTeam_t`: the ranks at a fixed stride from this one, of which it is number `rank`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Team {
    pub ranks: c_int,
    rank: c_int,
    stride: c_int,
}

impl Team {
    fn new(ranks: usize, rank: usize, stride: usize) -> Self {
        Self { ranks: ranks as c_int, rank: rank as c_int, stride: stride as c_int }
    }

    /// How many ranks past this one member `rank` is.
    fn distance_to(self, rank: c_int) -> c_int {
        rank.wrapping_sub(self.rank).wrapping_mul(self.stride)
    }
}

fn ask<T>(name: &str, comm: CommHandle, question: impl FnOnce(&Comm) -> Result<T>) -> Option<T> {
    let mut answer = None;
    guard_on(name, comm, |comm| question(comm).map(|value| answer = Some(value)));
    answer
}

fn lsa(comm: &Comm) -> Result<Team> {
    let team = comm.ready_engine()?.lsa_team();
    Ok(Team::new(team.size, comm.rank - team.first, 1))
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamWorld(comm: CommHandle) -> Team {
    ask("ncclTeamWorld", comm, |comm| Ok(Team::new(comm.ranks, comm.rank, 1))).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamLsa(comm: CommHandle) -> Team {
    ask("ncclTeamLsa", comm, lsa).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamRail(comm: CommHandle) -> Team {
    let rail = |comm: &Comm| {
        let stride = comm.ready_engine()?.lsa_team().size;
        Ok(Team::new(comm.ranks / stride, comm.rank / stride, stride))
    };
    ask("ncclTeamRail", comm, rail).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamRankToWorld(comm: CommHandle, team: Team, rank: c_int) -> c_int {
    let own = ask("ncclTeamRankToWorld", comm, |comm| Ok(comm.rank as c_int));
    own.map_or(-1, |own| own.wrapping_add(team.distance_to(rank)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamRankToLsa(comm: CommHandle, team: Team, rank: c_int) -> c_int {
    let own = ask("ncclTeamRankToLsa", comm, lsa);
    own.map_or(-1, |own| own.rank.wrapping_add(team.distance_to(rank)))
}
