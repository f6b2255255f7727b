"""The Hugging Face examples, on tiny models that are made here."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from estimator import latest_checkpoint
from estimator.crashtest import crash_test

EXAMPLES = Path(__file__).parents[2] / "examples"
DATA = EXAMPLES / "data" / "census.jsonl"
TEXTS = [json.loads(line)["text"] for line in DATA.read_text().splitlines()]


def command(example, folder, model_dir, steps):
    """Saves a tiny pretrained model in `folder`, and returns the arguments that fine-tune it."""
    words = Tokenizer(models.WordLevel(unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.train_from_iterator(TEXTS, trainers.WordLevelTrainer(special_tokens=["<end>", "?"], show_progress=False))
    size = words.get_vocab_size()
    torch.manual_seed(0)
    if example == "lora":
        config = transformers.GPT2Config(
            vocab_size=size, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
        )
        model, special = transformers.GPT2LMHeadModel(config), {"eos_token": "<end>"}
    else:
        config = transformers.DistilBertConfig(vocab_size=size, dim=16, hidden_dim=16, n_layers=1, n_heads=2)
        model, special = transformers.DistilBertModel(config), {"pad_token": "<end>"}
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=64, **special).save_pretrained(folder)
    script = EXAMPLES / "torch" / f"{example}.py"
    return [str(word) for word in (script, DATA, model_dir, "--pretrained", folder, "--max-steps", steps, "--every", 5)]


def run(monkeypatch, argv):
    monkeypatch.setattr(sys, "argv", argv)
    runpy.run_path(argv[0], run_name="__main__")


def test_the_text_classifier_ends_in_a_folder_that_pipeline_loads(tmp_path, monkeypatch):
    for _ in range(2):
        run(monkeypatch, command("classify_text", tmp_path / "tiny", tmp_path / "run", 5))

    classify = transformers.pipeline("text-classification", str(tmp_path / "run" / "pretrained"))
    assert {each["label"] for each in classify(TEXTS[0], top_k=None)} == {"<=50K", ">50K"}
    trained = load_file(latest_checkpoint(tmp_path / "run") / "variables.safetensors")
    assert all((trained[name] == value.numpy()).all() for name, value in classify.model.state_dict().items())


def test_lora_saves_only_adapters_samples_text_and_ends_in_a_folder_that_peft_loads(tmp_path, monkeypatch, capsys):
    run(monkeypatch, command("lora", tmp_path / "tiny", tmp_path / "run", 5))

    assert "Step 5: " in capsys.readouterr().out
    trained = load_file(latest_checkpoint(tmp_path / "run") / "variables.safetensors")
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "adapter").state_dict()
    assert trained.keys() == {name for name in loaded if "lora_" in name}
    assert all(value.any() and (value == loaded[name].numpy()).all() for name, value in trained.items())


@pytest.mark.parametrize("example", ["classify_text", "lora"])
def test_an_example_passes_the_crash_test(tmp_path, example):
    argv = [sys.executable, *command(example, tmp_path / "tiny", "{model_dir}", 40)]
    report = crash_test(tmp_path / "runs", argv, kills=1, env={"HF_HUB_OFFLINE": "1"})
    assert report.kills.total() == 1 and not report.differences, report
