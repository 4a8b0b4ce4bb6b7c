"""Steps on `meta` tensors whose kernels are compiled as for a launch on a GPU, and never run."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from lion_engines.torch import modes, self_check
from lion_engines.torch.runners import triton as runner

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


class Driver(NamedTuple):
    """All that Triton asks of a device before it compiles. It keeps kernels by the device's id."""

    target: GPUTarget

    def get_current_device(self):
        return self.target.arch

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


class Launch(NamedTuple):
    is_pass: bool
    is_long: bool
    asm: dict

    @property
    def code(self):
        return self.asm["ptx"] if "ptx" in self.asm else self.asm["amdgcn"]

    def resources(self):
        """A thread's vector registers, and its bytes of memory for spills and a stack."""
        if "amdgcn" in self.asm:
            used = dict(re.findall(r"\.(\w+): +(\d+)", self.code))
            spilled = ("private_segment_fixed_size", "vgpr_spill_count", "sgpr_spill_count")
            return int(used["vgpr_count"]), sum(int(used[name]) for name in spilled)
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(self.asm["cubin"])
            report = subprocess.check_output([_CUOBJDUMP, "-res-usage", file.name], text=True)
        used = dict(re.findall(r"(\w+):(\d+)", report))
        return int(used["REG"]), int(used["STACK"]) + int(used["LOCAL"])


@contextmanager
def launches(target=None, **options):
    """A list of what is launched in the block. Without a target, nothing is compiled."""
    seen, run = [], triton.JITFunction.run

    def compile_only(kernel, *arguments, **keywords):
        keywords |= {"warmup": True, **options}
        asm = run(kernel, *arguments, **keywords).asm if target else {}
        is_long = bool(re.search(r"load\(_v\d+ \+ ", kernel.src))  # It reads more than scalars.
        seen.append(Launch(kernel.arg_names[0] == "_tasks", is_long, asm))

    driver = property(lambda _: Driver(TARGETS[target or "sm_90"]))
    with (
        mock.patch.object(type(triton.runtime.driver), "active", driver, create=True),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(runner, "_options", runner._options.__wrapped__),
        mock.patch.object(modes, "TRITON_DEVICES", {"meta"}),
        mock.patch.object(self_check, "passes", return_value=True),
    ):
        yield seen
