//! What buffers hold, and how reductions combine it.

use zerocopy::IntoBytes;

use crate::algo::{DataType, Operator};

/// A type that a [`Buffer`](crate::Buffer) can hold. No other crate can add one.
pub trait Element: Sealed + Copy + Default + Send + Sync + 'static {}

/// Its functions stand in for bounds that would make `zerocopy` a part of this API.
pub trait Sealed: Sized {
    #[doc(hidden)]
    const DATA_TYPE: DataType;
    #[doc(hidden)]
    fn bytes_of(elements: &[Self]) -> &[u8];
    #[doc(hidden)]
    fn bytes_of_mut(elements: &mut [Self]) -> &mut [u8];
}

macro_rules! elements {
    ($($element:ty = $data_type:ident),*) => {$(
        impl Element for $element {}

        impl Sealed for $element {
            const DATA_TYPE: DataType = DataType::$data_type;

            fn bytes_of(elements: &[Self]) -> &[u8] {
                elements.as_bytes()
            }

            fn bytes_of_mut(elements: &mut [Self]) -> &mut [u8] {
                elements.as_mut_bytes()
            }
        }
    )*};
}

elements!(i8 = I8, u8 = U8, i32 = I32, u32 = U32, i64 = I64, u64 = U64, f32 = F32, f64 = F64);

/// How a reduction combines the ranks' elements. Integers wrap around.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The greatest, or NaN if there is one.
    Max,
    /// The least, or NaN if there is one.
    Min,
    /// The mean, which for integers is rounded toward zero.
    Avg,
}

impl Op {
    pub(super) fn operator(self) -> Operator {
        match self {
            Self::Sum => Operator::Sum,
            Self::Prod => Operator::Prod,
            Self::Max => Operator::Max,
            Self::Min => Operator::Min,
            Self::Avg => Operator::Avg,
        }
    }
}
