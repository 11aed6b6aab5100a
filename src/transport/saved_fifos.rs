//! The local links' FIFOs for sends and receives, copied to host memory.
//!
//! A send ends once its chunks lie in the receiver's inbox, so these FIFOs may hold data while
//! all ranks are idle. It is read from the device, since the host does not see a graph's sends.

use zerocopy::IntoBytes;

use crate::device::Device;
use crate::error::Result;
use crate::health::Unreceived;
use crate::kernel_abi::{self, Address, CONTROL_BYTES, Geometry, Link, SLOTS, Traffic};

/// Where one rank's FIFOs lie.
pub struct FifoLayout<'a> {
    pub device: &'a dyn Device,
    pub geometry: &'a Geometry,
    /// The channels' counters in the rank's device communicator.
    pub counters: Address,
    /// By local rank.
    pub links: &'a [Link],
}

impl FifoLayout<'_> {
    fn slot_bytes(&self) -> u64 {
        self.geometry.slot_bytes[Traffic::P2p as usize].into()
    }

    fn channel(&self, fifo: &SavedFifo) -> Address {
        self.links[fifo.local_rank].inbox + self.geometry.channel_at(fifo.channel)
    }

    fn control(&self, fifo: &SavedFifo) -> Address {
        self.channel(fifo) + Traffic::P2p as u64 * CONTROL_BYTES
    }

    /// The slot of the `index`th chunk that has yet to be received. These slots end a channel,
    /// which need not be the FIFO's own.
    fn slot(&self, fifo: &SavedFifo, index: u64) -> Address {
        let slots = u64::from(SLOTS);
        let from_end = slots - fifo.received.wrapping_add(index) % slots;
        let end = self.geometry.channel_at(fifo.channel % self.geometry.p2p_channels + 1);
        self.links[fifo.local_rank].inbox + end - from_end * self.slot_bytes()
    }

    /// Which counter has the chunks received; the next has those sent. See `Block::counter_at`.
    fn counter(&self, local_rank: usize, channel: u32) -> usize {
        let ports = 2 * self.geometry.ranks as usize;
        channel as usize * (1 + 2 * ports) + 1 + Traffic::P2p as usize * ports + 2 * local_rank
    }
}

/// This rank's side of both directions of one channel.
struct SavedFifo {
    local_rank: usize,
    channel: u32,
    received: u64,
    sent: u64,
    control: [u64; CONTROL_BYTES as usize / 8],
    /// The occupied slots, oldest first.
    chunks: Vec<Vec<u64>>,
}

impl SavedFifo {
    /// The chunks in this rank's inbox, and those in the peer's. Damaged counters give a full FIFO.
    fn backlog(&self) -> [u64; 2] {
        let [posted, freed] =
            kernel_abi::CONTROL_COUNTERS_AT.map(|at| self.control[at as usize / 8]);
        [posted.wrapping_sub(self.received), self.sent.wrapping_sub(freed)]
            .map(|chunks| chunks.min(SLOTS.into()))
    }
}

#[derive(Default)]
pub struct SavedFifos(Vec<SavedFifo>);

impl SavedFifos {
    /// All but the chunks. This rank must be idle.
    pub fn read_counters(at: &FifoLayout) -> Result<Self> {
        let (mut counters, mut fifos) = (vec![0_u64; at.geometry.counter_words()], Vec::new());
        at.device.download(counters.as_mut_bytes(), at.counters)?;
        for local_rank in (0..at.links.len()).filter(|&local_rank| at.links[local_rank].inbox != 0)
        {
            for channel in 0..at.geometry.channels {
                let counter = at.counter(local_rank, channel);
                let (received, sent) = (counters[counter], counters[counter + 1]);
                let (control, chunks) = Default::default();
                let mut fifo = SavedFifo { local_rank, channel, received, sent, control, chunks };
                let control = at.control(&fifo);
                at.device.download(fifo.control.as_mut_bytes(), control)?;
                fifos.push(fifo);
            }
        }
        Ok(Self(fifos))
    }

    /// All local ranks must be idle.
    pub fn save(at: &FifoLayout) -> Result<Self> {
        let mut saved = Self::read_counters(at)?;
        for fifo in &mut saved.0 {
            for index in 0..fifo.backlog()[0] {
                let mut chunk = vec![0_u64; at.slot_bytes() as usize / 8];
                at.device.download(chunk.as_mut_bytes(), at.slot(fifo, index))?;
                fifo.chunks.push(chunk);
            }
        }
        Ok(saved)
    }

    /// Into fresh links, whose counters are all at `first`, before any local rank launches.
    pub fn restore(&self, at: &FifoLayout, first: u64) -> Result<()> {
        let is_used =
            |fifo: &&SavedFifo| [fifo.received, fifo.sent] != [first; 2] || !fifo.chunks.is_empty();
        for fifo in self.0.iter().filter(is_used) {
            let counter = at.counters + 8 * at.counter(fifo.local_rank, fifo.channel) as u64;
            at.device.write(counter, &[fifo.received, fifo.sent])?;
            at.device.write(at.control(fifo), &fifo.control)?;
            for (index, chunk) in (0..).zip(&fifo.chunks) {
                at.device.write(at.slot(fifo, index), chunk)?;
            }
        }
        Ok(())
    }

    /// The chunks that were sent and not received, for each peer. `ranks` is by local rank.
    pub fn leftovers(&self, ranks: &[u16]) -> Vec<Unreceived> {
        let sum = |channels: &[SavedFifo]| Unreceived {
            peer: ranks[channels[0].local_rank].into(),
            inbound: channels.iter().map(|fifo| fifo.backlog()[0]).sum(),
            outbound: channels.iter().map(|fifo| fifo.backlog()[1]).sum(),
        };
        let peers = self.0.chunk_by(|a, b| a.local_rank == b.local_rank).map(sum);
        peers.filter(|peer| peer.inbound + peer.outbound != 0).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backlogs_add_up_over_channels_and_across_a_wrap() {
        let fifo = |local_rank, channel, [posted, received, sent, freed]: [u64; 4]| {
            let mut control = [0; CONTROL_BYTES as usize / 8];
            let [posted_at, freed_at] = kernel_abi::CONTROL_COUNTERS_AT.map(|at| at as usize / 8);
            (control[posted_at], control[freed_at]) = (posted, freed);
            SavedFifo { local_rank, channel, received, sent, control, chunks: Vec::new() }
        };
        let fifos = SavedFifos(vec![
            fifo(0, 0, [1, u64::MAX, 5, 5]),
            fifo(0, 1, [8, 7, 9, 5]),
            fifo(2, 0, [3, 3, 6, 6]),
        ]);
        let all = fifos.leftovers(&[4, 5, 6]).into_iter();
        assert_eq!(Vec::from_iter(all.map(|it| (it.peer, it.inbound, it.outbound))), [(4, 3, 4)]);
    }
}
