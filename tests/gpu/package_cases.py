"""The cases that use Weft as it is installed: from the wheel, and under aws-ofi-nccl's names."""

import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import evidence
import gin_cases
import torch_cases
from suite import Case, Suite

LOADED = r"Successfully loaded external network plugin "


def from_wheel(suite: Suite, wheel: Path) -> Case:
    """Only `weft run` selects the plugin, and NCCL has to name the copy that pip installed."""
    installed = LOADED + r"\S+/from-wheel/lib/libnccl-net-weft\.so"
    job = replace(suite.job(0, 0), plugin=None, net_name=None, extra_lines=(installed,))
    script = Path(__file__).absolute().with_name("from-wheel")
    training = torch_cases.ddp(job)

    def check_stdout(text: str) -> Iterator[str]:
        yield from evidence.has_lines(text, ["^weft doctor passed$"])
        yield from training.check_stdout(text)

    command = [str(script), sys.executable, str(wheel), str(job.ranks)]
    return Case(f"wheel.{job.label}", command, job, check_stdout, starts_ranks=True)


def under_ofi_names(suite: Suite, folder: Path) -> Iterator[Case]:
    """The settings of images that have aws-ofi-nccl. With each, NCCL has to find the network, the
    tuner and GIN."""
    images = {
        "ofi-default": (None, None, "libnccl-net.so"),
        "ofi-named": ("ofi", "ofi", "libnccl-net-ofi.so"),
        "ofi-ngc": ("aws-ofi", str(folder / "libnccl-ofi-tuner.so"), "libnccl-net-aws-ofi.so"),
    }
    for n in suite.oldest_and_newest():
        if suite.nccls[n].release < gin_cases.FIRST_WITH_GIN:
            continue
        for name, (plugin, tuner, file) in images.items():
            job = replace(
                suite.job(n, n),
                plugin=plugin,
                net_name=None,
                library_folder=folder,
                extra_settings={
                    "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV,TUNING",
                    **({"NCCL_TUNER_PLUGIN": tuner} if tuner else {}),
                },
                extra_lines=(
                    LOADED + re.escape(str(folder / file)),
                    r"Using network Weft$",
                    r"TUNER/Plugin: Using Weft",
                ),
                uses_channels=False,
                uses_windows=True,
            )
            yield gin_cases.alltoall(suite, name, job)
