//! The kernel ABI: everything in its header, under Rust's naming rules.

use std::error::Error;

use bindgen::callbacks::{
    DeriveInfo, DeriveTrait, EnumVariantValue, ImplementsTrait, ItemInfo, ItemKind, ParseCallbacks,
    TypeKind,
};
use bindgen::{Builder, EnumVariation};

use crate::rustfmt;

pub const HEADER: &str = "kernels-hip/abi.h";

const IMPORTS: &str =
    "use serde::{Deserialize, Serialize};\nuse zerocopy::{FromBytes, Immutable, IntoBytes};";

/// The kernels count in 32 bits, but Rust uses these as lengths.
const LENGTHS: [&str; 11] = [
    "MAX_SHORT_MESSAGES",
    "MAX_REQUESTS",
    "CALL_KINDS",
    "LOCAL_P2P_TOTALS",
    "REMOTE_P2P_TOTALS",
    "MAX_RANKS",
    "MAX_LINKS",
    "MAX_TEMPLATE_STEPS",
    "MAX_SCHEDULE_STEPS",
    "MAX_SHORT_OPS",
    "RECENT_CALLS",
];

/// What bindgen has no callback for: the start of a line of its output, and what to add after it.
const INSERTIONS: [(&str, &str); 2] = [
    ("pub enum Shortcut ", "#[default]\n"),
    // The host rewrites the start of `DeviceComm` on resume, and must leave the rest alone.
    ("pub links: [Link;", "}\n#[repr(C)]\npub struct CallCounts {\n"),
];

#[derive(Debug)]
struct RustNames;

impl ParseCallbacks for RustNames {
    /// `kMaxLinks` becomes `MAX_LINKS`.
    fn item_name(&self, item: ItemInfo) -> Option<String> {
        if item.kind != ItemKind::Var {
            return (item.name == "PeerBits").then(|| "Peers".into());
        }
        let mut name = String::new();
        for letter in item.name.strip_prefix('k')?.chars() {
            if letter.is_ascii_uppercase() && !name.is_empty() {
                name.push('_');
            }
            name.push(letter.to_ascii_uppercase());
        }
        Some(name)
    }

    /// `kFused` becomes `Fused`. `kPatternShortcut` and `kNoShortcut` lose their enum's name too.
    fn enum_variant_name(
        &self,
        of: Option<&str>,
        name: &str,
        _: EnumVariantValue,
    ) -> Option<String> {
        let name = name.strip_prefix('k')?;
        let name = name.strip_suffix(of?).unwrap_or(name);
        Some(if name == "No" { "None" } else { name }.into())
    }

    /// `PeerBits` is left out, since it becomes `Peers`.
    fn blocklisted_type_implements_trait(
        &self,
        _: &str,
        _: DeriveTrait,
    ) -> Option<ImplementsTrait> {
        Some(ImplementsTrait::Yes)
    }

    /// `IntoBytes` also refuses a struct with hidden padding.
    fn add_derives(&self, item: &DeriveInfo) -> Vec<String> {
        let own: &[&str] = match (item.kind, item.name) {
            (_, "Link" | "Pattern" | "RemoteEnd" | "Shortcut") => &["Default"],
            (_, "P2pOp" | "ProbeLink" | "ScratchRing") => &["Default"],
            (_, "OneSidedOp" | "ProbeResult") => &["Default", "FromBytes"],
            (_, "Protocol") => &["Serialize", "Deserialize"],
            (TypeKind::Struct, "TemplateStep" | "Pieces") => &["PartialEq", "Eq"],
            _ => &[],
        };
        own.iter().chain(&["Immutable", "IntoBytes"]).map(|&name| name.into()).collect()
    }
}

pub fn generate(builder: Builder) -> Result<String, Box<dyn Error>> {
    let bindings = builder
        .header("kernels-hip/rank_state.h")
        .clang_args(["-xc++", "-std=c++20", "-Wno-pragma-once-outside-header"])
        .allowlist_file("kernels-hip/(abi|rank_state).h")
        .blocklist_type("ox::(EmptyArguments|Header|PeerBits)")
        .disable_name_namespacing()
        .default_enum_style(EnumVariation::Rust { non_exhaustive: false })
        .parse_callbacks(Box::new(RustNames))
        .generate()?;
    let mut code = format!("{IMPORTS}\n\n");
    for line in rustfmt::format(&bindings.to_string())?.lines() {
        code += &with_rust_integers(line);
        let insertion = INSERTIONS.iter().find(|(start, _)| line.trim_start().starts_with(start));
        code += insertion.map_or("", |(_, text)| text);
    }
    Ok(code)
}

/// Replaces the header's integer aliases, which bindgen calls `u32_` and so on, by Rust's types.
fn with_rust_integers(line: &str) -> String {
    let mut line =
        format!("{line}\n").replace("::std::os::raw::c_short", "i16").replace("usize]", "]");
    for integer in ["u8", "u16", "u32", "u64", "i32", "i64"] {
        if line.starts_with(&format!("pub type {integer}_ ")) {
            return String::new();
        }
        line = line.replace(&format!("{integer}_"), integer);
    }
    match line.strip_prefix("pub const ").and_then(|rest| rest.split_once(':')) {
        Some((name, _)) if LENGTHS.contains(&name) => line.replace(": u32", ": usize"),
        // Sizes and offsets are added to addresses.
        Some((name, _)) if name.ends_with("_AT") || name.ends_with("_BYTES") => {
            line.replace(": u32", ": u64")
        }
        _ => line,
    }
}
