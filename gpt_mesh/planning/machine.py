"""The devices of this run, as the planner and a model need them."""

from dataclasses import replace

from gpt_mesh.config import Config
from gpt_mesh.config.layout import Layout
from gpt_mesh.host import runtime
from gpt_mesh.mesh.hardware import fastest_precision, find_devices
from gpt_mesh.mesh.programs import Devices, Mesh
from gpt_mesh.mesh.xla import XlaMesh
from gpt_mesh.planning.hardware import Hardware, found_hardware


class Machine:
    def __init__(self, config: Config, devices: Devices | None = None) -> None:
        self.devices = devices = devices or find_devices(config.mesh, config.model_path)
        hardware = found_hardware(
            devices.kind,
            devices.count,
            devices.memory,
            devices.description,
            fastest_precision(devices),
            runtime.cores() / len(devices.names),
            devices.capability,
        )
        self.hardware: Hardware = replace(hardware, per_host=len(devices.names))

    def mesh(self, layout: Layout) -> Mesh:
        return (XlaMesh if self.devices.replicas else Mesh)(self.devices, layout)
