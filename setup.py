"Packaging: the metadata in settings.ini, and the .pth file that brings back `python -m fastai.launch`."

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

HOOK = "ulmfit_dist_launch.pth"


class BuildWithHook(build_py):
    "Put `HOOK` at the root of the wheel, editable or not, which is where Python looks for .pth files."

    def run(self) -> None:
        super().run()
        root = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        root.mkdir(parents=True, exist_ok=True)
        self.copy_file(HOOK, str(root / HOOK))


parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
extras = {key.split("_")[0]: value.split() for key, value in settings.items() if key.endswith("_requirements")}
extras["dev"] = [requirement for extra in extras.values() for requirement in extra]

setup(
    version=settings["version"],
    author=settings["author"],
    keywords=settings["keywords"].split(),
    install_requires=settings["requirements"].split(),
    extras_require=extras,
    packages=find_packages(include=["ulmfit_dist*"]),
    cmdclass={"build_py": BuildWithHook},
)
