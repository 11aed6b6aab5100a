//! Symbolic data, and what each collective must leave behind.

use crate::algo::{Call, Collective, Placement};

/// A cell of data, as two hashes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Value {
    /// The scaled terms added up, in any order.
    pub sum: u32,
    /// Also tells apart their order, and where the sum was rounded.
    pub bits: u32,
}

fn mix(a: u32, b: u32) -> u32 {
    let mixed =
        (u64::from(a) << 32 | u64::from(b)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32
}

impl Value {
    fn input(rank: usize, offset: u64) -> Self {
        let hash = mix(rank as u32, offset as u32);
        Self { sum: hash, bits: hash }
    }

    /// An operand is an integer, or the float 1.
    pub fn scaled(self, operand: u64) -> Self {
        let factor = if operand == u64::from(1f32.to_bits()) { 1 } else { operand as u32 };
        Self { sum: self.sum.wrapping_mul(factor), ..self }
    }

    /// Commutative, as floats are, and not associative.
    pub fn plus(self, other: Self) -> Self {
        let bits = mix(self.bits.min(other.bits), self.bits.max(other.bits));
        Self { sum: self.sum.wrapping_add(other.sum), bits }
    }

    /// A `wide` type is its own accumulator.
    pub fn rounded(self, wide: bool) -> Self {
        if wide { self } else { Self { bits: mix(self.bits, 0), ..self } }
    }

    /// Stands for an average's division, which must happen exactly once.
    pub fn finished(self) -> Self {
        self.scaled(0x1234_5677)
    }
}

/// The link that an address in a step stands for, if it is not in memory.
pub fn link_of(address: u64) -> Option<usize> {
    (1..1 << 32).contains(&address).then(|| address as usize - 1)
}

/// All ranks' buffers. An address is a buffer's number above 32 bits of offset.
pub struct Memory {
    /// The bytes that a cell stands for. Every chunk boundary is a multiple of it.
    pub cell: u64,
    /// Each with its rank and its length in cells. It grows to that as it is used.
    buffers: Vec<(usize, usize, Vec<Value>)>,
}

impl Memory {
    pub fn new(cell: u64) -> Self {
        Self { cell, buffers: vec![(usize::MAX, 0, Vec::new())] }
    }

    /// Its cells hold what no result would.
    pub fn allocate(&mut self, rank: usize, bytes: u64) -> u64 {
        self.buffers.push((rank, (bytes / self.cell) as usize, Vec::new()));
        (self.buffers.len() as u64 - 1) << 32
    }

    pub fn owner(&self, address: u64) -> Option<usize> {
        self.buffers.get((address >> 32) as usize).map(|buffer| buffer.0)
    }

    pub fn cells(&mut self, address: u64, bytes: u64) -> Option<&mut [Value]> {
        if bytes == 0 {
            return Some(&mut []);
        }
        let first = (u64::from(address as u32) / self.cell) as usize;
        let (_, length, cells) = self.buffers.get_mut((address >> 32) as usize)?;
        let end = first + (bytes / self.cell) as usize;
        cells.resize(end.clamp(cells.len(), *length), Value { sum: 0xdead, bits: 0 });
        cells.get_mut(first..end)
    }

    /// Gives `call` its buffers, with the inputs of `rank` in them.
    pub fn place(&mut self, call: Call, rank: usize, ranks: usize, in_place: bool) -> Call {
        let (inputs, outputs) = call.collective.extents(ranks as u64, rank == call.root);
        let (bytes, cell) = (call.bytes(), self.cell);
        let (input, output) = if in_place && inputs.min(outputs) > 0 {
            let whole = self.allocate(rank, inputs.max(outputs) * bytes);
            let within = |parts| if parts < inputs.max(outputs) { rank as u64 * bytes } else { 0 };
            (whole + within(inputs), whole + within(outputs))
        } else {
            (self.allocate(rank, inputs * bytes), self.allocate(rank, outputs * bytes))
        };
        for (index, value) in self.cells(input, inputs * bytes).unwrap().iter_mut().enumerate() {
            *value = Value::input(rank, index as u64 * cell);
        }
        Call { input, output, ..call }
    }
}

/// The reduction of every rank's scaled input at `offset`, in rank order and rounded once.
pub fn reduced(factors: &[u64], offset: u64, wide: bool) -> Value {
    let terms = factors.iter().enumerate().map(|(rank, &by)| Value::input(rank, offset).scaled(by));
    terms.reduce(Value::plus).unwrap().finished().rounded(wide)
}

/// The same on the tree of the hosts: each group's terms in order, rounded once if there are several.
/// Above the hosts a group's first term comes last.
pub fn reduced_by_hosts(placement: &Placement, factors: &[u64], offset: u64, wide: bool) -> Value {
    let add = |terms: &[Value]| match terms {
        [only] => *only,
        _ => terms.iter().copied().reduce(Value::plus).unwrap().rounded(wide),
    };
    let term = |&rank: &u16| Value::input(rank.into(), offset).scaled(factors[usize::from(rank)]);
    let of_host = |host| add(&Vec::from_iter(placement.members(host).iter().map(term)));
    let hosts: Vec<_> = (0..placement.hosts()).map(of_host).collect();
    let add = |terms: &[Value]| add(&[&terms[1..], &terms[..1]].concat());
    let (tree, above) = (placement.tree(), &placement.tree().radices()[1..]);
    let of_group = |group| add(&hosts[tree.first_of(group)..tree.first_of(group + 1)]);
    let groups = (0..above.iter().product()).map(of_group).collect();
    let climb = |sums: Vec<Value>, &radix| sums.chunks(radix).map(add).collect();
    above.iter().fold(groups, climb)[0].finished()
}

/// What `rank` must find at `offset` in its output: where in the inputs, and whose if it is a copy.
pub fn origin(call: &Call, rank: usize, offset: u64) -> (Option<Value>, u64) {
    let (bytes, own_part) = (call.bytes(), rank as u64 * call.bytes());
    let (part, within) = ((offset / bytes) as usize, offset % bytes);
    let (of, at) = match call.collective {
        Collective::AllReduce | Collective::Reduce => (None, offset),
        Collective::ReduceScatter => (None, own_part + offset),
        Collective::Broadcast => (Some(call.root), offset),
        Collective::AllGather | Collective::Gather => (Some(part), within),
        Collective::AllToAll => (Some(part), own_part + within),
        Collective::Scatter => (Some(call.root), own_part + offset),
    };
    (of.map(|of| Value::input(of, at)), at)
}

/// Whether the input of `rank` is as it was, wherever it is not also the output.
pub fn is_input_intact(memory: &mut Memory, call: &Call, rank: usize, ranks: usize) -> bool {
    let (inputs, outputs) = call.collective.extents(ranks as u64, rank == call.root);
    let (cell, output) = (memory.cell, call.output..call.output + outputs * call.bytes());
    let cells = memory.cells(call.input, inputs * call.bytes()).unwrap();
    cells.iter().zip((0..).step_by(cell as usize)).all(|(value, offset)| {
        output.contains(&(call.input + offset)) || *value == Value::input(rank, offset)
    })
}
