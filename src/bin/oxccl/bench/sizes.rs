//! The message sizes of a run: a sweep or a list.

use std::iter::successors;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};

const DEFAULT_MIN: usize = 8;
const DEFAULT_MAX: usize = 16 << 20;
const DEFAULT_STEP: usize = 1 << 20;
/// More than any machine holds, and far enough from overflow for any sum of offsets.
const LARGEST: usize = 1 << 48;
const MOST_SIZES: usize = 10_000;

#[derive(Args, Debug)]
pub struct Sizes {
    /// The first size; K, M and G are powers of 1024 [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = parse_size)]
    minbytes: Option<usize>,

    /// The last size [default: 16M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = parse_size)]
    maxbytes: Option<usize>,

    /// Multiply the size by this at each step [default: 2, unless -i is given]
    #[arg(short = 'f', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    stepfactor: Option<u32>,

    /// Add this to the size at each step
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = parse_size)]
    stepbytes: Option<usize>,

    /// A comma list of sizes, in place of a sweep
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = parse_size)]
    #[arg(conflicts_with_all = ["minbytes", "maxbytes", "stepfactor", "stepbytes"])]
    sizes: Vec<usize>,
}

impl Sizes {
    pub fn is_sweep(&self) -> bool {
        self.sizes.is_empty()
    }

    /// Every size, in bytes.
    pub fn list(&self) -> Result<Vec<usize>> {
        if !self.is_sweep() {
            return Ok(self.sizes.clone());
        }
        let min = self.minbytes.unwrap_or(DEFAULT_MIN.min(self.maxbytes.unwrap_or(DEFAULT_MIN)));
        let max = self.maxbytes.unwrap_or(DEFAULT_MAX.max(min));
        ensure!(min <= max, "-b is {min} bytes, which is more than -e, {max} bytes");

        let factor = self.stepfactor.unwrap_or(if self.stepbytes.is_some() { 1 } else { 2 });
        let step = self.stepbytes.unwrap_or(DEFAULT_STEP);
        ensure!(factor > 1 || step > 0, "-i is 0, so the sweep would never end");
        let next = |&size: &usize| match factor {
            1 => size.checked_add(step),
            _ => size.checked_mul(factor as usize).map(|next| next.max(1)),
        };
        let sweep = successors(Some(min), next).take_while(|&size| size <= max);
        let sizes: Vec<_> = sweep.take(MOST_SIZES + 1).collect();
        ensure!(sizes.len() <= MOST_SIZES, "the sweep has over {MOST_SIZES} sizes; raise -i");
        Ok(sizes)
    }
}

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit.to_ascii_uppercase().as_str() {
        "" | "B" => 0,
        "K" | "KB" | "KIB" => 10,
        "M" | "MB" | "MIB" => 20,
        "G" | "GB" | "GIB" => 30,
        _ => return Err("the unit must be K, M or G"),
    };
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    let bytes = number.ok_or("use a size such as 512, 64K or 1.5G")? * f64::from(1 << shift);
    if bytes > LARGEST as f64 { Err("no machine has that much memory") } else { Ok(bytes as usize) }
}
