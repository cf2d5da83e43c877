"""Ships the top-level csrc/ inside the package. Nothing is compiled until first use."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["dnc_ext*"]),
        "dnc_ext.experiments.grid.shipped",
        "dnc_ext.labeling.static",
        "dnc_ext.report.templates",
        "dnc_ext.csrc",
        "dnc_ext.csrc.cpu",
        "dnc_ext.csrc.cuda",
    ],
    package_dir={"dnc_ext": "dnc_ext", "dnc_ext.csrc": "csrc"},
    package_data={
        "": ["*.cpp", "*.cu", "*.cuh", "*.h", "*.json", "*.csv", "*.toml", "*.pyi", "py.typed"],
        "dnc_ext.labeling.static": ["*.html", "*.css", "*.js", "*.svg"],
        "dnc_ext.ops.conv": ["cards/*.json"],
        "dnc_ext.report.templates": ["*.html", "*.css"],
    },
)
