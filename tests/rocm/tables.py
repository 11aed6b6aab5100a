"""The library's declarations of HIP, read from its Rust source so that no check can lag."""

import re
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "src/device/gpu"
# What the oldest releases lack, with the first that we know to have it.
LATER_FUNCTIONS = {"hipMemcpyBatchAsync": (7, 1)}
# The constants of copy_engines.rs, by AMD's names. ROCm 6.0 has none, so they are not generated.
LATER_CONSTANTS = {
    "hipMemcpyDeviceToDeviceNoCU": "HIP_WITHOUT_COMPUTE_UNITS",
    "hipMemcpySrcAccessOrderStream": "SOURCE_IN_STREAM_ORDER",
    "hipMemcpyFlagPreferOverlapWithCompute": "OVERLAP_WITH_COMPUTE",
}
NAME = r'"((?:hip|hsa_)\w+)"'


@dataclass(frozen=True)
class Function:
    name: str
    # As Rust spells the types.
    arguments: list[str]
    result: str


def source() -> str:
    """Every file that declares a table with a HIP or HSA function, without its comments."""
    texts = (re.sub(r"//.*", "", path.read_text()) for path in sorted(FOLDER.rglob("*.rs")))
    return "\n".join(text for text in texts if re.search(rf"table!\(.*= {NAME}", text, re.DOTALL))


def functions(release: tuple[int, int]) -> list[Function]:
    rows = re.findall(rf'= {NAME}(?:\s+\| "\w+")?\s*\((.*?)\)(?: -> ([^;]+))?;\n', source(), re.S)
    if sorted(row[0] for row in rows) != sorted(re.findall(NAME, source())) or not rows:
        raise SystemExit(f"the tables in {FOLDER} were misread")
    return [
        Function(name, [each.strip() for each in types.split(",") if each], result or "Code")
        for name, types, result in rows
        if LATER_FUNCTIONS.get(name, release) <= release
    ]


def later_constants() -> dict[str, int]:
    values = dict(re.findall(r"const (\w+): c_uint = (\d+);", source()))
    return {theirs: int(values[ours]) for theirs, ours in LATER_CONSTANTS.items()}


def generated() -> str:
    return (FOLDER / "generated.rs").read_text()


def aliases() -> dict[str, str]:
    return dict(re.findall(r"pub type (\w+) = (\w+);", generated()))


def constants() -> dict[str, int]:
    found = re.findall(r"pub const (\w+): \w+ = (-?\d+);", generated())
    if len(found) != generated().count("pub const ") or not found:
        raise SystemExit(f"the generated constants in {FOLDER} were misread")
    return {name: int(value) for name, value in found}


def structs() -> dict[str, dict[str, str]]:
    """The fields of each generated struct, and of each tuple struct that only holds bytes."""
    named = re.findall(r"pub struct (\w+) \{([^}]*)\}", generated())
    field = r"pub (?!__bindgen_padding)(\w+): (.*),"
    found = {name: dict(re.findall(field, fields)) for name, fields in named}
    for name, size in re.findall(r"struct (\w+)\((?:pub )?\[u8; (?:api::)?(\w+)\]\);", source()):
        found[name] = {"bytes": f"[u8; {constants()[size]}]"}
    if "#[repr(C" in re.sub(r"#\[repr\(C.*\s*pub struct \w+\(", "", source()):
        raise SystemExit(f"{FOLDER} declares a C struct by hand; generate it")
    return found
