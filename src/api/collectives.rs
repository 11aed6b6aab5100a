//! The operations on [`Buffer`]s, which wait for their kernels.

use super::buffer::Buffer;
use super::call::{UserBuffer, add_collective, add_p2p};
use super::communicator::Communicator;
use super::element::{Element, Op};
use crate::algo::Collective;
use crate::device::Device;
use crate::error::Result;

impl Communicator {
    /// Every rank gets the reduction of all ranks' inputs. The buffers are of one length.
    pub fn all_reduce<T: Element>(
        &mut self,
        input: &Buffer<T>,
        output: &mut Buffer<T>,
        op: Op,
    ) -> Result<()> {
        self.collective(Collective::AllReduce, Some(input), Some(output), op, 0)
    }

    /// [`all_reduce`](Self::all_reduce), with the result in place of the input.
    pub fn all_reduce_in_place<T: Element>(
        &mut self,
        buffer: &mut Buffer<T>,
        op: Op,
    ) -> Result<()> {
        self.collective(Collective::AllReduce, Some(buffer), Some(buffer), op, 0)
    }

    /// Rank `root` gets the reduction of all ranks' inputs. Only it needs an `output`.
    pub fn reduce<T: Element>(
        &mut self,
        input: &Buffer<T>,
        output: Option<&mut Buffer<T>>,
        op: Op,
        root: usize,
    ) -> Result<()> {
        self.collective(Collective::Reduce, Some(input), output.as_deref(), op, root)
    }

    /// Rank `r` gets part `r` of the reduction. `input` is one `output` long for each rank.
    pub fn reduce_scatter<T: Element>(
        &mut self,
        input: &Buffer<T>,
        output: &mut Buffer<T>,
        op: Op,
    ) -> Result<()> {
        self.collective(Collective::ReduceScatter, Some(input), Some(output), op, 0)
    }

    /// Every rank's buffer gets the contents of that of rank `root`.
    pub fn broadcast<T: Element>(&mut self, buffer: &mut Buffer<T>, root: usize) -> Result<()> {
        self.collective(Collective::Broadcast, Some(buffer), Some(buffer), Op::Sum, root)
    }

    /// Every rank gets all inputs in rank order. `output` is one `input` long for each rank.
    pub fn all_gather<T: Element>(
        &mut self,
        input: &Buffer<T>,
        output: &mut Buffer<T>,
    ) -> Result<()> {
        self.collective(Collective::AllGather, Some(input), Some(output), Op::Sum, 0)
    }

    /// [`all_gather`](Self::all_gather) for rank `root` alone. Only it needs an `output`.
    pub fn gather<T: Element>(
        &mut self,
        input: &Buffer<T>,
        output: Option<&mut Buffer<T>>,
        root: usize,
    ) -> Result<()> {
        self.collective(Collective::Gather, Some(input), output.as_deref(), Op::Sum, root)
    }

    /// Rank `r` gets part `r` of the input of rank `root`. Only that rank needs an `input`, which
    /// is one `output` long for each rank.
    pub fn scatter<T: Element>(
        &mut self,
        input: Option<&Buffer<T>>,
        output: &mut Buffer<T>,
        root: usize,
    ) -> Result<()> {
        self.collective(Collective::Scatter, input, Some(output), Op::Sum, root)
    }

    /// Part `j` of rank `i`'s input becomes part `i` of rank `j`'s output. The buffers are of one
    /// length, a multiple of the number of ranks.
    pub fn all_to_all<T: Element>(
        &mut self,
        input: &Buffer<T>,
        output: &mut Buffer<T>,
    ) -> Result<()> {
        self.collective(Collective::AllToAll, Some(input), Some(output), Op::Sum, 0)
    }

    /// Sends and receives whole buffers, each given with its peer's rank. They all advance
    /// together, so a ring or a swap cannot deadlock.
    ///
    /// Only the peers named take part. The sends to a peer pair up in order with its receives from
    /// this rank, which must be as long. A send to this rank needs its receive in the same call.
    ///
    /// ```
    /// # use oxccl::{Buffer, Communicator, UniqueId};
    /// # let mut comm = Communicator::new(UniqueId::new()?, 0, 1, 0)?;
    /// let (rank, ranks) = (comm.rank(), comm.ranks());
    /// let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    /// let sent = Buffer::from_slice(&comm, &[100 + rank as u64])?;
    /// let mut received = Buffer::zeroed(&comm, 1)?;
    /// comm.exchange(&[(next, &sent)], &mut [(previous, &mut received)])?;
    /// assert_eq!(received.download()?, [100 + previous as u64]);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn exchange<T: Element>(
        &mut self,
        sends: &[(usize, &Buffer<T>)],
        receives: &mut [(usize, &mut Buffer<T>)],
    ) -> Result<()> {
        let sends = sends.iter().map(|&(peer, buffer)| (true, peer, buffer));
        let receives = receives.iter().map(|(peer, buffer)| (false, *peer, &**buffer));
        self.run(|comm, device, stream| {
            sends.chain(receives).try_for_each(|(sending, peer, buffer)| {
                add_p2p::<T>(comm, sending, peer, &describe(buffer, device), stream)
            })
        })
    }

    /// Kernels write `output`, so the caller must hold it exclusively.
    fn collective<T: Element>(
        &mut self,
        collective: Collective,
        input: Option<&Buffer<T>>,
        output: Option<&Buffer<T>>,
        op: Op,
        root: usize,
    ) -> Result<()> {
        self.run(|comm, device, stream| {
            let [input, output] = [input, output].map(|it| Some(describe(it?, device)));
            let buffers = [input.as_ref(), output.as_ref()];
            add_collective::<T>(comm, collective, buffers, op, root, stream)
        })
    }
}

fn describe<T: Element>(buffer: &Buffer<T>, device: &dyn Device) -> UserBuffer {
    UserBuffer { address: buffer.address_on(device), len: buffer.len() as u64 }
}
