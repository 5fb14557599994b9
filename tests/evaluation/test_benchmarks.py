"""LAMBADA and HellaSwag on invented items."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import Reference
from support import metrics_of, perturbed, random_input_fn, small, weights_of

from gpt_mesh import Estimator, InputError
from gpt_mesh.documents.reading import Fragment
from gpt_mesh.evaluation import benchmarks, items
from gpt_mesh.evaluation.items import Passage, read_items
from gpt_mesh.mesh.shim import tf

PASSAGES = [
    "the cat sat",
    "a dog ran",
    "the cat ran",
    "Zoë said:\n“who is it that sat on the mat",
    "a dog sat",
]
WORDS = ["up", "a mat.", "[step] off", "the  box", "on", "it all day", "to me", "no [title] go"]


def write(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def situations():
    rng = np.random.default_rng(0)
    return [
        {
            "activity_label": "Pets",
            "ctx_a": f"[header] Cat {n}.",
            "ctx_b": "it sat" * (n % 2),
            "ctx": f"[header] Cat {n}." + " it sat" * (n % 2),
            "endings": rng.choice(WORDS, 4, replace=False).tolist(),
            "label": int(rng.integers(4)),
        }
        for n in range(24)
    ]


@pytest.fixture(scope="module")
def estimator(tmp_path_factory):
    """It knows two of the passages by heart."""
    rows = [list(f"{text} ".encode() * 3)[:17] for text in PASSAGES[:2]]
    config = small(n_layer=2, train_steps=60, model_path=tmp_path_factory.mktemp("run"))
    return Estimator(config).train(lambda _: tf.data.Dataset.from_tensor_slices(rows).repeat())


def token_scores(reference, context, continuation):
    ids = list((context + continuation).encode())[-17:]
    count = len(continuation.encode())
    logs = torch.log_softmax(reference.logits([ids[:-1]])[0, -count:], -1).detach().numpy()
    return logs[range(count), ids[-count:]], logs.argmax(1).tolist() == ids[-count:]


def test_lambada_scores_the_whole_last_word(estimator):
    reference = Reference(estimator.config, weights_of(estimator))
    expected = [token_scores(reference, text[:-4], text[-4:]) for text in PASSAGES]
    path = write("lambada.jsonl", [{"text": text} for text in PASSAGES])
    result = estimator.evaluate(task="lambada", data=path)
    assert [hit for _, hit in expected] == [True, True, False, False, False]
    assert (result["accuracy"], result["examples"], result["tokens"]) == (0.4, 5, 20)
    assert result["loss"] == pytest.approx(-np.mean([logs.sum() for logs, _ in expected]), abs=1e-4)
    assert result["perplexity"] == pytest.approx(np.exp(result["loss"]))
    assert estimator.evaluate(task="lambada", data=path, limit=2)["accuracy"] == 1


def test_hellaswag_by_the_rule_of_llmc_takes_the_lowest_loss_per_token(estimator):
    reference, records = Reference(estimator.config, weights_of(estimator)), situations()
    for record in records:  # With the labels set to the reference's choices, every item must agree.
        means = [token_scores(reference, record["ctx"], f" {x}")[0].mean() for x in record["endings"]]
        record["label"] = int(np.argmax(means))
    records[0]["label"] = (records[0]["label"] + 1) % 4
    result = estimator.evaluate(task="hellaswag", data=write("items.jsonl", records))
    right = [token_scores(reference, x["ctx"], " " + x["endings"][x["label"]])[0] for x in records]
    assert (result["accuracy"], result["examples"]) == (23 / 24, 24)
    assert result["loss"] == pytest.approx(-np.concatenate(right).mean(), abs=1e-4)


@pytest.fixture
def harness(estimator, monkeypatch):
    """Runs one of the harness's own tasks on local items, with transformers and with our adapter."""
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    lm_eval = pytest.importorskip("lm_eval")
    import datasets
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager, hellaswag

    from gpt_mesh import HarnessModel

    estimator.export("hf")
    models = HFLM("hf", device="cpu"), HarnessModel(estimator)

    def run(task, records):
        folder = Path(next(iter(hellaswag.__path__))).parent
        config = lm_eval.tasks._yaml_loader.load_yaml(folder / task)
        split = config.get("test_split") or config["validation_split"]
        data = datasets.DatasetDict({split: datasets.Dataset.from_list(records)})
        config |= {"custom_dataset": lambda **_: data, "training_split": None}
        manager = TaskManager(include_defaults=False)
        results = [
            lm_eval.simple_evaluate(model, tasks=[dict(config)], task_manager=manager, bootstrap_iters=0)
            for model in models
        ]
        theirs, ours = (
            np.array(
                [response for x in result["samples"][config["task"]] for response in x["filtered_resps"]]
            )
            for result in results
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
        return theirs, results[0]["results"][config["task"]]

    run.models = models
    return run


def test_lambada_equals_the_harness_running_transformers_item_by_item(estimator, harness):
    records = [{"text": text} for text in PASSAGES]
    theirs, totals = harness("lambada/lambada_openai.yaml", records)
    path = write("items.jsonl", records)
    ours = benchmarks.last_words(estimator.model.continuations, read_items("lambada", path).items)
    np.testing.assert_allclose(np.transpose(ours[:2]), theirs, atol=1e-4)
    result = estimator.evaluate(task="lambada", data=path)
    assert result["accuracy"] == totals["acc,none"]
    assert result["perplexity"] == pytest.approx(totals["perplexity,none"], rel=1e-4)


def test_hellaswag_equals_the_harness_running_transformers_item_by_item(estimator, harness):
    theirs, totals = harness("hellaswag/hellaswag.yaml", situations())
    path = write("items.jsonl", situations())
    ours = benchmarks.endings_by_harness(estimator.model.continuations, read_items("hellaswag", path).items)
    np.testing.assert_allclose(ours.log_likelihood, theirs[:, 0], atol=1e-4)
    assert estimator.evaluate(task="hellaswag", data=path)["accuracy_norm"] == totals["acc_norm,none"]


def test_the_adapter_rolls_over_long_texts_and_generates_as_the_harness_does(harness):
    from lm_eval.api.instance import Instance

    def both(method, *arguments):
        requests = [Instance(method, {}, args, index) for index, args in enumerate(arguments)]
        return [getattr(model, method)(requests) for model in harness.models]

    theirs, ours = both("loglikelihood_rolling", (PASSAGES[3],), ("a",))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    theirs, ours = both("loglikelihood", ("", "the cat"), ("the ", "cat"))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    options = {"until": ["sat"], "max_gen_toks": 8, "do_sample": False}
    theirs, ours = both("generate_until", ("the c", options), ("a d", options), ("the c", options))
    assert ours == theirs == ["at ", "og ran a", "at "]


def test_eval_tasks_run_during_training_and_are_checked_before_it():
    tasks = ["lambada:lambada.jsonl", "hellaswag:" + write("items.jsonl", situations()[:3])]
    estimator = Estimator(small(eval_tasks=tasks, steps_per_eval=2))
    with pytest.raises(InputError, match=r"lambada\.jsonl"):
        estimator.train(random_input_fn)
    assert not Path(estimator.config.model_path).exists()
    write("lambada.jsonl", [{"text": text} for text in PASSAGES])
    lines = metrics_of(estimator.train(random_input_fn))
    assert [line["step"] for line in lines if "eval_hellaswag_accuracy_norm" in line] == [2, 3]
    stored = Estimator.load(estimator.config.model_path)
    assert lines[-1]["eval_lambada_loss"] == pytest.approx(stored.evaluate(task="lambada")["loss"])


def test_lambada_without_a_file_comes_from_tfds_and_says_so(monkeypatch):
    def read_tfds(spec, reading):
        assert (spec, reading.options.text_key) == ("tfds:lambada@test", "passage")
        return [Fragment(f"{text}\n") for text in PASSAGES]

    monkeypatch.setattr(items, "read_tfds", read_tfds)
    estimator = perturbed(Estimator(small()))
    result = estimator.evaluate(task="lambada")
    local = estimator.evaluate(
        task="lambada", data=write("items.jsonl", [{"text": text} for text in PASSAGES])
    )
    assert result["loss"] == local["loss"]
    assert "TFDS" in result["protocol"] and "TFDS" not in local["protocol"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b'\xef\xbb\xbf{"text": "caf\xc3\xa9 au lait"}\r\n\r\n'),
        ("a.jsonl", '{"text": "café au lait"}\n'.encode("utf-16")),
        ("a.json", '[\n {"text": "café au lait "}\n]'.encode()),
        ("a.jsonl.gz", gzip.compress('{"text": "café au lait"}'.encode(), mtime=0)),  # Or the id would vary.
        ("a.txt", "café au lait\r\n".encode()),
        ("a.txt", '{"text": "café au lait"}\n'.encode()),
    ],
)
def test_items_are_read_however_the_file_was_saved(name, content):
    Path(name).write_bytes(content)
    assert read_items("lambada", name).items == [Passage("café au", " lait")]


@pytest.mark.parametrize(
    ("task", "change", "message"),
    [
        ("lambada", {"text": None}, '"text" is missing'),
        ("lambada", {"text": "word"}, "no last word"),
        ("hellaswag", {"label": ""}, "use the validation split"),
        ("hellaswag", {"label": 4}, '"label" must be 0 to 3'),
        ("hellaswag", {"label": True}, '"label" must be 0 to 3'),
        ("hellaswag", {"endings": "one"}, '"endings" must be a list'),
    ],
)
def test_a_broken_item_is_named_by_file_and_line(task, change, message):
    good = situations()[0] | {"text": "the cat sat", "label": "2"}
    with pytest.raises(InputError, match=f"items.jsonl, line 2: .*{message}"):
        read_items(task, write("items.jsonl", [good, good | change]))
