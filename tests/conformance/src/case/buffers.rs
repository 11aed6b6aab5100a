//! What one rank's buffers hold before an operation, and must hold after it.

use std::ops::Range;

use oxccl_harness::reference::{Call, Collective, Operator, reduce};

use super::{Op, Shape, Variant, noise};

/// Contiguous memory that a call is given.
pub struct Region {
    pub role: &'static str,
    /// How many bytes past an aligned address it starts.
    pub misalignment: usize,
    pub before: Vec<u8>,
    pub after: Vec<u8>,
}

/// A pointer argument.
#[derive(Clone, Copy)]
pub struct Pointer {
    pub region: usize,
    pub offset: usize,
}

/// A rank's regions, and the pointers into them; `None` is NULL.
#[derive(Default)]
pub struct Buffers {
    pub regions: Vec<Region>,
    pub send: Option<Pointer>,
    pub recv: Option<Pointer>,
    pub scalar: Option<Pointer>,
    pub bias: Option<Pointer>,
}

impl Buffers {
    pub fn new(op: &Op, rank: usize, ranks: usize) -> Self {
        let mut builder = Builder { op, rank, ranks, buffers: Self::default() };
        match op.shape {
            Shape::Collective(ref collective) => builder.collective(collective),
            Shape::Bcast { root } => builder.bcast(root),
            Shape::AllToAllv { layout_seed } => builder.all_to_allv(layout_seed),
            Shape::Transfer { from, to } => builder.transfer(from, to),
        }
        if let Some(Operator::PreMulSum(scalars)) = op.operator()
            && op.scalar_on_device
        {
            let scalar = op.data_type.pack([scalars[rank]]);
            builder.buffers.scalar = Some(builder.add("scalar", 0, scalar.clone(), scalar));
        }
        builder.buffers
    }
}

/// What an output holds at first: wrong in every bit, so that no unwritten byte can pass.
fn poison(output: &[u8]) -> Vec<u8> {
    output.iter().map(|byte| !byte).collect()
}

struct Builder<'a> {
    op: &'a Op,
    rank: usize,
    ranks: usize,
    buffers: Buffers,
}

impl Builder<'_> {
    fn collective(&mut self, collective: &Collective) {
        let Op { data_type, count, .. } = *self.op;
        let call = Call { collective: collective.clone(), data_type, count, ranks: self.ranks };
        let input = call.input_count(self.rank).map(|count| self.input(self.rank, 0..count));
        let output = call.output(self.rank, |source, range| self.input(source, range));
        let output = output.map(|output| self.add_any_bias(output));
        let in_place = self.op.is_in_place(self.rank);
        let (send, recv) = match (input, output) {
            (Some(input), Some(output)) if in_place => return self.in_place(&input, &output),
            // Off the root, callers pass the one buffer that they have for both.
            (input, None) if in_place => [self.send_buffer(input); 2].into(),
            (None, output) if in_place => [self.receive_buffer(output); 2].into(),
            (input, output) => (self.send_buffer(input), self.receive_buffer(output)),
        };
        (self.buffers.send, self.buffers.recv) = (send, recv);
    }

    /// The bias is added to the rounded result, as if by one more reduction of two.
    fn add_any_bias(&mut self, result: Vec<u8>) -> Vec<u8> {
        let Variant::Biased = self.op.variant else { return result };
        let bias = self.input(self.ranks + self.rank, 0..self.op.count);
        self.buffers.bias = Some(self.add("bias", 0, bias.clone(), bias.clone()));
        reduce(self.op.data_type, &Operator::Sum, 2, |term| [&result, &bias][term].clone())
    }

    fn bcast(&mut self, root: usize) {
        let data = self.input(root, 0..self.op.count);
        let before = if self.rank == root { data.clone() } else { poison(&data) };
        self.buffers.recv = Some(self.add("buffer", 0, before, data));
    }

    fn all_to_allv(&mut self, layout_seed: u64) {
        let size = self.op.data_type.size();
        let [send, recv] = self.op.uneven_blocks(layout_seed, self.rank, self.ranks);
        let mut before = noise(!self.op.seed, 0..recv.total * size);
        let mut after = before.clone();
        for peer in 0..self.ranks {
            let [theirs, _] = self.op.uneven_blocks(layout_seed, peer, self.ranks);
            let start = theirs.offsets[self.rank];
            let block = self.input(peer, start..start + recv.counts[peer]);
            before[recv.offsets[peer] * size..][..block.len()].copy_from_slice(&poison(&block));
            after[recv.offsets[peer] * size..][..block.len()].copy_from_slice(&block);
        }
        let input = self.input(self.rank, 0..send.total);
        self.buffers.send = Some(self.add("send buffer", 0, input.clone(), input));
        self.buffers.recv = Some(self.add("receive buffer", 1, before, after));
    }

    fn transfer(&mut self, from: usize, to: usize) {
        let op = self.op;
        let data = || op.values.bytes(op.data_type, op.seed, from, 0..op.count);
        if self.rank == from {
            self.buffers.send = self.send_buffer(Some(data()));
        }
        if self.rank == to {
            self.buffers.recv = self.receive_buffer(Some(data()));
        }
    }

    /// The smaller of the two lies in the larger, at this rank's block.
    fn in_place(&mut self, input: &[u8], output: &[u8]) {
        let start = |own: &[u8], other: &[u8]| match own.len() < other.len() {
            true => self.rank * own.len(),
            false => 0,
        };
        let (send, recv) = (start(input, output), start(output, input));
        let mut before = poison(output);
        before.resize(input.len().max(output.len()), 0);
        before[send..][..input.len()].copy_from_slice(input);
        let mut after = before.clone();
        after[recv..][..output.len()].copy_from_slice(output);
        let pointer = self.add("in-place buffer", 0, before, after);
        self.buffers.send = Some(Pointer { offset: send, ..pointer });
        self.buffers.recv = Some(Pointer { offset: recv, ..pointer });
    }

    fn send_buffer(&mut self, input: Option<Vec<u8>>) -> Option<Pointer> {
        match input.filter(|input| !input.is_empty()) {
            Some(input) => Some(self.add("send buffer", 0, input.clone(), input)),
            None => self.unused("unused send buffer", 0),
        }
    }

    fn receive_buffer(&mut self, output: Option<Vec<u8>>) -> Option<Pointer> {
        match output.filter(|output| !output.is_empty()) {
            Some(output) => Some(self.add("receive buffer", 1, poison(&output), output)),
            None => self.unused("unused receive buffer", 1),
        }
    }

    fn unused(&mut self, role: &'static str, side: usize) -> Option<Pointer> {
        if self.op.null_if_unused {
            return None;
        }
        let filler = noise(!self.op.seed, 0..self.op.count * self.op.data_type.size());
        Some(self.add(role, side, filler.clone(), filler))
    }

    fn input(&self, source: usize, range: Range<usize>) -> Vec<u8> {
        self.op.values.bytes(self.op.data_type, self.op.seed, source, range)
    }

    /// `side` indexes the operation's offsets.
    fn add(&mut self, role: &'static str, side: usize, before: Vec<u8>, after: Vec<u8>) -> Pointer {
        let elements = self.op.offsets[side] + self.rank * self.op.offset_step;
        let misalignment = elements * self.op.data_type.size() % 16;
        self.buffers.regions.push(Region { role, misalignment, before, after });
        Pointer { region: self.buffers.regions.len() - 1, offset: 0 }
    }
}
