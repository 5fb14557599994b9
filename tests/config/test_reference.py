from support import ROOT

from gpt_mesh import Config
from gpt_mesh.config.reference import reference


def test_the_config_reference_is_current():
    stored = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    assert stored == reference(), "Run: python -m gpt_mesh.config.reference > docs/config.md"


def test_the_config_reference_has_every_key():
    assert [key for key in Config({}) if f"\n| `{key}`" not in reference()] == []
