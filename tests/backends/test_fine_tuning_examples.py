"""The Hugging Face examples, on tiny models that are made here."""

import json
import runpy
import sys
from pathlib import Path

import transformers
from peft import AutoPeftModelForCausalLM
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from estimator import latest_checkpoint, load_experiment

EXAMPLES = Path(__file__).parents[2] / "examples"
DATA = EXAMPLES / "data" / "census.jsonl"
TEXTS = [json.loads(line)["text"] for line in DATA.read_text().splitlines()]


def save_pretrained(folder, make_model, **special_tokens):
    words = Tokenizer(models.WordLevel(unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.train_from_iterator(TEXTS, trainers.WordLevelTrainer(special_tokens=["<end>", "?"], show_progress=False))
    make_model(words.get_vocab_size()).save_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=64, **special_tokens)
    tokenizer.save_pretrained(folder)


def encoder(words):
    config = transformers.DistilBertConfig(vocab_size=words, dim=16, hidden_dim=16, n_layers=1, n_heads=2)
    return transformers.DistilBertModel(config)


def language_model(words):
    config = transformers.GPT2Config(vocab_size=words, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def test_the_text_classifier_ends_in_a_folder_that_pipeline_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_pretrained("sentence-transformers/all-MiniLM-L6-v2", encoder, pad_token="<end>")  # It wins over the Hub's.
    overrides = [f"model_dir={tmp_path / 'run'}", "train.max_steps=5", "train.input.rows=40", "eval.input.rows=40"]
    _, [folder] = load_experiment(EXAMPLES / "torch" / "fine_tune.yaml", overrides).train_and_evaluate()

    classify = transformers.pipeline("text-classification", str(folder))
    assert {each["label"] for each in classify(TEXTS[0], top_k=None)} == {"<=50K", ">50K"}
    trained = load_file(latest_checkpoint(tmp_path / "run") / "variables.safetensors")
    assert all((trained[name] == value.numpy()).all() for name, value in classify.model.state_dict().items())


def test_lora_saves_only_adapters_samples_text_and_ends_in_a_folder_that_peft_loads(tmp_path, monkeypatch, capsys):
    save_pretrained(tmp_path / "tiny", language_model, eos_token="<end>")
    script = EXAMPLES / "torch" / "lora.py"
    argv = script, DATA, tmp_path / "run", "--pretrained", tmp_path / "tiny", "--max-steps", 5, "--every", 5
    monkeypatch.setattr(sys, "argv", list(map(str, argv)))
    for _ in range(2):
        runpy.run_path(str(script), run_name="__main__")

    assert capsys.readouterr().out.count("Step 5: ") == 1
    trained = load_file(latest_checkpoint(tmp_path / "run") / "variables.safetensors")
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "export" / "v000001").state_dict()
    assert trained.keys() == {name for name in loaded if "lora_" in name}
    assert all(value.any() and (value == loaded[name].numpy()).all() for name, value in trained.items())
