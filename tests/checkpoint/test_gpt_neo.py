import hashlib
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from reference import Reference
from support import SMALL, TWO_BY_TWO, metrics_of, random_ids, random_input_fn, relative_error, weights_of

from gpt_mesh import Config, Estimator, InputError
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.model import parameters_of
from gpt_mesh.tokenizer import load_tokenizer

NEO = {key: value for key, value in SMALL.items() if key not in ("architecture", "tokenizer")} | {
    "model_path": "old",
    "n_layer": 2,
    "train_steps": 61,
    "gradient_clipping": None,
}
RENAMES = [
    ("token_embedding", "wte"),
    ("position_embedding", "wpe"),
    ("axial_embedding_1", "axial_wpe_2"),
    ("axial_embedding_0", "axial_wpe_1"),
    ("final_norm", "ln_f"),
    ("^output/", "wte_final_linear/conv1d_main/linear_out/"),
    ("layer_shared", ""),
    ("layer_", "h"),
    ("attention_gain", "norm_rezero_1/g"),
    ("mlp_gain", "norm_rezero_2/g"),
    ("attention_norm", "norm_1"),
    ("mlp_norm", "norm_2"),
    (r"(norm_\d|ln_f)/(.).*", r"\1/\2"),
    (r"attention/(.)\w+/weight", r"attn/\1"),
    ("attention/output/bias", "attn/compute_output_bias/o_b"),
    ("/macaron/", "/mlp_macaron/"),
    ("/in/", "/conv1d_main/c_fc/"),
    ("/out/", "/conv1d_main/c_proj/"),
    ("weight", "kernel"),
]


def their_name(name):
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return f"gpt2/{name}"


def write_run(values, step=60, dtype=tf.float32, extra=None, moments=True):
    """A folder as gpt-neo leaves it, and its config. Returns the weights and both moments by our names."""
    rng, stored, state = np.random.default_rng(step), {"global_step": np.int64(step), **(extra or {})}, {}
    for name, parameter in parameters_of(Config(values).model).items():
        weight = tf.cast(rng.normal(parameter.mean, 0.1, parameter.shape), dtype)
        m, v = (np.float32(rng.uniform(low, 0.01, parameter.shape)) for low in (-0.01, 0.001))
        state[name] = np.float32(tf.cast(weight, tf.float32)), m, v
        for suffix, x in [("", weight), ("/adam_m", m), ("/adam_v", v)][: 3 if moments else 1]:
            x = tf.reshape(x, [32, 32]) if len(x.shape) > 2 else x
            stored[their_name(name) + suffix] = tf.transpose(x) if name == "output/weight" else x
    Path("old").mkdir(exist_ok=True)
    tf.raw_ops.SaveV2(
        prefix=f"old/model.ckpt-{step}",
        tensor_names=list(stored),
        shape_and_slices=[""] * len(stored),
        tensors=list(stored.values()),
    )
    Path("old/checkpoint").write_text(f'model_checkpoint_path: "/where/it/was/model.ckpt-{step}"\n')
    Path("old.json").write_text(json.dumps(values))
    return [{name: x[i] for name, x in state.items()} for i in range(3)]


def checksums():
    return {
        path: hashlib.sha256(path.read_bytes()).digest() for path in Path("old").iterdir() if path.is_file()
    }


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        ({"attention_types": [[["global", "local"], 1]], "local_attention_radius": 5}, tf.bfloat16),
        ({"axial_pos_emb": [4, 4], "rezero": True, "attention_types": ["linear", "none"]}, tf.float32),
        ({"rotary_emb": True, "macaron": True, "scalenorm": True, "no_weight_tie": True}, tf.float32),
        ({"share_parameters": True}, tf.float32),
    ],
)
def test_every_tensor_of_a_variant_finds_its_place_on_any_mesh(variant, dtype):
    weights, *_ = write_run(NEO | variant, dtype=dtype)
    loaded = weights_of(Estimator.load("old", config="old.json", **TWO_BY_TWO))
    assert relative_error(loaded, weights) == 0


