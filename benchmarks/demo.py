"""Counts the demo's verdicts for several seeds, to show whether they depend on the default one.

python benchmarks/demo.py [SEED ...]
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import coevoad

for seed in map(int, sys.argv[1:] or range(10)):
    with tempfile.TemporaryDirectory() as output_directory:
        verdicts = {
            Path(row["path"]): row.get("verdict", "error") for row in coevoad.run_demo(output_directory, seed=seed)
        }
    counts = Counter(
        (path.parent.name, "good" if path.stem.startswith("good") else "defective", verdict)
        for path, verdict in verdicts.items()
    )
    print(f"seed {seed}:", "; ".join(f"{' '.join(key)}: {count}" for key, count in sorted(counts.items())), flush=True)
