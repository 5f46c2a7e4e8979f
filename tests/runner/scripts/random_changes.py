"""Makes seeded random changes to a few paths, and prints all that it sees of them."""

import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ["a.txt", "b.txt", "log.txt", "ckpt", "latest", "empty", "new", "1", "2", "w.bin"]
draw, held = random.Random(sys.argv[1]), []


def write(path, _):
    file = open(path, draw.choice(["w", "a", "r+", "x", "a+"]), buffering=1)  # noqa: SIM115
    file.write(f"{draw.random()}\n")
    held.append(file) if draw.random() < 0.3 else file.close()


def write_to_held(*_):
    if held:
        file = held.pop(draw.randrange(len(held)))
        file.write("late\n")
        held.append(file) if draw.random() < 0.5 else file.close()


CHANGES = [
    *(write, write, write_to_held, os.rename, os.rename, shutil.copyfile),
    lambda path, other: os.symlink(os.path.basename(other), path),
    lambda path, _: os.remove(path),
    lambda path, _: os.makedirs(path),
    lambda path, _: shutil.rmtree(path),
    lambda path, _: os.truncate(path, 3),
    lambda path, _: os.chmod(path, 0o700),
    lambda path, _: os.utime(path),
]
for _ in range(150):
    paths = ["/".join(draw.choices(NAMES, k=draw.choice([1, 1, 1, 2, 3]))) for _ in range(2)]
    try:
        draw.choice(CHANGES)(*paths)
    except OSError as error:
        print(paths, error.errno)
for path in sorted(Path().rglob("*")):
    print(path, oct(path.lstat().st_mode), path.read_bytes() if os.path.isfile(path) else "")