def test_a_run_resumes_in_place_with_its_step_and_moments_and_leaves_its_files_alone():
    weights, m, v = write_run(NEO)
    before, config = checksums(), Config.load("old.json")
    estimator = Estimator(config).train(random_input_fn)
    reference = Reference(config, weights)
    loss = reference.backward(random_ids(512, 17)[240:244])  # 60 steps have taken 240 sequences.
    assert [(line["step"], line["tokens"]) for line in metrics_of(estimator)] == [(61, 61 * 64)]
    assert metrics_of(estimator, "loss")[0] == pytest.approx(loss, rel=1e-5)
    after = weights_of(estimator)
    for name, g in reference.gradients().items():
        direction = (0.9 * m[name] + 0.1 * g) / (np.sqrt(0.999 * v[name] + 0.001 * g * g) + 1e-6)
        decay = 0.1 if g.ndim > 1 or name.startswith("final_norm") else 0
        assert relative_error(weights[name] - after[name], 0.01 * (direction + decay * weights[name])) < 1e-3
    assert before.items() <= checksums().items()
    assert relative_error(weights_of(Estimator.load("old")), after) == 0


def as_stored(name, x):
    x = np.float32(x.reshape(128, 128) if x.ndim > 2 else x)
    return x.T if name == "output/weight" else x


def adafactor_steps(weights, **options):
    """Mesh TensorFlow's optimizer as a function of gradients and a decay rate. It returns all variables by name."""
    with tf.Graph().as_default() as graph:
        mesh, decay, fed = mtf.Mesh(mtf.Graph(), "mesh"), tf.compat.v1.placeholder(tf.float32, []), {}
        optimizer, updates = mtf.optimize.AdafactorOptimizer(True, 0.01, decay, beta1=0.9, **options), []
        for name, x in weights.items():
            x = as_stored(name, x)
            shape = mtf.Shape([mtf.Dimension(f"d{i}", size) for i, size in enumerate(x.shape)])
            variable = mtf.get_variable(mesh, their_name(name), shape, initializer=tf.constant_initializer(x))
            fed[name] = tf.compat.v1.placeholder(tf.float32, x.shape)
            updates += optimizer.apply_grad(mtf.import_tf_tensor(mesh, fed[name], shape), variable.operation)
        lowering = mtf.Lowering(mesh.graph, {mesh: mtf.placement_mesh_impl.PlacementMeshImpl([], [], [""])})
        updates, variables = list(map(lowering.lowered_operation, updates)), tf.compat.v1.global_variables()
        session = tf.compat.v1.Session(graph=graph)
        session.run(tf.compat.v1.global_variables_initializer())

    def step(gradients, rate):
        session.run(updates, {decay: rate} | {fed[name]: as_stored(name, x) for name, x in gradients.items()})
        return session.run({variable.op.name: variable for variable in variables})

    return step


def test_a_run_resumes_with_the_state_of_mesh_tensorflows_adafactor():
    # Wide enough to be factored: square, wide, tall and transposed matrices. The 16 positions are not.
    values = NEO | {
        "n_layer": 1,
        "n_embd": 128,
        "no_weight_tie": True,
        "opt_name": "adafactor",
        "weight_decay": 0,
    }
    config, rng = Config(values), np.random.default_rng(0)
    shapes = {name: parameter.shape for name, parameter in parameters_of(config.model).items()}
    start = {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()}
    # Each row and each column has a scale of its own, so that they cannot be mistaken for one another.
    earlier = {
        name: 0.01 * rng.normal(size=shape) * math.prod(np.ix_(*(rng.uniform(0.1, 2, n) for n in shape)))
        for name, shape in shapes.items()
    }
    stored = adafactor_steps(start)(earlier, 0.1)
    assert {"gpt2/wpe_slot_v", "gpt2/h0/attn/q_slot_vr"} <= stored.keys()
    Path("old").mkdir()
    tf.raw_ops.SaveV2(
        prefix="old/model.ckpt-60",
        tensor_names=list(stored),
        shape_and_slices=[""] * len(stored),
        tensors=list(stored.values()),
    )
    reference = Reference(config, weights_of(Estimator(config)))
    reference.backward(random_ids(512, 17)[240:244])

    # Ours factors every matrix. One that always did so has the same moments, but another first step to remember.
    factoring_all = adafactor_steps(start, min_dim_size_to_factor=1)
    first = factoring_all(earlier, 0.1)
    expected, before = factoring_all(reference.gradients(), 1 - 61**-0.8), reference.values()
    for name, after in weights_of(Estimator(config).train(random_input_fn)).items():
        theirs, m = their_name(name), their_name(name) + "_slot_m"
        change = expected[theirs] - first[theirs] - 0.9 * (stored[m] - first[m])
        assert relative_error(as_stored(name, after - before[name]), change) < 1e-3, name


