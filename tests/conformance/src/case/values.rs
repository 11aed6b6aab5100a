//! Input data. Each element follows from a seed, a rank and an index, so every rank can make any
//! part of any other's input.

use std::ops::Range;

use oxccl_harness::api::DataType;

/// Every type holds the whole numbers up to this one.
pub const EXACT_TERMS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// Random bits, which for floats include NaN payloads.
    Noise,
    /// Numbers close enough for rounding and order to matter, mixed with the edges of the type.
    Awkward,
    /// Over 65,536 elements, every pair of 8-bit patterns on ranks 0 and 1, or every 16-bit pattern
    /// on rank 0.
    EveryPattern,
    /// -1, 0 and 1, which `EXACT_TERMS` ranks reduce without rounding in any type and order.
    Exact,
    /// The same for any number of ranks, since at each index all but `EXACT_TERMS` of them hold 0.
    Sparse { ranks: usize },
    /// Floats of either sign from 1/2 to 2, with every bit in use: they round, but never overflow.
    NearOne,
    /// The first `period` of those, again and again.
    Rows { period: usize },
}

impl Values {
    pub fn bytes(
        self,
        data_type: DataType,
        seed: u64,
        rank: usize,
        range: Range<usize>,
    ) -> Vec<u8> {
        let own_seed = hash(seed, rank as u64);
        let size = data_type.size();
        let indices = range.start as u64..range.end as u64;
        match (self, rank, size) {
            (Self::Noise, ..) => noise(own_seed, range.start * size..range.end * size),
            (Self::EveryPattern, 0, _) => data_type.pack(indices),
            (Self::EveryPattern, 1, 1) => data_type.pack(indices.map(|index| index >> 8)),
            (Self::Awkward | Self::EveryPattern, ..) => {
                let notable = NotableValues::new(data_type);
                let pick = |index| notable.pick(hash(!seed, index), hash(own_seed, index));
                data_type.pack(indices.map(pick))
            }
            (Self::NearOne, ..) => {
                let NotableValues { sign, binade, one, .. } = NotableValues::new(data_type);
                let near = |random: u64| random & sign | (one - binade + random % (2 * binade));
                data_type.pack(indices.map(|index| near(hash(own_seed, index))))
            }
            (Self::Rows { period }, ..) => {
                let row = Self::NearOne.bytes(data_type, seed, rank, 0..period);
                let rows = row.iter().cycle().skip(range.start % period * size);
                rows.take(range.len() * size).copied().collect()
            }
            (Self::Exact | Self::Sparse { .. }, ..) => {
                let takes_part = |index| match self {
                    Self::Sparse { ranks } => {
                        (hash(!seed, index) as usize % ranks + rank) % ranks < EXACT_TERMS
                    }
                    _ => true,
                };
                let choices = [0.0, 1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -1.0];
                let choices = choices.map(|value| data_type.bits_of(value));
                let pick = |index| choices[hash(own_seed, index) as usize % 8];
                data_type.pack(indices.map(|index| if takes_part(index) { pick(index) } else { 0 }))
            }
        }
    }
}

/// Word `index` of the SplitMix64 sequence that starts at `seed`.
#[inline]
pub fn hash(seed: u64, index: u64) -> u64 {
    let mut word = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

/// Part of the endless random byte string that `seed` names.
pub fn noise(seed: u64, range: Range<usize>) -> Vec<u8> {
    let words = range.start as u64 / 8..range.end.div_ceil(8) as u64;
    let words: Vec<[u8; 8]> = words.map(|word| hash(seed, word).to_le_bytes()).collect();
    words.as_flattened()[range.start % 8..][..range.len()].to_vec()
}

/// The interesting values of one type.
struct NotableValues {
    sign: u64,
    /// How far apart in bits a float and its double are; 0 for an integer.
    binade: u64,
    one: u64,
    largest: u64,
    edges: [u64; 8],
}

impl NotableValues {
    fn new(data_type: DataType) -> Self {
        let positive = data_type.mask() >> 1;
        let sign = positive + 1;
        if !data_type.is_float() {
            let edges = [0, 0, 1, 1, 2, positive - 1, positive, positive];
            return Self { sign, binade: 0, one: 1, largest: positive, edges };
        }
        let one = data_type.bits_of(1.0);
        let binade = data_type.bits_of(2.0) - one;
        let is_finite = |bits: &u64| data_type.value_of(*bits).is_finite();
        let largest = Some(positive - 1).filter(is_finite).unwrap_or(positive - binade);
        // Past the largest come infinity and a signalling NaN, in the types that have them.
        let edges = [0, 0, 1, binade, one, largest, largest + 1, (largest + 2).min(positive)];
        Self { sign, binade, one, largest, edges }
    }

    /// All ranks share `theme` for an index, so that denormals meet denormals and zeros meet zeros.
    #[inline]
    fn pick(&self, theme: u64, random: u64) -> u64 {
        let sign = random & self.sign;
        let edge = sign | self.edges[random as usize % 8];
        let spread = |binades: u64| random & (self.binade * binades).saturating_sub(1);
        match theme % 16 {
            0 | 1 => edge,
            2 if random.is_multiple_of(3) => edge,
            3 => sign,
            4 => random,
            // Odd factors keep a product from wrapping to zero.
            _ if self.binade == 0 => random | (theme & 1),
            5 => sign | spread(2),
            6 => sign | (self.largest - spread(2)),
            _ => sign | (self.one - 2 * self.binade + spread(4)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_equals_that_part_of_the_whole() {
        for values in [Values::Noise, Values::Awkward, Values::EveryPattern, Values::Exact] {
            let whole = values.bytes(DataType::Float16, 7, 1, 0..100);
            assert_eq!(values.bytes(DataType::Float16, 7, 1, 13..58), whole[26..116]);
        }
    }

    #[test]
    fn awkward_floats_reach_every_edge() {
        for data_type in DataType::ALL.into_iter().filter(|data_type| data_type.is_float()) {
            let bytes = Values::Awkward.bytes(data_type, 1, 0, 0..1000);
            let all: Vec<u64> = (0..1000).map(|index| data_type.load(&bytes, index)).collect();
            let has = |value: f64| all.contains(&data_type.bits_of(value));
            assert!(has(0.0) && has(-0.0) && has(f64::INFINITY) && all.contains(&1), "{data_type}");
            assert!(all.iter().any(|&bits| data_type.value_of(bits).is_nan()), "{data_type}");
        }
    }
}
