"""The devices of this run, as the planner and a model need them."""

from dataclasses import replace

from gpt_mesh import runtime
from gpt_mesh.config import Config
from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh.hardware import choose_precision, compute_capability, find_devices
from gpt_mesh.mesh.programs import Devices, Mesh
from gpt_mesh.mesh.tpu import TpuDevices, TpuMesh
from gpt_mesh.planning.hardware import Hardware, found_hardware


class Machine:
    def __init__(self, config: Config, devices: Devices | None = None) -> None:
        self.devices = devices = devices or find_devices(config.mesh, config.model_path)
        self.precision = choose_precision(config.mesh.precision, devices.kind)
        hardware = found_hardware(
            devices.kind,
            devices.count,
            devices.memory,
            devices.description,
            choose_precision("auto", devices.kind),
            runtime.cores() / len(devices.names),
            compute_capability(devices.kind),
        )
        self.hardware: Hardware = replace(hardware, per_host=len(devices.names))

    def mesh(self, config: Config, layout: Layout) -> Mesh:
        if isinstance(self.devices, TpuDevices):
            return TpuMesh(self.devices, layout, config.run.iterations)
        return Mesh(self.devices, layout)
