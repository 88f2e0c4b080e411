"Run the blocks of a page in order. With --apart, each gets a process and a folder of its own."

import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def run(is_python, text, names):
    if saved := re.match(r"# Save as (\S+)\n", text):
        Path(saved[1]).write_text(text)
    elif is_python:
        exec(compile(text, text[:200], "exec"), names)
    else:
        subprocess.run(["bash", "-euo", "pipefail", "-c", text], check=True, timeout=900)


def run_apart(block):
    os.chdir(tempfile.mkdtemp(dir="."))
    run(*block, {"__name__": "__main__"})


blocks, shared = json.loads(Path(sys.argv[1]).read_text()), {"__name__": "__main__"}
sys.path.insert(0, "")  # As in a notebook
for block in blocks:
    if "--apart" in sys.argv:
        import ulmfit_dist.all  # noqa: F401 (once, before the forks)

        process = multiprocessing.get_context("fork").Process(target=run_apart, args=[block])
        process.start()
        process.join(600)
        process.kill()
        assert process.exitcode == 0, block[1]
    else:
        run(*block, shared)
print(f"\nRan {len(blocks)} blocks.")
