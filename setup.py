"""Ships the top-level configs/ folder inside the package; everything else is in pyproject.toml."""

from setuptools import find_packages, setup

CONFIGS = ["gpt_mesh.configs", "gpt_mesh.configs.dataset_configs"]

setup(
    packages=[*find_packages(include=["gpt_mesh*"]), *CONFIGS],
    package_dir={"gpt_mesh.configs": "configs"},
    package_data={package: ["*.json"] for package in CONFIGS} | {"gpt_mesh.serving": ["*.html"]},
)
