"""Applying an optimizer to stacks of layers, so that no optimizer has to know about them."""

from collections import defaultdict
from collections.abc import Sequence

from gpt_mesh.mesh import jit
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.programs import Ref
from gpt_mesh.mesh.shim import tf
from gpt_mesh.mesh.stacks import Rows, row
from gpt_mesh.optim.optimizer import Optimizer, Step, Update


def apply_updates(optimizer: Optimizer, device: Device, updates: Sequence[Update], step: Step) -> None:
    groups = defaultdict(list)
    for update in updates:
        is_whole = optimizer.is_elementwise or not update.parameter.layers
        count = 0 if is_whole else update.gradient.shape[0]
        groups[count, optimizer.lr_factor(update.parameter)].append(update)
    for (count, factor), group in groups.items():
        scaled = step if factor == 1 else step._replace(lr=step.lr * factor)
        if count:
            _layer_by_layer(optimizer, device, group, scaled, count)
        else:
            optimizer.apply(device, group, scaled)


def _layer_by_layer(
    optimizer: Optimizer, device: Device, stacks: list[Update], step: Step, count: int
) -> None:
    def body(index: tf.Tensor, state: list[list[Rows]]) -> tuple:
        refs = [[Ref(rows.read(index)) for rows in each] for each in state]
        updates = [
            Update(
                stack.parameter.layer,
                stack.sharding.layer,
                row(stack.gradient, index),
                weight,
                dict(zip(stack.slots, slots, strict=True)),
            )
            for stack, (weight, *slots) in zip(stacks, refs, strict=True)
        ]
        optimizer.apply(device, updates, step)
        return index + 1, [
            [rows.write(index, ref.read_value()) for rows, ref in zip(*pair, strict=True)]
            for pair in zip(state, refs, strict=True)
        ]

    stores = [[stack.weight, *stack.slots.values()] for stack in stacks]
    with tf.control_dependencies([step.scale]):
        start = [[Rows.of(store.read_value()) for store in each] for each in stores]
    _, state = jit.loop(lambda index, _: index < count, body, (0, start))
    for pair in zip(stores, state, strict=True):
        for store, rows in zip(*pair, strict=True):
            store.assign(rows.stack(count))
