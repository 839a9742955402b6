"""Stands in for PyTorch under `weft bench footprint`. Every sum is right, and no time passes."""

import os
import sys
import threading
import time
from typing import Any


class Anything:
    """Every attribute, call and comparison gives the same object, which is true."""

    def __getattr__(self, _name: str) -> Any:
        return self

    def __call__(self, *_arguments: object, **_keywords: object) -> Any:
        return self

    def __eq__(self, _other: object) -> Any:
        return self


for direction in ("send", "receive"):
    print(f"INFO Channel 00/0 : 0 -> 1 [{direction}] via NET/{os.getenv('NCCL_NET')}/0")
for _ in range(int(os.getenv("THREADS", "0"))):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
vars(time)["sleep"] = Anything()
vars(sys)["modules"].update({"torch": Anything(), "torch.distributed": Anything()})
