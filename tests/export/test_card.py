"""What an export says of itself."""

from pathlib import Path

import pytest
import transformers
from huggingface_hub import ModelCard
from support import metrics_of, small, text_config
from vocabularies import save_tokenizer

from gpt_mesh import Estimator


def test_the_card_has_the_runs_facts_and_no_file_has_a_local_path(tmp_path):
    save_tokenizer("byte-level", tmp_path / "own")
    Estimator(small(tokenizer=str(tmp_path / "own"), n_vocab=None)).export("base")
    Path("text.txt").write_text("語" * 1000)
    data = {"datasets": str(tmp_path / "text.txt"), "eval_datasets": "python-docs"}
    keys = {"init_from": str(tmp_path / "base"), "tokenizer": None, "n_vocab": None, "lora_rank": 2, **data}
    run = Estimator(text_config(tmp_path / "run", **keys)).train()
    run.export("a/out")
    Estimator.load("run").export("b/out")
    card, lines = ModelCard.load("a/out/README.md"), metrics_of(run)
    assert Path("a/out/README.md").read_text() == Path("b/out/README.md").read_text()
    assert card.data.library_name == "transformers" and card.data.base_model is None
    loss = f"{lines[-1]['eval_loss']:.4f} at step 3; {lines[0]['eval_loss_before']:.4f} before"
    for fact in "A local model", "| 3,001 tokens |", loss, "| `lora_rank` | 2 |", "| `lr` | 0.01 |":
        assert fact in card.text
    assert not [path for path in Path("a/out").iterdir() if str(tmp_path).encode() in path.read_bytes()]


@pytest.mark.long
def test_a_base_on_the_hub_is_named():
    estimator = Estimator.load("hf:openai-community/gpt2")
    estimator.export("out", dtype="float16")
    assert ModelCard.load("out/README.md").data.base_model == "openai-community/gpt2"


def test_only_a_card_that_nobody_has_edited_is_replaced(capsys):
    Estimator(small()).export("out")
    Estimator(small(n_layer=2)).export("out", overwrite=True)
    card = Path("out/README.md")
    assert "| `n_layer` | 2 |" in card.read_text()
    card.write_text(edited := card.read_text().replace("# out", "# My model"))
    Estimator(small()).export("out", overwrite=True)
    assert card.read_text() == edited and "README.md is yours" in capsys.readouterr().err


def test_transformers_can_pad_a_batch_with_a_token_of_its_own_if_there_is_one():
    save_tokenizer("byte-level", "plain")
    tokenizer = transformers.AutoTokenizer.from_pretrained("plain")
    tokenizer.add_tokens(["<|padding|>"], special_tokens=True)
    tokenizer.save_pretrained("spare")
    for name, token in {"plain": "</s>", "spare": "<|padding|>"}.items():
        Estimator(small(tokenizer=name, n_vocab=None)).export(f"{name}-out")
        theirs = transformers.AutoTokenizer.from_pretrained(f"{name}-out")
        assert transformers.AutoConfig.from_pretrained(f"{name}-out").pad_token_id != theirs.eos_token_id
        assert theirs(["a", "a b c"], padding=True).input_ids[0][-1] == theirs.convert_tokens_to_ids(token)
        assert (
            transformers.GenerationConfig.from_pretrained(f"{name}-out").pad_token_id == theirs.pad_token_id
        )