def test_adafactor_without_momentum_names_the_key_that_resumes_it():
    values = NEO | {"n_layer": 1, "opt_name": "adafactor"}
    shapes = {name: p.shape for name, p in parameters_of(Config(values).model).items()}
    moments = {
        f"{their_name(name)}_slot_v": tf.ones(x if len(x) < 3 else [32, 32]) for name, x in shapes.items()
    }
    write_run(values, extra=moments, moments=False)
    with pytest.raises(InputError, match=r"kept no momentum.*beta1=0"):
        Estimator(Config(values)).train(random_input_fn)
    assert metrics_of(Estimator(Config(values | {"beta1": 0})).train(random_input_fn), "step") == [61]


def test_weights_without_moments_start_a_new_run_with_a_fresh_schedule():
    weights, *_ = write_run(NEO, step=362_000, moments=False)
    with pytest.raises(InputError, match="init_from=old"):
        Estimator(Config.load("old.json", train_steps=362_001)).train(random_input_fn)
    config = Config.load("old.json", init_from="old", model_path="new", train_steps=1)
    estimator = Estimator(config).train(random_input_fn)
    loss = Reference(config, weights).backward(random_ids(512, 17)[:4])
    assert [(line["step"], line["loss"]) for line in metrics_of(estimator)] == [(1, pytest.approx(loss))]


def test_the_checkpoint_file_or_the_path_chooses_among_steps():
    (later, *_), (earlier, *_) = write_run(NEO, step=100), write_run(NEO, step=60)
    Path("old.json").rename("old/config.json")
    for model, expected in (
        ("old", earlier),
        ("old/model.ckpt-100", later),
        ("old/model.ckpt-100.index", later),
    ):
        assert relative_error(weights_of(Estimator.load(model)), expected) == 0
    Path("old/checkpoint").unlink()
    assert relative_error(weights_of(Estimator.load("old")), later) == 0


def test_the_dataset_config_names_the_tokenizer_even_from_another_folder(monkeypatch, tmp_path):
    write_run(NEO | {"datasets": [["mine", 25, "documents_random", 1.0]]})
    Path("configs/dataset_configs").mkdir(parents=True)
    Path("configs/dataset_configs/mine.json").write_text(
        '{"path": "gone/*", "tokenizer_path": "tokenizer.json"}'
    )
    load_tokenizer("bytes").save(".")
    monkeypatch.chdir("configs")
    estimator = Estimator.load(tmp_path / "old", config=tmp_path / "old.json")
    assert estimator.inputs.data.tokenizer.encode("Hi") == [72, 105]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_layer": 1}, "n_layer is 2, and this config's 1"),
        ({"n_vocab": 300}, "n_vocab is 257, and this config's 300"),
        ({"n_ctx": 32}, "n_ctx is 16"),
        ({"rotary_emb": True}, "holds gpt2/wpe.*rotary_emb"),
        ({"macaron": True}, "lacks .*check macaron"),
        ({"architecture": "gpt2"}, "architecture is gpt_neo"),
        ({"n_inner": 64}, "c_fc/kernel has the shape"),
        ({"moe_layers": [1]}, "moe_layers"),
    ],
)
def test_a_config_of_another_model_is_refused_by_name(change, message):
    write_run(NEO)
    with pytest.raises(InputError, match=message):
        Estimator(Config.load("old.json", **change))


def test_a_missing_config_and_damaged_files_are_named():
    write_run(NEO)
    with pytest.raises(InputError, match=r"--config FILE.*old/config\.json"):
        Estimator.load("old")
    (data,) = Path("old").glob("*.data-*")
    data.write_bytes(data.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"model\.ckpt-60: is damaged"):
        Estimator(Config.load("old.json")).train(random_input_fn)
    for path in data, Path("old/model.ckpt-60.index"):
        path.write_bytes(b"not a bundle")
        with pytest.raises(InputError, match=r"model\.ckpt-60: is damaged"):
            Estimator.load("old", config="old.json")
