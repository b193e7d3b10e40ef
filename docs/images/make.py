"""Draw the figures of docs/studies.md: `python docs/images/make.py [EXAMPLE ...]`."""

import contextlib
import io
import runpy
import sys
import tempfile
from pathlib import Path

from PIL import Image

import qcontrol

IMAGE_DIRECTORY = Path(__file__).resolve().parent
FIGURES = {
    "adaptive_pid": lambda namespace: {"adaptive_pid": namespace["result"].plot()},
    "conical_tank": lambda namespace: {"conical_tank": namespace["result"].plot()},
    "inventory_case_study": lambda namespace: {"inventory_case_study": namespace["result"].plot()},
    "own_plant": lambda namespace: {"own_plant": namespace["result"].plot()},
    "ablation": lambda namespace: {
        "ablation": namespace["result"].plot(),
        "sweep": namespace["sweep"].plot(),
    },
    "granularity_study": lambda namespace: {
        "inventory_gap": namespace["result"].plot("gap"),
        "inventory_policies": namespace["result"].plot("policies"),
    },
}


def _draw_figures(name):
    if name == "tank_buckets":
        study = qcontrol.granularity("conical-tank", bins=[1, 3, 5, 9, 15, "auto"], seeds=3)
        print(study.summary())
        return {name: study.plot()}
    sys.argv = [name, "--full"]
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        return FIGURES[name](
            runpy.run_path(str(IMAGE_DIRECTORY.parents[1] / "examples" / f"{name}.py"))
        )


for example in sys.argv[1:] or [*FIGURES, "tank_buckets"]:
    for title, figure in _draw_figures(example).items():
        figure.savefig(buffer := io.BytesIO(), dpi=90)
        quantized = Image.open(buffer).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
        quantized.save(IMAGE_DIRECTORY / f"{title}.png", optimize=True)
