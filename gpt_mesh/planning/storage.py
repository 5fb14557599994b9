"""How a run stores its parameters: stacked for a loop over layers or not, and in which type."""

from dataclasses import replace

from gpt_mesh.config import Config, Layout
from gpt_mesh.model.tuning import tuning_of
from gpt_mesh.optim import make_optimizer
from gpt_mesh.placement import Storage
from gpt_mesh.planning.hardware import Hardware

# On a CPU, a loop copies each gradient into its stack. Up to this width, that costs no measurable time.
_WIDEST_ON_A_CPU = 256
_FEWEST_ON_A_CPU = 5  # Fewer layers start as quickly unrolled.


def storage_of(config: Config, layout: Layout, hardware: Hardware, trains: bool = True) -> Storage:
    scans = (
        _loop_pays(config, hardware, trains) if config.mesh.scan_layers is None else config.mesh.scan_layers
    )
    scans |= layout.parts("layers") > 1
    tuning = tuning_of(config.model, config.tuning, precision_of(config, hardware))
    return Storage(layout, config.mesh.shard_state, scans, replace(tuning, bits=config.tuning.frozen_bits))


def precision_of(config: Config, hardware: Hardware) -> str:
    return hardware.precision if config.mesh.precision == "auto" else config.mesh.precision


def _loop_pays(config: Config, hardware: Hardware, trains: bool) -> bool:
    """Never on a GPU, where a loop copies the activations that it keeps, in and out of a stack."""
    if hardware.kind == "CPU":
        model, optimizer = config.model, make_optimizer(config.optimizer, "float32")
        has_small_gradients = model.n_embd <= _WIDEST_ON_A_CPU or config.tuning.lora_rank is not None
        # Other optimizers need a loop of their own over the layers, which is slower.
        return model.n_layer >= _FEWEST_ON_A_CPU and (
            not trains or (has_small_gradients and optimizer.is_elementwise)
        )
    return hardware.kind == "TPU"
