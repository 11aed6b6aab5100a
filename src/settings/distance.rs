//! Distances between devices, by NCCL's names for them.

use oxccl_net::variables::integer;

use super::grammar::{Grammar, Reading, look_up, names};

/// The greatest distance at which GPUs use peer memory. Reads as whether that rules it out.
pub(super) fn p2p_level() -> Grammar<bool> {
    /// With the number that old releases of NCCL used, or that of the next one out.
    const NAMES: [(&str, i128); 11] = [
        ("LOC", 0),
        ("NVL", 1),
        ("XGMI", 1),
        ("NVB", 1),
        ("C2C", 1),
        ("PIX", 1),
        ("PXB", 2),
        ("P2C", 3),
        ("PXN", 3),
        ("PHB", 3),
        ("SYS", 4),
    ];
    Grammar::new(allowed(&NAMES), |value| match look_up(&NAMES, value).or_else(|| integer(value)) {
        Some(0) => Reading::Valid(true),
        Some(1..4) => {
            let caveat = "has no effect: oxccl uses peer memory at any distance, unless \
                          NCCL_P2P_DISABLE=1";
            Reading::Caveat(false, caveat.into())
        }
        Some(4..) => Reading::Valid(false),
        _ => Reading::Ignored,
    })
}

/// The greatest distance between a GPU and a NIC at which the NIC uses the GPU's memory.
pub(super) fn gdr_level() -> Grammar<u8> {
    /// With the number that old releases of NCCL used, or that of the next one in.
    const NAMES: [(&str, u8); 7] =
        [("LOC", 0), ("PIX", 1), ("PXB", 2), ("P2C", 2), ("PXN", 2), ("PHB", 3), ("SYS", 4)];
    Grammar::new(allowed(&NAMES), |value| {
        let number = || u8::try_from(integer(value)?.min(4)).ok();
        look_up(&NAMES, value).or_else(number).map_or(Reading::Ignored, Reading::Valid)
    })
}

fn allowed<T>(levels: &[(&str, T)]) -> String {
    format!("one of {}, or an integer, 0 or more", names(levels))
}
