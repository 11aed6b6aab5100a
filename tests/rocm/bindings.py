"""Compiles assertions that our HIP and HSA declarations agree with each release of AMD's headers.

The structs and constants are generated from the oldest release, and the function tables are written
by hand. With --oldest-headers this only prints that release's folder, for `make bindings`.
"""

import contextlib
import json
import re
import sys
from collections.abc import Iterator

import tables
from surface import Header
from wheels import Wheel

CACHE = tables.FOLDER.parents[2] / ".tools/headers"
# Defines each of our constants in terms of AMD's.
VALUES = tables.FOLDER.parents[2] / "tests/bindings/hip.h"
API = "hip/hip_runtime_api.h"
HSA = "hsa/hsa_ext_amd.h"
EXT_LAUNCH = "hipExtModuleLaunchKernel"
# Each release's wheel, and the headers in it that declare functions of ours.
RELEASES = {
    (6, 0): (Wheel("tensorflow-rocm==2.14.0.600", API), [API, HSA, "hip/hiprtc.h"]),
    (7, 1): (Wheel("triton==3.9.0", API, python="3.12"), [API, HSA]),
}

SCALARS = {
    "c_void": "void",
    **dict.fromkeys(["u8", "c_char", "c_uchar"], "char"),
    "c_ushort": "short",
    **dict.fromkeys(["c_int", "c_uint", "Code", "i32", "u32"], "int"),
    **dict.fromkeys(["u64", "usize", "RawHandle"], "long"),
    "AgentVisitor": "void*",
}
# By the result of __builtin_classify_type: which registers carry a value.
PRELUDE = """
#define CLASS(T) __builtin_classify_type(*(__typeof__(T)*)0)
#define IS_WORD(T) (CLASS(T) >= 1 && CLASS(T) <= 5)
#define SAME(A, B) (sizeof(A) == sizeof(B) && (IS_WORD(A) ? IS_WORD(B) : CLASS(A) == CLASS(B)))
"""


def in_c(rust: str) -> str:
    if pointer := re.fullmatch(r"\*(?:mut|const) (.*)", rust):
        return f"__typeof__({in_c(pointer[1])})*"
    if array := re.fullmatch(r"\[(\w+); (\d+)\]", rust):
        return f"__typeof__({in_c(array[1])}[{array[2]}])"
    if rust.startswith("unsafe extern"):
        return "void*"
    return SCALARS.get(tables.aliases().get(rust, rust), f"struct our_{rust}")


def declarations(header: Header, prelude: str) -> dict[str, tuple[str, list[str]]]:
    """Each function's result type and argument types."""
    unit = json.loads(header.read("-w", "-fsyntax-only", "-Xclang", "-ast-dump=json", then=prelude))
    return {
        node["name"]: (
            node["type"]["qualType"].split("(")[0],
            [p["type"]["qualType"] for p in node.get("inner", []) if p["kind"] == "ParmVarDecl"],
        )
        for node in unit["inner"]
        if node["kind"] == "FunctionDecl"
    }


def function_tests(ours: tables.Function, result: str, types: list[str]) -> Iterator[str]:
    yield f"{len(ours.arguments)} == {len(types)} /* arguments */"
    for rust, theirs in zip([ours.result, *ours.arguments], [result, *types], strict=False):
        # A struct of one word is passed as that word.
        theirs = "__typeof__(((hsa_agent_t*)0)->handle)" if theirs == "hsa_agent_t" else theirs
        theirs = f"__typeof__({theirs})"
        yield f"SAME({in_c(rust)}, {theirs})"
        is_untyped = re.fullmatch(r"\*\w+ c_void", rust) or theirs == "__typeof__(void *)"
        if rust.startswith("*") and not is_untyped:
            yield f"sizeof(*({in_c(rust)})0) == sizeof(*({theirs})0)"


def data_tests() -> Iterator[tuple[str, str]]:
    for name, value in tables.constants().items():
        yield name, f"{name} == {value}"
    # AMD's headers have no name for the rest, which are checked as fields or as arguments.
    for name, fields in tables.structs().items():
        if name.startswith("hip") and "__" not in name:
            yield name, f"sizeof(struct our_{name}) == sizeof({name})"
            for field in fields:
                # bindgen writes `type` as `type_`.
                theirs = field.removesuffix("_")
                yield name, f"offsetof(struct our_{name}, {field}) == offsetof({name}, {theirs})"


def launch_with_event(wheel: Wheel) -> str:
    """Its header is C++, so this is its declaration without the default arguments."""
    text = (wheel.include_directory(CACHE) / "hip/hip_ext.h").read_text()
    (declaration,) = re.findall(rf"^hipError_t {EXT_LAUNCH}\([^;]*;\n", text, re.MULTILINE)
    return re.sub(r" = \w+", "", declaration)


def check(release: tuple[int, int], wheel: Wheel, headers: list[str]) -> None:
    header = Header(wheel.include_directory(CACHE), wheel.header)
    code = "".join(f"#include <{name}>\n" for name in ["stddef.h", *headers])
    if release == min(RELEASES):
        code += launch_with_event(wheel)
    declared = declarations(header, code)
    tests = [("release", f"HIP_VERSION / 100000 == {100 * release[0] + release[1]}"), *data_tests()]
    if release > min(RELEASES):
        tests += ((name, f"{name} == {value}") for name, value in tables.later_constants().items())
    functions = tables.functions(release)
    if "hip/hiprtc.h" not in headers:
        functions = [each for each in functions if not each.name.startswith(("hiprtc", EXT_LAUNCH))]
    for function in functions:
        if function.name not in declared:
            raise SystemExit(f"{wheel.requirement} does not declare {function.name}")
        found = function_tests(function, *declared[function.name])
        tests += ((function.name, test) for test in found)

    code += f'#include "{VALUES}"\n{PRELUDE}'
    # A nested struct is generated after the one that holds it.
    for name, fields in sorted(tables.structs().items(), key=lambda it: "__" not in it[0]):
        members = "".join(f"{in_c(rust)} {field}; " for field, rust in fields.items())
        code += f"struct our_{name} {{ {members}}};\n"
    code += "".join(f'_Static_assert({test}, "{name}");\n' for name, test in tests)
    header.read("-w", "-fsyntax-only", then=code)
    print(
        f"HIP {release[0]}.{release[1]}: {len(tests)} assertions on {len(functions)} functions hold"
    )


def main() -> int:
    if sys.argv[1:] == ["--oldest-headers"]:
        with contextlib.redirect_stdout(sys.stderr):
            folder = RELEASES[min(RELEASES)][0].include_directory(CACHE)
        print(folder)
        return 0
    for release, (wheel, headers) in RELEASES.items():
        check(release, wheel, headers)
    return 0


if __name__ == "__main__":
    sys.exit(main())
