"""Preferences and prompts as people publish them, and replies that share their prompt."""

from pathlib import Path

import numpy as np
import pytest
import torch
from arithmetic import config, pairs, save_base
from reference import Reference
from support import command, perturbed, small, weights_of
from vocabularies import save_llama, turns

from gpt_mesh import Estimator, InputError
from gpt_mesh.data.groups import Group, Reply, packed
from gpt_mesh.data.records import Prompted
from gpt_mesh.inputs import Inputs
from gpt_mesh.rewards import Reply as Answer
from gpt_mesh.rewards import rewards_of

USER, YES, NO = *turns("Q", "Yes"), {"role": "assistant", "content": "No"}
CHAT, END = "u:Q$a:", "$"


def text(ids):
    return "".join(END if id_ == 256 else chr(id_) for id_ in ids)


def records_of(records, **keys):
    if not Path("base").exists():
        save_base()
    corpus = Inputs.of(config(records, **keys)).data.corpus
    return corpus.records(0, corpus.sequences_per_epoch, n_vocab=257)


@pytest.mark.parametrize(
    ("record", "prompt", "space"),
    [
        ({"prompt": "Q", "chosen": "Yes", "rejected": "No"}, "Q", ""),
        ({"chosen": "Q: Yes", "rejected": "Q: No"}, "Q:", " "),
        ({"system": "S", "question": "Q", "chosen": "Yes", "rejected": "No"}, "s:S$" + CHAT, ""),
        ({"prompt": [USER], "chosen": [YES], "rejected": [NO]}, CHAT, ""),
        ({"prompt": "Q", "chosen": [USER, YES], "rejected": [USER, NO], "messages": [USER, YES]}, CHAT, ""),
        ({"chosen": [USER, NO, USER, YES], "rejected": [USER, NO, USER, NO]}, f"{CHAT}No${CHAT}", ""),
        (
            {
                "conversations": [{"from": "human", "value": "Q"}],
                "chosen": {"from": "gpt", "value": "Yes"},
                "rejected": {"from": "gpt", "value": "No"},
            },
            CHAT,
            "",
        ),
    ],
    ids=["texts", "hh-rlhf", "orca", "messages", "UltraFeedback", "earlier turns", "ShareGPT"],
)
def test_each_published_form_of_a_preference_gives_a_prompt_and_two_replies(record, prompt, space):
    (found,) = records_of([record])
    assert [text(found.ids), text(found.chosen[0]), text(found.rejected[0])] == [
        prompt,
        f"{space}Yes$",
        f"{space}No$",
    ]
    assert found.chosen[1].all() and found.rejected[1].all()


def test_pairs_that_cannot_be_used_are_counted_and_inspect_shows_one(capsys):
    odd = [
        {"prompt": "Q", "chosen": "a", "rejected": "a"},
        {"prompt": "Q" * 60, "chosen": "a", "rejected": "b"},
    ]
    assert len(records_of([*pairs(2), *odd])) == 2
    notes = capsys.readouterr().err
    assert "pairs whose replies are the same" in notes and "1 of 3 pairs are longer than n_ctx = 48" in notes
    status, out, _ = command(capsys, "inspect", "data.jsonl", "init_from=base")
    assert status == 0 and "0+0=[[ 0<|endoftext|>]]\n\nThat reply was chosen over this one:\n0+0=[[ 1<" in out
    (found,) = records_of(
        [{"q": "Q", "good": "Yes", "bad": "No"}], columns={"prompt": "q", "chosen": "good", "rejected": "bad"}
    )
    assert text(found.ids) + text(found.rejected[0]) == f"{CHAT}No$"


@pytest.mark.parametrize(
    ("record", "prompt", "shown", "answer"),
    [
        ({"question": "Q", "answer": "So #### 4"}, CHAT, "Q", "So #### 4"),
        ({"problem": "Q", "solution": "long", "answer": 4}, CHAT, "Q", "4"),
        ({"prompt": "Q", "completion": "4"}, "Q", "Q", "4"),
        ({"prompt": "Q", "level": 2}, "Q", "Q", None),
        ({"prompt": [USER], "ground_truth": "4"}, CHAT, [USER], "4"),
        ({"messages": [USER, YES]}, CHAT, [USER], "Yes"),
    ],
)
def test_a_prompt_keeps_its_answer_and_all_of_its_columns(record, prompt, shown, answer):
    (found,) = records_of([record], reward="exact")
    assert (text(found.ids), *found[2:]) == (prompt, shown, answer, record, "data.jsonl, line 1")


