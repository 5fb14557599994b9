import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import XLA, text_config_file

from gpt_mesh.host import compile_cache


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_resumed_run_compiles_nothing(devices):
    config, cached = text_config_file("run", **XLA, device_count=devices, layout="batch:x"), []
    for steps in 1, 2:
        subprocess.run(
            [sys.executable, "-m", "gpt_mesh", "train", config, f"train_steps={steps}"], check=True
        )
        cached.append(
            {path: path.stat().st_mtime_ns for path in compile_cache.programs_folder().glob("pjrt*/*")}
        )
    assert cached[0] and cached[1] == cached[0]
    assert Path("run/checkpoint-00000002").exists()


def test_a_program_is_not_read_if_it_is_damaged_or_the_driver_is_another(monkeypatch):
    monkeypatch.setattr(compile_cache, "_compilers", compile_cache._compilers.__wrapped__)
    compile_cache.CachedProgram("step").write(lambda: b"code")
    assert (compile_cache.CachedProgram("step").read(), compile_cache.CachedProgram("other").read()) == (
        b"code",
        None,
    )
    with monkeypatch.context() as patch:
        patch.setattr("gpt_mesh.host.accelerators.driver_version", lambda: 99999)
        assert compile_cache.CachedProgram("step").read() is None
    (path,) = compile_cache.programs_folder().glob("*/*")
    path.write_bytes(path.read_bytes()[:-1])
    assert compile_cache.CachedProgram("step").read() is None


def test_the_cache_is_bounded_keeps_machines_apart_and_yields_to_the_user(monkeypatch):
    monkeypatch.setattr(compile_cache, "_cpu_flags", [])
    monkeypatch.setattr(compile_cache, "MOST_BYTES", 25)

    def flags(cpu, given=""):
        monkeypatch.setenv("TF_XLA_FLAGS", given)
        compile_cache.enable([cpu])
        return os.environ["TF_XLA_FLAGS"]

    assert flags("avx2") == flags("avx2") != flags("avx512f")
    assert flags("avx2", f"{compile_cache.FLAG}=") == f"{compile_cache.FLAG}="
    folder = next(compile_cache.programs_folder().iterdir())
    for age, size in enumerate([0, 10, 10, 10]):
        (folder / f"{age}.pb").write_bytes(bytes(size))
        os.utime(folder / f"{age}.pb", (1000 - age, 1000 - age))
    flags("avx2")
    assert sorted(path.name for path in folder.iterdir()) == ["1.pb", "2.pb"]
    Path("file").touch()
    monkeypatch.setenv("GPT_MESH_CACHE", "file")
    assert flags("avx2") == ""
