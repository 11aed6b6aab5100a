//! Which code objects can run on which AMD GPU.

use crate::device::{Fp8Encoding, Peering};

/// The target in an architecture name. Features follow it, as in `gfx942:sramecc+:xnack-`; our
/// code suits any of them.
pub fn of_architecture(name: &str) -> &str {
    name.split(':').next().unwrap_or_default()
}

/// The targets whose code may run on `target`, best first. The runtime may still refuse one.
pub fn candidates(target: &str) -> impl Iterator<Item = &str> {
    std::iter::once(target).chain(generic(target))
}

/// As kernels-hip/platform_amd.h chooses it.
pub fn fp8_encoding(target: &str) -> Fp8Encoding {
    if target == "gfx942" { Fp8Encoding::Fnuz } else { Fp8Encoding::Ocp }
}

/// Whether writes that reach such a GPU over PCIe wait in its host data path (HDP) for a flush.
pub fn buffers_pcie_writes(target: &str) -> bool {
    !matches!(target, "gfx90a" | "gfx942" | "gfx950")
}

/// The data-centre families have xGMI. Those before gfx90a cannot write their L2 back in a kernel.
pub fn peering(target: &str) -> Peering {
    match target {
        "gfx90a" | "gfx942" | "gfx950" => Peering::Coherent,
        _ if target.starts_with("gfx9") => Peering::Linked,
        _ => Peering::Pcie,
    }
}

fn generic(target: &str) -> Option<&'static str> {
    // The last character is the stepping, which a generic target spans.
    let family = target.get(..target.len().checked_sub(1)?)?;
    Some(match (target, family) {
        ("gfx900" | "gfx902" | "gfx904" | "gfx906" | "gfx909" | "gfx90c", _) => "gfx9-generic",
        // Not gfx942: generic code would read its FNUZ fp8 as OCP.
        ("gfx950", _) => "gfx9-4-generic",
        (_, "gfx101") => "gfx10-1-generic",
        (_, "gfx103") => "gfx10-3-generic",
        (_, "gfx110" | "gfx115") => "gfx11-generic",
        (_, "gfx120") => "gfx12-generic",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tried(architecture: &str) -> Vec<&str> {
        candidates(of_architecture(architecture)).collect()
    }

    #[test]
    fn the_exact_target_comes_before_the_generic_one() {
        assert_eq!(tried("gfx1036"), ["gfx1036", "gfx10-3-generic"]);
        assert_eq!(tried("gfx1102"), ["gfx1102", "gfx11-generic"]);
        assert_eq!(tried("gfx1150"), ["gfx1150", "gfx11-generic"]);
        assert_eq!(tried("gfx906:sramecc+:xnack-"), ["gfx906", "gfx9-generic"]);
    }

    #[test]
    fn gfx942_never_gets_generic_code() {
        assert_eq!(tried("gfx942:sramecc+:xnack-"), ["gfx942"]);
    }

    #[test]
    fn neighbours_with_other_instructions_get_no_generic_code() {
        for target in ["gfx908", "gfx90a", "gfx1250", ""] {
            assert_eq!(tried(target), [target]);
        }
    }
}