def test_rewards_hold_out_what_supervised_tuning_did_wherever_the_file_is():
    save_base()
    records = [{"question": f"Q{n}", "answer": f"{n}"} for n in range(60)]
    tuned, rewarded = (Inputs.of(config(records, **keys)).data.corpus for keys in ({}, {"reward": "exact"}))
    (rows,), (source,) = tuned.held_out(99, n_vocab=257), rewarded.held_out_sources
    assert [text(row).partition("a:")[0] for row in rows["ids"]] == [
        text(x.ids[:-2]) for x in source.records(257)
    ]
    Path("data.jsonl").rename("moved.jsonl")
    assert (
        Inputs.of(config([], reward="exact", datasets="moved.jsonl")).data.corpus.fingerprint
        == rewarded.fingerprint
    )


@pytest.mark.parametrize(
    ("reply", "answer", "exact", "number"),
    [
        (" 42\n", "42", 1, 1),
        ("First 7, so $1,234.50.", "#### 1234.5", 0, 1),
        ("It is -3", "3", 0, 0),
        ("10-3", "3", 0, 1),
        ("1,2,3", "3", 0, 1),
        ("none", "none", 1, 0),
    ],
)
def test_the_built_in_rewards(reply, answer, exact, number):
    replies = [Answer(Prompted(None, False, "", answer, {}, ""), reply, [])]
    assert rewards_of(replies, [("exact", 1), ("number", 10)]).tolist() == [exact + 10 * number]


@pytest.mark.parametrize(
    "settings",
    [
        {
            "architecture": "llama",
            "ngram_embeddings": [31, 17],
            "attention_types": ["local"],
            "local_attention_radius": 4,
        },
        {"architecture": "gpt_neo", "n_layer": 2, "attention_types": ["linear", "global"], "num_mem_kv": 2},
    ],
    ids=["rotary, n-grams and a window", "learned positions, linear and learned keys"],
)
def test_replies_that_share_their_prompt_are_scored_as_they_are_alone(settings):
    estimator = perturbed(Estimator(small(n_ctx=32, **settings)), 0.3)
    texts = {b"To be, or": [b"not", b"to be", b"x", b"that is the question"], b"a": [b"bc", b"d"]}
    replies = [(prompt, reply) for prompt, own in texts.items() for reply in own]
    groups = [
        Group(np.array([*prompt]), [Reply([*x], {"weights": 1 + replies.index((prompt, x))}) for x in own])
        for prompt, own in texts.items()
    ]
    batch = packed(groups, 32, [])
    assert len(batch["ids"]) == 2 and batch["shared"].max() == 8
    columns, (losses,) = estimator.model.scorer.losses(batch, 0, 0)
    reference = Reference(estimator.config, weights_of(estimator))
    for number, (prompt, reply) in enumerate(replies, 1):
        logits = reference.logits([[*prompt, *reply]])[0, len(prompt) - 1 : -1]
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor([*reply]), reduction="none")
        np.testing.assert_allclose(losses[columns["weights"] == number], expected.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("records", "keys", "message"),
    [
        (pairs(), {"kl_weight": 0.1}, "kl_weight: has no effect on the objective preference"),
        (pairs(), {"res_dropout": 0.1}, "res_dropout: has no effect"),
        (pairs(), {"preference_loss": "simpo", "reference": "base"}, "with preference_loss=simpo"),
        (pairs(), {"reference": "gone"}, "reference: gone"),
        (pairs(), {"init_from": None, "tokenizer": "bytes"}, "Add reference=MODEL"),
        (pairs(), {"teacher": "base", "reward": "exact"}, "teacher: has no effect on the objective reward"),
        (pairs(), {"reward": "exakt"}, 'Did you mean "exact"'),
        (pairs(), {"reward": [["exact"]]}, "reward: must be a name"),
        (
            pairs(),
            {"device_count": 2, "mesh_shape": "x:2", "layout": "layers:x"},
            "cannot run beside pipeline stages",
        ),
        ([{"prompt": "Q"}], {"reward": "exact"}, "line 1: has no answer"),
        ([{"text": "Q"}], {"reward": "exact"}, "line 1: has no prompt"),
        ([{"prompt": "Q", "completion": "a"}], {"objective": "preference"}, 'line 1: "chosen" is missing'),
        ([], {"reward": "exact", "datasets": "python-docs"}, "is plain text"),
        ([], {"teacher": "other", "datasets": "python-docs"}, "other has other tokens than bytes: its id 0"),
    ],
)
def test_mistakes_are_named(records, keys, message):
    save_base(n_layer=2)
    if keys.get("teacher") == "other":
        save_llama("other")
    with pytest.raises(InputError, match=message):
        Estimator(config(records, **keys)).train()
