"""Compiles assertions that our HIP and HSA bindings agree with AMD's headers."""

import json
import re
import sys
from collections.abc import Iterator

import tables
from surface import Header
from wheels import Wheel

CACHE = tables.FOLDER.parents[2] / ".tools/headers"
API = "hip/hip_runtime_api.h"
HSA = "hsa/hsa_ext_amd.h"
# Each release's wheel, and the headers in it that declare functions of ours.
RELEASES = {
    (6, 0): (Wheel("tensorflow-rocm==2.14.0.600", API), [API, HSA, "hip/hiprtc.h"]),
    (7, 1): (Wheel("triton==3.9.0", API, python="3.12"), [API, HSA]),
}

# What each of our constants stands for; None where it is no value of HIP's.
MEANINGS = {
    "SUCCESS": "hipSuccess",
    "OUT_OF_MEMORY": "hipErrorOutOfMemory",
    "NO_DEVICE": "hipErrorNoDevice",
    "NOT_READY": "hipErrorNotReady",
    "CAPTURE_ISOLATION": "hipErrorStreamCaptureIsolation",
    "PEER_ACCESS_ALREADY_ENABLED": "hipErrorPeerAccessAlreadyEnabled",
    "STREAM_NON_BLOCKING": "hipStreamNonBlocking",
    "EVENT_DISABLE_TIMING": "hipEventDisableTiming",
    "HOST_PORTABLE_AND_MAPPED": "hipHostRegisterPortable | hipHostRegisterMapped",
    "IPC_LAZY_PEER_ACCESS": "hipIpcMemLazyEnablePeerAccess",
    "CAPTURE_MODE_RELAXED": "hipStreamCaptureModeRelaxed",
    "CAPTURE_STATUS_NONE": "hipStreamCaptureStatusNone",
    "CAPTURE_STATUS_ACTIVE": "hipStreamCaptureStatusActive",
    "ADD_DEPENDENCIES": "hipStreamAddCaptureDependencies",
    "USER_OBJECT_NO_SYNC": "hipUserObjectNoDestructorSync",
    "USER_OBJECT_MOVE": "hipGraphUserObjectMove",
    "LAUNCH_BUFFER_POINTER": "HIP_LAUNCH_PARAM_BUFFER_POINTER",
    "LAUNCH_BUFFER_SIZE": "HIP_LAUNCH_PARAM_BUFFER_SIZE",
    "LAUNCH_END": "HIP_LAUNCH_PARAM_END",
    "MALLOC_UNCACHED": "hipDeviceMallocUncached",
    "MULTIPROCESSOR_COUNT": "hipDeviceAttributeMultiprocessorCount",
    "HDP_FLUSH_REGISTER": "hipDeviceAttributeHdpMemFlushCntl",
    "LINK_XGMI": "HSA_AMD_LINK_INFO_TYPE_XGMI",
    "ARCHITECTURE_AT": "offsetof(hipDeviceProp_t, gcnArchName)",
    "PINNED": "hipMemAllocationTypePinned",
    "FILE_DESCRIPTOR": "hipMemHandleTypePosixFileDescriptor",
    "ON_DEVICE": "hipMemLocationTypeDevice",
    "READ_WRITE": "hipMemAccessFlagsProtReadWrite",
    "MINIMUM_GRANULE": "hipMemAllocationGranularityMinimum",
    "VERSION_7_1": None,
    "LOG_LINES": None,
}

# Each struct of ours, with HIP's name for it and for the start of each field.
LAYOUTS = {
    "IpcHandle": ("hipIpcMemHandle_t", ["reserved"]),
    "DeviceProperties": ("hipDeviceProp_t", ["name"]),
    "Properties": (
        "hipMemAllocationProp",
        ["type", "requestedHandleType", "location", "win32HandleMetaData"],
    ),
    "Access": ("hipMemAccessDesc", ["location", "flags"]),
}

SCALARS = {
    "c_void": "void",
    **dict.fromkeys(["u8", "c_char"], "char"),
    **dict.fromkeys(["c_int", "c_uint", "Code", "i32", "u32"], "int"),
    **dict.fromkeys(["u64", "usize", "Handle"], "long"),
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
    return SCALARS.get(rust, f"struct {rust}")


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
        yield f"SAME({in_c(rust)}, {theirs})"
        is_untyped = re.fullmatch(r"\*\w+ c_void", rust) or theirs == "void *"
        if rust.startswith("*") and not is_untyped:
            yield f"sizeof(*({in_c(rust)})0) == sizeof(*({theirs})0)"


def data_tests() -> Iterator[tuple[str, str]]:
    constants, structs = tables.constants(), tables.structs()
    if unmatched := (constants.keys() ^ MEANINGS.keys()) | (structs.keys() ^ LAYOUTS.keys()):
        raise SystemExit(f"{__file__} and the Rust source must both have {sorted(unmatched)}")
    for name, value in constants.items():
        if MEANINGS[name]:
            yield name, f"{value} == (long)({MEANINGS[name]})"
    for name, fields in structs.items():
        theirs, their_fields = LAYOUTS[name]
        yield name, f"sizeof(struct {name}) == sizeof({theirs})"
        for field, their_field in zip(fields, their_fields, strict=True):
            yield name, f"offsetof(struct {name}, {field}) == offsetof({theirs}, {their_field})"


def check(release: tuple[int, int], wheel: Wheel, headers: list[str]) -> None:
    header = Header(wheel.include_directory(CACHE), wheel.header)
    code = "".join(f"#include <{name}>\n" for name in ["stddef.h", *headers])
    declared = declarations(header, code)
    tests = [("release", f"HIP_VERSION / 100000 == {100 * release[0] + release[1]}"), *data_tests()]
    functions = tables.functions()
    if "hip/hiprtc.h" not in headers:
        functions = [each for each in functions if not each.name.startswith("hiprtc")]
    for function in functions:
        if function.name not in declared:
            raise SystemExit(f"{wheel.requirement} does not declare {function.name}")
        found = function_tests(function, *declared[function.name])
        tests += ((function.name, test) for test in found)

    code += PRELUDE
    for name, fields in tables.structs().items():
        members = "".join(f"{in_c(rust)} {field}; " for field, rust in fields.items())
        code += f"struct {name} {{ {members}}};\n"
    code += "".join(f'_Static_assert({test}, "{name}");\n' for name, test in tests)
    header.read("-w", "-fsyntax-only", then=code)
    print(
        f"HIP {release[0]}.{release[1]}: {len(tests)} assertions on {len(functions)} functions hold"
    )


def main() -> int:
    for release, (wheel, headers) in RELEASES.items():
        check(release, wheel, headers)
    return 0


if __name__ == "__main__":
    sys.exit(main())
