"""Import vLLM's NCCL wrapper, unmodified, without the rest of vLLM and what that needs.

These files of its wheel are enough: envs.py, utils/nccl.py, and pynccl.py and pynccl_wrapper.py in
distributed/device_communicators. What else they import makes no NCCL call, and gets a stand-in.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch


def add_module(name: str, **contents: object) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(contents)


def load(*names: str) -> list[ModuleType]:
    root = Path(*importlib.util.find_spec("vllm").submodule_search_locations)
    # Without their own __init__.py, the packages import nothing.
    for folder in ("", "utils", "distributed", "distributed/device_communicators"):
        add_module(".".join(Path("vllm", folder).parts), __path__=[str(root / folder)])
    platform = SimpleNamespace(
        is_rocm=lambda: torch.version.hip is not None, fp8_dtype=lambda: torch.float8_e4m3fn
    )
    add_module("vllm.platforms", current_platform=platform)
    add_module("vllm.logger", init_logger=mock.Mock())
    add_module("vllm.utils.torch_utils", current_stream=torch.cuda.current_stream)
    add_module("vllm.distributed.utils", StatelessProcessGroup=type("Unused", (), {}))
    return [importlib.import_module(f"vllm.{name}") for name in names]
