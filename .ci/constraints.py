"Print constraints.txt from the report of a `pip install --dry-run`."

import json
import sys
from pathlib import Path

LEFT_OUT = ("nvidia-", "cuda-", "triton", "ulmfit")
PYTHON = "python_version >= '{}.{}'".format(*sys.version_info)  # An older Python may have no build of these versions

report = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
versions = {item["metadata"]["name"].lower(): item["metadata"]["version"] for item in report["install"]}
print("# What `make setup` and CI install. Refresh it with `make constraints`, then run .ci/run.")
for name, version in sorted(versions.items()):
    if not name.startswith(LEFT_OUT):
        print(f"{name}=={version}; {PYTHON}")
