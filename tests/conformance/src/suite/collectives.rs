//! Each collective alone, against the reference.

use anyhow::Result;
use oxccl_harness::api::{DataType, RedOp};

use super::{KIB, MIB};
use crate::case::{Kind, Op, OperatorKind, Placement, Values, hash};
use crate::catalog::{Catalog, Layout};
use crate::fixture::{Comm, Context, compare};

const MOST_RANKS_A_HOST: usize = 64;
const PLACEMENTS: [Placement; 2] = [Placement::OutOfPlace, Placement::InPlace];
const ONE_TYPE_OF_EACH_SIZE: [DataType; 4] =
    [DataType::Uint8, DataType::Bfloat16, DataType::Float32, DataType::Int64];

pub fn register(catalog: &mut Catalog) {
    let full = catalog.rank_counts();
    for &ranks in &full {
        catalog.add("collectives::types_and_operators", ranks, types_and_operators);
        catalog.add("collectives::offsets", ranks, offsets);
        catalog.add("collectives::count_zero", ranks, count_zero);
        catalog.add("collectives::sizes", ranks, sizes);
        if ranks > 1 {
            catalog.add("collectives::thresholds", ranks, thresholds);
        }
        if ranks <= 3 {
            catalog
                .add("collectives::every_bit_pattern", ranks, every_bit_pattern)
                .oxccl_only()
                .rank_order_only();
        }
    }
    for ranks in catalog.all_rank_counts().into_iter().filter(|ranks| !full.contains(ranks)) {
        if ranks > MOST_RANKS_A_HOST {
            let test = catalog.add("collectives::hundreds_of_ranks", ranks, hundreds_of_ranks);
            let fits = ranks <= MOST_RANKS_A_HOST * test.host_count();
            test.slow().requires(fits, "needs more --hosts");
            continue;
        }
        catalog.add("collectives::many_ranks", ranks, many_ranks);
        catalog.add_as(Layout::OneThread, "collectives::many_ranks", ranks, many_ranks).host_only();
    }
}

/// Every call, type and operator, in place and out of place.
pub fn types_and_operators(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for kind in generator.kinds() {
        let operators = if Kind::REDUCING.contains(&kind) { OperatorKind::ALL.len() } else { 1 };
        for data_type in DataType::ALL {
            for &operator in &OperatorKind::ALL[..operators] {
                for placement in PLACEMENTS {
                    let count = generator.rng.usize(200..1500);
                    let op = generator.op_with(kind, operator, data_type, count);
                    comm.run(Op { placement, ..op })?;
                }
            }
        }
    }
    Ok(())
}

/// Every element-aligned offset within 16 bytes: of both buffers alike, of each alone, and
/// differing between ranks.
pub fn offsets(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for kind in generator.kinds() {
        for data_type in ONE_TYPE_OF_EACH_SIZE {
            for offset in 0..16 / data_type.size() {
                for (offsets, offset_step, placement) in [
                    ([offset, offset], 0, Placement::InPlace),
                    ([offset, offset], 1, Placement::OutOfPlace),
                    ([offset, 0], 0, Placement::OutOfPlace),
                    ([0, offset], 0, Placement::OutOfPlace),
                ] {
                    let count = 1 + generator.size_up_to(4 * KIB) / data_type.size();
                    let op = generator.op(kind, data_type, count);
                    comm.run(Op { offsets, offset_step, placement, ..op })?;
                }
            }
        }
    }
    Ok(())
}

fn count_zero(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for kind in generator.kinds() {
        for null_if_unused in [true, false] {
            comm.run(Op { null_if_unused, ..generator.sized(kind, 0) })?;
            // The ranks must still be in step.
            comm.run(generator.sized(kind, 100))?;
        }
    }
    Ok(())
}

