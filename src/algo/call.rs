//! A collective call, and the signature by which ranks see that they made the same one.

use crate::kernel_abi::{self, Address, TYPE_BITS};

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataType {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    Bf16,
    E4m3,
    E5m2,
}

impl DataType {
    /// In the order of the C ABI.
    pub const ALL: [Self; 12] = {
        use DataType::*;
        [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, E4m3, E5m2]
    };

    pub fn bytes(self) -> u64 {
        match self {
            Self::I8 | Self::U8 | Self::E4m3 | Self::E5m2 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    pub fn name(self) -> &'static str {
        const NAMES: [&str; 12] = [
            "int8",
            "uint8",
            "int32",
            "uint32",
            "int64",
            "uint64",
            "float16",
            "float32",
            "float64",
            "bfloat16",
            "float8e4m3",
            "float8e5m2",
        ];
        NAMES[self as usize]
    }
}

/// The factor by which a rank scales its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scalar {
    /// An element's bits.
    Value(u64),
    /// An element that the kernel reads when it runs.
    Pointer(Address),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    PreMulSum(Scalar),
}

const OPERATOR_NAMES: [&str; 6] = ["sum", "prod", "max", "min", "avg", "premulsum"];

impl Operator {
    /// In the order of the C ABI.
    pub const BUILT_IN: [Self; 5] = [Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg];

    fn code(self) -> u64 {
        Self::BUILT_IN.iter().position(|&other| other == self).unwrap_or(Self::BUILT_IN.len())
            as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AllToAll,
    Gather,
    Scatter,
}

impl Collective {
    pub const ALL: [Self; 8] = {
        use Collective::*;
        [AllReduce, Reduce, ReduceScatter, Broadcast, AllGather, AllToAll, Gather, Scatter]
    };

    /// As `NCCL_PROTO` spells it.
    pub fn name(self) -> &'static str {
        const NAMES: [&str; 8] = [
            "allreduce",
            "reduce",
            "reducescatter",
            "broadcast",
            "allgather",
            "alltoall",
            "gather",
            "scatter",
        ];
        NAMES[self as usize]
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// Whether a buffer holds one part for each rank, so that the count is that of a part.
    pub fn has_rank_parts(self) -> bool {
        !matches!(self, Self::AllReduce | Self::Reduce | Self::Broadcast)
    }

    /// Whether each part goes unchanged from one rank to one other.
    pub fn is_pairwise(self) -> bool {
        matches!(self, Self::AllToAll | Self::Gather | Self::Scatter)
    }

    /// In the words of the C header.
    pub fn in_place_form(self) -> &'static str {
        match self {
            Self::ReduceScatter | Self::Scatter => "recvbuff == sendbuff + rank * count",
            Self::AllGather | Self::Gather => "sendbuff == recvbuff + rank * count",
            _ => "sendbuff == recvbuff",
        }
    }

    /// The lengths of a rank's input and output, as multiples of the call's count.
    pub fn extents(self, ranks: u64, is_root: bool) -> (u64, u64) {
        let at_root = u64::from(is_root);
        match self {
            Self::AllReduce => (1, 1),
            Self::Reduce => (1, at_root),
            Self::ReduceScatter => (ranks, 1),
            Self::Broadcast => (at_root, 1),
            Self::AllGather => (1, ranks),
            Self::AllToAll => (ranks, ranks),
            Self::Gather => (1, at_root * ranks),
            Self::Scatter => (at_root * ranks, 1),
        }
    }
}

/// `operator` is `Sum` and `root` is 0 where the collective has none.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub collective: Collective,
    pub input: Address,
    pub output: Address,
    pub count: u64,
    pub data_type: DataType,
    pub operator: Operator,
    pub root: usize,
}

/// Widths of the collective, type, operator, root and count in a signature, from the top.
const FIELD_BITS: [u32; 5] = [4, 4, 3, 14, 39];
/// In place of an operator: the call only copies, so its count is of bytes and any type will do.
const COPY_OPERATOR: u64 = 7;

impl Call {
    pub fn bytes(&self) -> u64 {
        self.count * self.data_type.bytes()
    }

    /// Whether the buffers overlap in a way that is not the collective's in-place form.
    pub fn overlaps_badly(&self, rank: usize, ranks: usize) -> bool {
        let (inputs, outputs) = self.collective.extents(ranks as u64, self.root == rank);
        let [input, output] = [(self.input, inputs), (self.output, outputs)]
            .map(|(start, extent)| start..start + extent * self.bytes());
        // A buffer of one part lies at the rank's place in a buffer of all parts.
        let place = |extent, other| if extent > other { rank as u64 * self.bytes() } else { 0 };
        input.start.max(output.start) < input.end.min(output.end)
            && self.input + place(inputs, outputs) != self.output + place(outputs, inputs)
    }

    /// Its top field is never 0, which sets it apart from a send's signature, which is its size.
    pub fn signature(&self) -> u64 {
        let (collective, data_type) = (self.collective as u64 + 1, self.data_type as u64);
        let (operator, count) = match self.collective.reduces() {
            true => (self.operator.code(), self.count),
            false => (COPY_OPERATOR, self.bytes()),
        };
        let fields = [collective, data_type, operator, self.root as u64, count];
        let pack = |packed: u64, at: usize| {
            (packed << FIELD_BITS[at]) | (fields[at] % (1 << FIELD_BITS[at]))
        };
        (0..fields.len()).fold(0, pack)
    }
}

/// Whether ranks that made these two calls can work together.
pub fn signatures_match(one: u64, other: u64) -> bool {
    let only_copies = one & kernel_abi::COUNTS_BYTES == kernel_abi::COUNTS_BYTES;
    let ignored = if only_copies { TYPE_BITS } else { 0 };
    (one ^ other) & !ignored == 0
}

/// The call behind a signature, in words.
pub fn describe_signature(signature: u64) -> String {
    let mut rest = signature;
    let [collective, data_type, operator, root, count] = FIELD_BITS.map(|bits| {
        let field = rest >> (64 - bits);
        rest <<= bits;
        field as usize
    });
    let Some(collective) = collective.checked_sub(1) else {
        return format!("a transfer of {signature} bytes");
    };
    let counts_bytes = operator as u64 == COPY_OPERATOR;
    let (Some(collective), Some(data_type), Some(operator)) = (
        Collective::ALL.get(collective),
        DataType::ALL.get(data_type),
        OPERATOR_NAMES.get(if counts_bytes { 0 } else { operator }),
    ) else {
        return format!("a damaged signature ({signature:#x})");
    };
    let count = count as u64 / if counts_bytes { data_type.bytes() } else { 1 };
    let mut text = format!("{}({count} x {}", collective.name(), data_type.name());
    if collective.reduces() {
        text += &format!(", {operator}");
    }
    if collective.has_root() {
        text += &format!(", root {root}");
    }
    text + ")"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_reads_back_as_its_call() {
        let call = Call {
            collective: Collective::Reduce,
            input: 0,
            output: 0,
            count: (1 << 32) + 3,
            data_type: DataType::Bf16,
            operator: Operator::Max,
            root: 63,
        };
        let text = describe_signature(call.signature());
        assert_eq!(text, "reduce(4294967299 x bfloat16, max, root 63)");
        assert_eq!(describe_signature(12), "a transfer of 12 bytes");
        assert!(describe_signature(u64::MAX).contains("damaged"));
    }
}
