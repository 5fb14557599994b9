"""gpt-neo's command line."""

from gpt_mesh.cli.gpt_neo.script import main
