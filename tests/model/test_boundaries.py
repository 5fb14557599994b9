"""`mask_documents` is one rule in training, scoring and sampling. The reference reads each example alone."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import Reference
from support import (
    TWO_BY_TWO,
    gradients_of,
    metrics_of,
    perturbed,
    random_ids,
    relative_error,
    small,
    weights_of,
)

from gpt_mesh import Estimator
from gpt_mesh.mesh.shim import tf
from gpt_mesh.training.trainer import Trainer

EOS, MASK, CLS = 256, 3, 4
LONG = pytest.mark.long
MASKED = {"mlm_training": True, "mlm_mask_id": MASK, "mlm_cls_token_id": CLS}
SPLIT_SEQUENCE = {"device_count": 4, "mesh_shape": "x:2,y:2", "layout": "batch:x,sequence:y"}
RULES = [
    pytest.param(TWO_BY_TWO, id="positions_go_on"),
    pytest.param({"restart_positions": True}, id="positions_restart"),
    pytest.param({"restart_positions": True, **SPLIT_SEQUENCE}, id="split_sequence", marks=LONG),
    pytest.param({"ngram_embeddings": [31], "tokens_per_mb_per_replica": 32}, id="ngrams", marks=LONG),
    pytest.param({"restart_positions": True, "axial_pos_emb": [4, 4]}, id="axial", marks=LONG),
    pytest.param({"restart_positions": True, "attention_types": ["linear"]}, id="linear", marks=LONG),
    pytest.param({"restart_positions": True, "architecture": "llama"}, id="rotary", marks=LONG),
]


def write_chat_template():
    """It ends each turn with end-of-text."""
    Path("chat.jinja").write_text("{% for turn in messages %}{{ turn.content }}{{ eos_token }}{% endfor %}")
    return "chat.jinja"


def logits_of(reference, ids, is_example=False):
    return reference.logits([list(ids)], None if is_example else EOS)[0].detach()


def losses_of(reference, ids, is_example=False):
    logits = logits_of(reference, ids[:-1], is_example)
    return F.cross_entropy(logits, torch.tensor(ids[1:]).long(), reduction="none").numpy()


def with_ends(ids):
    ids[0, 5] = ids[1, 0] = ids[1, 9] = ids[1, 10] = ids[2, -2] = EOS
    return ids


@pytest.mark.parametrize("settings", RULES)
def test_documents_among_conversations_train_by_the_rule_that_every_command_uses(monkeypatch, settings):
    turns = [[{"role": "user", "content": f"{n}"}, {"role": "assistant", "content": "ab"}] for n in range(60)]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in turns))
    Path("texts.jsonl").write_text("".join(json.dumps({"text": f"no. {n}"}) + "\n" for n in range(200)))
    data = {"datasets": [["texts.jsonl", 0.5], ["chats.jsonl", 0.5]], "chat_template": write_chat_template()}
    config = small(**data, **settings, mask_documents=True, eval_steps=0, lr=0, train_batch_size=8)
    calls, queue = [], Trainer.queue
    monkeypatch.setattr(
        Trainer, "queue", lambda self, call, *rest: calls.append(call) or queue(self, call, *rest)
    )
    estimator = perturbed(Estimator(config).train(max_steps=1)).train(max_steps=2)
    reference, batch = Reference(estimator.config, weights_of(estimator)), calls[-1].batch

    losses, documents = np.zeros(batch["weights"].shape), batch["ids"][~batch["firsts"][:, 0]]
    for row, ids in enumerate(batch["ids"]):
        firsts = np.flatnonzero(batch["firsts"][row]).tolist()
        for start, stop in zip(firsts or [0], [*firsts[1:], 16], strict=True):
            losses[row, start:stop] = losses_of(reference, ids[start : stop + 1], is_example=bool(firsts))
    assert batch["firsts"].sum(1).max() > 1 and (documents[:, 1:-2] == EOS).any()
    assert metrics_of(estimator, "loss")[-1] == pytest.approx(
        np.average(losses, weights=batch["weights"]), rel=1e-5
    )

    scored = estimator.evaluate(lambda _: tf.data.Dataset.from_tensor_slices(documents))
    assert scored["loss"] == pytest.approx(losses[~batch["firsts"][:, 0]].mean(), rel=1e-5)
    expected = np.stack([logits_of(reference, ids) for ids in documents[:, :-1]])
    assert relative_error(estimator.logits(documents[:, :-1]), expected) < 1e-5

    # Benchmarks and the harness, whose texts share rows.
    pairs = [([1, 2, EOS, 3], [4, 5]), ([6, EOS], [7, EOS, 8]), ([EOS, 9], [10]), ([11], [12, 13])]
    expected = [-losses_of(reference, before + after)[-len(after) :].sum() for before, after in pairs]
    assert estimator.model.continuations.score(pairs).log_likelihood == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("settings", RULES)
def test_a_sample_sees_only_its_own_document_but_all_of_a_conversation(settings):
    config = small(**settings, mask_documents=True, n_layer=1, chat_template=write_chat_template())
    estimator = perturbed(Estimator(config), std=0.3)
    reference = Reference(estimator.config, weights_of(estimator))

    def uncached(ids, is_example):
        new = []
        while len(new) < 14:  # Past the context.
            if (token := int(logits_of(reference, (ids + new)[-16:], is_example)[-1].argmax())) == EOS:
                break
            new.append(token)
        return new

    chat = [
        {"role": role, "content": text} for role, text in [("user", "a"), ("assistant", "b"), ("user", "c")]
    ]
    chat_ids = [97, EOS, 98, EOS, 99, EOS]
    texts = [chat_ids, [1, 2, 3, EOS, 4, 5], [6, EOS, EOS, 7], [EOS], [8, 9]]
    expected = [uncached(chat_ids, True), *(uncached(ids, False) for ids in texts)]
    results = estimator.predict([chat, *texts], temperature=0, max_new_tokens=14)
    assert expected[0] != expected[1] and [result["ids"] for result in results] == expected


@pytest.mark.parametrize("restart", [False, pytest.param(True, marks=LONG)])
def test_a_saved_model_masks_documents_too(restart):
    estimator = perturbed(
        Estimator(small(mask_documents=True, restart_positions=restart, n_layer=1)), std=0.3
    )
    estimator.export("out", format="saved_model")
    saved, reference = tf.saved_model.load("out"), Reference(estimator.config, weights_of(estimator))
    rows = with_ends(random_ids(3, 16))
    expected = np.stack([logits_of(reference, ids) for ids in rows])
    assert relative_error(saved.logits(rows).numpy(), expected) < 1e-5
    prompts = [[1, 2, 3, EOS, 4, 5], [6, 7, 8, 9, 10, EOS]]
    drawn = saved.generate(prompts, max_new_tokens=14, temperature=0.0)["ids"].numpy()
    ours = estimator.predict(prompts, max_new_tokens=14, temperature=0)
    assert [row[row >= 0].tolist() for row in drawn] == [result["ids"] for result in ours]


@pytest.mark.parametrize("restart", [pytest.param(False, marks=LONG), True])
def test_a_masked_model_is_scored_and_fills_masks_within_documents(restart):
    config = small(
        **MASKED, mask_documents=True, restart_positions=restart, mlm_mask_prob=1, mlm_same_token_prob=1
    )
    estimator = perturbed(Estimator(config), std=0.3)
    reference, rows = (
        Reference(estimator.config, weights_of(estimator)),
        with_ends(5 + random_ids(4, 17, 200)),
    )

    def logits(ids):
        ends = torch.tensor(ids) == EOS
        ends[:, :2] = False  # The CLS token goes with the first document.
        return reference.logits(ids, documents=ends.cumsum(1)).detach()

    ids = np.pad(rows[:, :15], [(0, 0), (1, 0)], constant_values=CLS)
    assert relative_error(estimator.logits(ids), logits(ids).numpy()) < 1e-5
    estimator.export("out", format="saved_model")
    assert (
        relative_error(tf.saved_model.load("out").logits(np.int32(ids)).numpy(), logits(ids).numpy()) < 1e-5
    )
    # Every token is chosen, and shown as it is.
    expected = F.cross_entropy(logits(ids)[:, 1:].transpose(1, 2), torch.tensor(ids[:, 1:]).long()).item()
    assert estimator.evaluate(lambda _: tf.data.Dataset.from_tensor_slices(rows))["loss"] == pytest.approx(
        expected
    )
    assert gradients_of(estimator, rows)[0] == pytest.approx(expected, rel=1e-5)

    prompts = [[CLS, 7, 8, EOS, id_, MASK, 9, EOS, 10] for id_ in range(20, 28)]
    likeliest = logits(prompts)[:, 5].index_fill(1, torch.tensor([MASK, CLS]), -np.inf).argmax(1)
    assert [result["ids"] for result in estimator.predict(prompts, temperature=0)] == likeliest[
        :, None
    ].tolist()
