"""Rebuilds a built-in model from the source that its model card lists. Build `default` first: it is `fast`'s teacher.

python recipes/builtin.py SOURCE default
python recipes/builtin.py SOURCE fast
"""

import sys

from distil import distill_heads

import coevoad
from coevoad.model.serialization import BUILTIN_DIRECTORY, read_model

source, preset = sys.argv[1:]
model = coevoad.train(source, preset=preset)
if preset == "fast":
    model = distill_heads(model, read_model("default"), source)
coevoad.evolve(source, model, out=BUILTIN_DIRECTORY / preset, overwrite=True)
