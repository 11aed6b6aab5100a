//! Operations as all ranks see them, and what each rank's buffers hold before and after.

mod buffers;
mod generator;
mod op;
mod values;

pub use buffers::{Buffers, Pointer, Region};
pub use generator::{Generator, OperatorKind, Promises};
pub use op::{Kind, Op, Placement, Shape, Variant};
pub use values::{Values, hash, noise};
