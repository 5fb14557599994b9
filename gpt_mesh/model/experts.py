"""A mixture of experts in place of the MLP: a router sends each token to a few of them."""

from gpt_mesh import ops
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.model.layers import mlp_stds
from gpt_mesh.model.scope import Scope
from gpt_mesh.model.variants import STD
from gpt_mesh.ops.kernel import kernel


def mixture_of_experts(scope: Scope, x: mtf.Tensor) -> mtf.Tensor:
    settings, embd = scope.settings, scope.dims.embd
    experts = mtf.Dimension("experts", settings.experts.moe_num_experts)
    hidden = mtf.Dimension("expert_hidden", settings.expert_size)

    # The router sees all experts, and in float32, since rounding would change its choices.
    router = scope.matrix("router", [embd], [mtf.Dimension("routes", experts.size)], STD, tf.float32)
    logits = ops.matmul(kernel(tf.identity, x, dtype=tf.float32, affine=True), router)
    chosen, shares, penalty = ops.route(logits, settings.experts)
    scope.penalties.extend([penalty] if settings.experts.moe_loss_coef else [])

    std_in, std_out = mlp_stds(scope, hidden)
    weights = [
        scope.matrix(f"experts/{name}/weight", [experts, embd], [hidden], std_in)
        for name in (["in", "gate"] if settings.mlp_glu else ["in"])
    ]
    weights.append(scope.matrix("experts/out/weight", [experts, hidden], [embd], std_out))
    return ops.experts(x, chosen, shares, weights, settings.moe_activation)
