from support import ROOT

from docs.config_reference import reference
from gpt_mesh import Config


def test_the_config_reference_is_current():
    stored = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    assert stored == reference(), "Run: python docs/config_reference.py > docs/config.md"


def test_the_config_reference_has_every_key():
    assert [key for key in Config({}) if f"\n| `{key}`" not in reference()] == []
