// Teams of ranks, and their numbers in each other.
// SPDX-License-Identifier: MIT OR Apache-2.0

#pragma once

#include "platform.h"

struct ncclTeamTagWorld {};
struct ncclTeamTagLsa {};
struct ncclTeamTagRail {};

// Blocks of `innerSize` neighbours in a team: this rank's block, and its like in every block.
NCCL_HOST_DEVICE_INLINE ncclTeam ncclTeamInnerFactor(ncclTeam parent, int innerSize) {
    return {innerSize, parent.rank % innerSize, parent.stride};
}
NCCL_HOST_DEVICE_INLINE ncclTeam ncclTeamOuterFactor(ncclTeam parent, int innerSize) {
    return {parent.nRanks / innerSize, parent.rank / innerSize, parent.stride * innerSize};
}

// The number in `to` of rank `rank` of `from`, and whether it has one.
NCCL_HOST_DEVICE_INLINE int ncclTeamRankToTeam(ncclTeam to, ncclTeam from, int rank) {
    return to.rank + (rank - from.rank) * from.stride / to.stride;
}
NCCL_HOST_DEVICE_INLINE bool ncclTeamRankIsMember(ncclTeam to, ncclTeam from, int rank) {
    const int there = ncclTeamRankToTeam(to, from, rank);
    return (rank - from.rank) * from.stride % to.stride == 0 && 0 <= there && there < to.nRanks;
}

NCCL_HOST_DEVICE_INLINE ncclTeam ncclTeamWorld(const ncclDevComm& comm) {
    return {comm.nRanks, comm.rank, 1};
}
NCCL_HOST_DEVICE_INLINE ncclTeam ncclTeamLsa(const ncclDevComm& comm) {
    return {comm.lsaSize, comm.lsaRank, 1};
}
NCCL_HOST_DEVICE_INLINE ncclTeam ncclTeamRail(const ncclDevComm& comm) {
    return ncclTeamOuterFactor(ncclTeamWorld(comm), comm.lsaSize);
}

NCCL_HOST_DEVICE_INLINE int ncclTeamRankToWorld(const ncclDevComm& comm, ncclTeam team, int rank) {
    return comm.rank + (rank - team.rank) * team.stride;
}
NCCL_HOST_DEVICE_INLINE int ncclTeamRankToLsa(const ncclDevComm& comm, ncclTeam team, int rank) {
    return comm.lsaRank + (rank - team.rank) * team.stride;
}
