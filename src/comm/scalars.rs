//! A communicator's PreMulSum operators.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix_futex_sync::Mutex;

use crate::algo::{DataType, Operator, Scalar};
use crate::error::{Error, Result};

/// Numbers are not reused soon, nor between communicators, so a stale or foreign one is caught.
static NEXT: AtomicU32 = AtomicU32::new(0);
const FIRST_NUMBER: i32 = 1 << 30;

#[derive(Default)]
pub struct Scalars(Mutex<HashMap<i32, (DataType, Scalar)>>);

fn unknown(number: i32) -> Error {
    Error::argument(format!(
        "unknown operator {number}; use 0 to 4, or a live one that ncclRedOpCreatePreMulSum made \
         for this communicator"
    ))
}

impl Scalars {
    pub fn create(&self, data_type: DataType, scalar: Scalar) -> i32 {
        let number =
            FIRST_NUMBER | NEXT.fetch_add(1, Ordering::Relaxed) as i32 & (FIRST_NUMBER - 1);
        self.0.lock().insert(number, (data_type, scalar));
        number
    }

    pub fn destroy(&self, number: i32) -> Result<()> {
        let unknown = || {
            Error::argument(format!(
                "{number} is not a live PreMulSum operator of this communicator"
            ))
        };
        self.0.lock().remove(&number).map(drop).ok_or_else(unknown)
    }

    /// The operator that `number` stands for in a call on `data_type`.
    pub fn resolve(&self, number: i32, data_type: DataType) -> Result<Operator> {
        if let Some(&operator) = Operator::BUILT_IN.get(number as usize) {
            return Ok(operator);
        }
        match *self.0.lock().get(&number).ok_or_else(|| unknown(number))? {
            (made_for, scalar) if made_for == data_type => Ok(Operator::PreMulSum(scalar)),
            (made_for, _) => Err(Error::argument(format!(
                "the PreMulSum operator was made for {} and the call is on {}; make one for \
                 each type",
                made_for.name(),
                data_type.name()
            ))),
        }
    }
}