/// Algorithms change and chunks end at powers of two, so this runs just below, at and just above
/// each, and between them, from one element up. Large sizes get one case a power.
fn sizes(cx: &Context) -> Result<()> {
    const MOST_BYTES: usize = 6 * MIB;
    const MOST_BYTES_FOR_ALL_NEIGHBOURS: usize = 256 * KIB;
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for kind in generator.kinds() {
        let blocks = kind.blocks(cx.ranks);
        let powers = (0..).map(|power| 1usize << power);
        for bytes in powers.take_while(|bytes| bytes * blocks <= MOST_BYTES) {
            let small = bytes * blocks <= MOST_BYTES_FOR_ALL_NEIGHBOURS;
            // The reference takes its time by the element, so large cases use wide ones.
            let sizes = if bytes * blocks <= MIB { 1..=bytes } else { 4..=bytes };
            let types: Vec<_> =
                DataType::ALL.into_iter().filter(|each| sizes.contains(&each.size())).collect();
            let data_type = generator.pick(&types);
            let count = bytes / data_type.size();
            let between = count + generator.rng.usize(..=count / 2);
            let counts = match small {
                true => vec![count - 1, count, count + 1, between | 1],
                false => vec![generator.pick(&[count, between | 1])],
            };
            for count in counts {
                comm.run(generator.op(kind, data_type, count))?;
            }
        }
    }
    Ok(())
}

/// The last count within, and the first past, each limit that `sizes` does not pin down: the large
/// ones, and those on a whole buffer whose blocks are then no power of two.
fn thresholds(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for kind in Kind::REDUCING.into_iter().chain([Kind::Broadcast, Kind::AllGather]) {
        let blocks = kind.blocks(cx.ranks);
        let (limits, data_type) = match kind {
            _ if blocks > 1 => (10..=18, DataType::Uint8),
            Kind::AllReduce => (19..=22, DataType::Int64),
            _ => (19..=19, DataType::Int64),
        };
        for limit in limits.map(|power| 1usize << power) {
            let within = limit / data_type.size() / blocks;
            comm.run_each([within, within + 1].map(|count| generator.op(kind, data_type, count)))?;
        }
    }
    Ok(())
}

fn every_bit_pattern(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for data_type in DataType::ALL.into_iter().filter(|data_type| data_type.size() <= 2) {
        let reductions = OperatorKind::ALL.map(|operator| (Kind::AllReduce, operator));
        let copy = (Kind::AllGather, OperatorKind::BuiltIn(RedOp::Sum));
        for (kind, operator) in reductions.into_iter().chain([copy]) {
            let op = generator.op_with(kind, operator, data_type, 1 << 16);
            comm.run(Op { values: Values::EveryPattern, ..op })?;
        }
    }
    Ok(())
}

fn many_ranks(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    comm.run_each(generator.every_kind(&[1, 3 * KIB]))?;
    for kind in generator.kinds() {
        comm.run(generator.op(kind, DataType::Float64, 20_001 / kind.blocks(cx.ranks)))?;
    }
    cx.case("a group");
    comm.run_as_group(generator.mixture(20, KIB))
}

/// Leaves out the calls that would connect every rank to every other. The model takes each rank a
/// time that grows with the rank count, so the one large sum has a closed form instead.
fn hundreds_of_ranks(cx: &Context) -> Result<()> {
    const COUNT: usize = 10_001;
    const TYPE: DataType = DataType::Uint64;
    let (buffer, comm) = (cx.runtime.alloc(COUNT * TYPE.size())?, Comm::new(cx)?);
    comm.check_queries()?;
    let mut generator = cx.generator();
    for kind in Kind::REDUCING.into_iter().chain([Kind::AllGather, Kind::Broadcast]) {
        comm.run(generator.op(kind, DataType::Float32, 3))?;
    }

    cx.case("a large all-reduce");
    let factor = |rank: usize| hash(cx.options.seed, rank as u64);
    let times = |factor: u64| TYPE.pack((0..COUNT as u64).map(|i| hash(0, i).wrapping_mul(factor)));
    let mut bytes = times(factor(cx.rank()));
    buffer.upload(0, &bytes, cx.stream())?;
    let (data, sum, handle) = (buffer.at(0), RedOp::Sum.raw(), comm.handle().raw);
    // SAFETY: the buffer holds `COUNT` elements, and freeing it waits for the device.
    let code = unsafe {
        (cx.api.all_reduce)(data, data, COUNT, TYPE.raw(), sum, handle, cx.stream().raw())
    };
    cx.api.check("ncclAllReduce", code)?;
    comm.wait_for(cx.stream())?;
    buffer.download(0, &mut bytes, cx.stream())?;
    compare(TYPE, &bytes, &times((0..cx.ranks).map(factor).fold(0, u64::wrapping_add)), 0)
}
