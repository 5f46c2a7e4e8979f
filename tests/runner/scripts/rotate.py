"""Rotates checkpoints as fast as it can, in the ways that trainers do. It needs no Paddle."""

import itertools
import os
import shutil
from pathlib import Path

log = open("log.txt", "a", buffering=1)  # noqa: SIM115
Path("../ready").touch()
for step in itertools.count(3):
    partial = Path(f"ckpt/partial-{step}")
    partial.mkdir()
    (partial / "w.bin").write_bytes(os.urandom(10_000))
    partial.rename(f"ckpt/{step}")
    os.symlink(f"ckpt/{step}", "next")
    os.replace("next", "latest")
    shutil.rmtree(f"ckpt/{step - 2}")
    shutil.copy("latest/w.bin", "a.txt")
    with open("b.txt", "r+") as file:
        file.write(str(step))
    print("saved", step, file=log)
