"""Runs the README's coevoad commands and Python examples in a temporary directory, on one of the demo's products.

python .ci/readme_examples.py PRODUCT_DIRECTORY
"""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# These need a running station, and the test suite covers them.
SKIPPED_COMMANDS = ("serve", "watch", "history")


def run_python(working_directory, *arguments):
    print("python", *arguments, flush=True)
    subprocess.run([sys.executable, *arguments], cwd=working_directory, check=True)


readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
code_blocks = re.findall(r"```(sh|python)\n(.*?)```", readme, re.DOTALL)
shell_lines = [line for language, code in code_blocks if language == "sh" for line in code.splitlines()]
commands = [shlex.split(line, comments=True) for line in shell_lines]

with tempfile.TemporaryDirectory() as temporary_directory:
    directory, product_directory = Path(temporary_directory), Path(sys.argv[1])
    shutil.copytree(product_directory / "new", directory / "photos")
    shutil.copytree(product_directory / "good", directory / "good-photos")
    shutil.copytree(product_directory / "trial", directory / "labelled")
    shutil.copy(directory / "photos/scratch-6.png", directory / "part.png")
    for command in commands:
        if command[:1] == ["coevoad"] and command[1] not in SKIPPED_COMMANDS:
            run_python(directory, "-m", *command)
    for language, code in code_blocks:
        if language == "python":
            run_python(directory, "-c", code)
