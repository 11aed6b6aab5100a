//! Twelve types and six operators, as the few operators and formats that the kernels have.

use super::call::{Call, DataType, Operator, Scalar};
use crate::kernel_abi::{Format, Operand, RedOp, Reduction};

/// The least size of an accumulator. Narrower types are rounded when they leave a step.
pub const ACCUMULATOR_BYTES: u64 = 4;

/// The reduction of `call`, and its operand.
pub fn encode(call: &Call, ranks: u32) -> (Reduction, u64) {
    let data_type = call.data_type;
    let signed = matches!(data_type, DataType::I8 | DataType::I32 | DataType::I64);
    let integer = signed || matches!(data_type, DataType::U8 | DataType::U32 | DataType::U64);
    let reciprocal = |divisor: u32| match data_type {
        _ if integer => 1,
        DataType::F64 => (1.0 / f64::from(divisor)).to_bits(),
        _ => (1.0 / divisor as f32).to_bits().into(),
    };
    let all_bits = u64::MAX >> (64 - 8 * data_type.bytes());
    // Flipping the sign bit puts signed integers in unsigned order.
    let rising = if signed { all_bits ^ all_bits >> 1 } else { 0 };

    let (op, operand, value) = match call.operator {
        Operator::PreMulSum(Scalar::Value(bits)) => (RedOp::Sum, Operand::OwnValue, bits),
        Operator::PreMulSum(Scalar::Pointer(address)) => (RedOp::Sum, Operand::OwnPointer, address),
        _ if ranks == 1 || !call.collective.reduces() => (RedOp::Copy, Operand::Common, 0),
        Operator::Sum => (RedOp::Sum, Operand::Common, reciprocal(1)),
        Operator::Avg => (RedOp::Sum, Operand::Common, reciprocal(ranks)),
        Operator::Prod => (RedOp::Product, Operand::Common, 0),
        Operator::Min => (RedOp::Least, Operand::Common, rising),
        Operator::Max => (RedOp::Least, Operand::Common, rising ^ all_bits),
    };
    let divisor = match call.operator {
        Operator::Avg if signed => -(ranks as i16),
        Operator::Avg if integer => ranks as i16,
        _ => 0,
    };
    (Reduction { format: format(data_type), op, operand, unused: 0, divisor }, value)
}

/// The operand of a partial result, whose terms have been scaled already.
pub fn merged_operand(call: &Call) -> u64 {
    let scales = matches!(call.operator, Operator::Avg | Operator::PreMulSum(_));
    encode(&Call { operator: if scales { Operator::Sum } else { call.operator }, ..*call }, 2).1
}

fn format(data_type: DataType) -> Format {
    match data_type {
        DataType::I8 | DataType::U8 => Format::Int8,
        DataType::I32 | DataType::U32 => Format::Int32,
        DataType::I64 | DataType::U64 => Format::Int64,
        DataType::F16 => Format::F16,
        DataType::Bf16 => Format::Bf16,
        DataType::F32 => Format::F32,
        DataType::F64 => Format::F64,
        DataType::E4m3 => Format::E4m3,
        DataType::E5m2 => Format::E5m2,
    }
}
