"""The devices of this run, as the planner and a model need them."""

from dataclasses import replace

from gpt_mesh import runtime
from gpt_mesh.config import Config
from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh.hardware import fastest_precision, find_devices
from gpt_mesh.mesh.programs import Devices, Mesh
from gpt_mesh.mesh.xla import XlaMesh
from gpt_mesh.planning.hardware import Hardware, found_hardware
from gpt_mesh.planning.precision import Stored, fitted, in_float32
from gpt_mesh.planning.storage import precision_of


class Machine:
    def __init__(self, config: Config, devices: Devices | None = None) -> None:
        self.devices = devices = devices or find_devices(config.mesh, config.model_path)
        self._config = config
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

    @property
    def precision(self) -> str:
        return precision_of(self._config, self.hardware)

    def fit(self, stored: Stored) -> bool:
        """Makes `auto` float32 if this model needs that, and says whether it did. All processes must call it."""
        if self._config.mesh.precision != "auto" or self.precision == "float32":
            return False
        # Only the first process reads the whole model, and so the others cannot disagree.
        widens = self.devices.is_chief and fitted(self.hardware, self._config, stored) != self.hardware
        if self.devices.processes > 1:
            mesh = self.mesh(Layout((("x", self.devices.count),)))
            widens = mesh.sum_over_processes(widens)[0] > 0
        if widens:
            self.hardware = in_float32(self.hardware)
        return widens

    def mesh(self, layout: Layout) -> Mesh:
        return (XlaMesh if self.devices.replicas else Mesh)(self.devices, layout)
