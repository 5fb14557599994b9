"""Ships the top-level configs/ folder inside the package; everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["gpt_mesh*"]), "gpt_mesh.configs"],
    package_dir={"gpt_mesh.configs": "configs"},
    package_data={"gpt_mesh.configs": ["*.json", "dataset_configs/*.json"]},
)
