"""The library's hand-written view of HIP, read from its Rust source so that no check can lag."""

import re
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "src/device/gpu"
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


def functions() -> list[Function]:
    rows = re.findall(rf'= {NAME}(?: \| "\w+")?\s*\((.*?)\)(?: -> ([^;]+))?;\n', source(), re.S)
    if sorted(row[0] for row in rows) != sorted(re.findall(NAME, source())) or not rows:
        raise SystemExit(f"the tables in {FOLDER} were misread")
    return [
        Function(name, [each.strip() for each in types.split(",") if each], result or "Code")
        for name, types, result in rows
    ]


def constants() -> dict[str, int]:
    found = re.findall(r"\bconst (\w+): \w+ = (\d\w*);", source())
    return {name: int(value, 0) for name, value in found}


def structs() -> dict[str, dict[str, str]]:
    """The fields of each `repr(C)` struct. That of a tuple struct is called `bytes`."""
    found = {}
    declaration = r"#\[repr\(C.*\s*pub struct (\w+) ?(?:\((?:pub )?(.*)\);|\{([^}]*)\})"
    for name, only, named in re.findall(declaration, source()):
        if name in found:
            raise SystemExit(f"two structs in {FOLDER} are called {name}")
        found[name] = {"bytes": only} if only else dict(re.findall(r"(\w+): (.*),", named))
    return found
