"""TransformersEstimator, on tiny models that are made here, beside Hugging Face's own Trainer."""

import copy
import functools
import logging

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader

from estimator import RunConfig, load_experiment, load_export, schedules
from estimator.errors import ConfigError, DataError, SetupChanged
from estimator.integrations.transformers import TransformersEstimator
from monitors import ExportMonitor, ValidationMonitor
from tests.distribute.clusters import results_of, run_cluster
from tests.helpers import Crash, crash_at, files_in, weights_of
from tests.integrations.killing import assert_survives_a_kill

WORDS = ["<pad>", "<end>", *"abcdefghij"]
SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CLASSES = {0: "low", 1: "middle", 2: "high"}


def make_tokenizer(words=WORDS):
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<end>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")


TOKENIZER = make_tokenizer()
PAD = transformers.DataCollatorWithPadding(TOKENIZER)
NEXT_TOKEN = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)


def bert(dropout=0.0):
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(vocab_size=len(WORDS), id2label=CLASSES, **SIZES, **dropouts)
    return transformers.BertForSequenceClassification(config)


def noisy_bert():
    return bert(dropout=0.2)


def vit():
    config = transformers.ViTConfig(image_size=4, patch_size=2, id2label=CLASSES, **SIZES)
    return transformers.ViTForImageClassification(config)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(WORDS), **SIZES))


def lora_llama():
    return peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=2))


def lora_bert():
    return peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS", r=2))


def seeded(make):
    torch.manual_seed(0)
    return make()


def texts(count=19, seed=0):
    """Examples of unequal length, with a column that no model takes."""
    rng = np.random.default_rng(seed)
    sentences = [" ".join(rng.choice(WORDS[2:], rng.integers(2, 9))) for _ in range(count)]
    return [{"text": text, **TOKENIZER(text), "label": len(text) % 3} for text in sentences]


def text_dataset():
    return datasets.Dataset.from_list(texts())


def only(examples, *names):
    return [{name: example[name] for name in names} for example in examples]


def tokens():
    return only(texts(), "input_ids", "attention_mask")


def labelled():
    return only(texts(), "input_ids", "attention_mask", "label")


def images():
    pixels = torch.randn(19, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    return [{"pixel_values": image, "label": number % 3} for number, image in enumerate(pixels)]


def classifier(folder, model=noisy_bert, config=None, **options):
    config = RunConfig(**{"tf_random_seed": 1, "save_checkpoints_steps": 2, **(config or {})})
    options = {"tokenizer": TOKENIZER, "learning_rate": 0.01, "batch_size": 4, **options}
    return TransformersEstimator(model, folder, config, **options)


def train_with_trainer(module, folder, examples, collator, **arguments):
    arguments = transformers.TrainingArguments(
        folder, train_sampling_strategy="sequential", save_strategy="no", disable_tqdm=True, use_cpu=True, **arguments
    )
    transformers.Trainer(module, arguments, collator, examples).train()
    return module


def assert_same_weights(ours, theirs, start):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=2e-6)
    assert max((ours.state_dict()[name] - value).abs().max() for name, value in start.state_dict().items()) > 1e-4


def test_the_defaults_give_trainers_weights(tmp_path):
    start = seeded(bert)
    theirs = train_with_trainer(copy.deepcopy(start), tmp_path, texts(), PAD)
    ours = copy.deepcopy(start)
    TransformersEstimator(ours, tmp_path / "run").fit(DataLoader(labelled(), 8, collate_fn=PAD))

    assert_same_weights(ours, theirs, start)


@pytest.mark.parametrize(
    "make, examples, collator, their_batches",
    [
        (llama, tokens, NEXT_TOKEN, (4, 3)),
        (lora_llama, tokens, NEXT_TOKEN, (4, 3)),
        (vit, images, transformers.default_data_collator, (4, 3)),
        (bert, labelled, PAD, (12, 1)),  # Trainer adds up BERT's batch means, so its own accumulation is unlike this.
    ],
    ids=["causal", "lora", "images", "texts"],
)
def test_accumulation_with_a_short_last_batch_gives_trainers_weights(tmp_path, make, examples, collator, their_batches):
    """An epoch is five batches, so its second step has two, of which the last is short."""
    start = seeded(make)
    options = {"learning_rate": 1e-3, "weight_decay": 0.5, "warmup_steps": 0.3}
    batching = dict(zip(["per_device_train_batch_size", "gradient_accumulation_steps"], their_batches, strict=True))
    theirs = train_with_trainer(copy.deepcopy(start), tmp_path, examples(), collator, **options, **batching)
    ours = copy.deepcopy(start)
    model = TransformersEstimator(ours, tmp_path / "run", accumulate_steps=3, **options)
    model.fit(DataLoader(examples(), 4, collate_fn=collator))

    assert model.outcome.step == 6
    assert_same_weights(ours, theirs, start)


def test_a_dataset_a_list_and_a_dataloader_give_the_same_run(tmp_path):
    inputs = [text_dataset(), texts(), DataLoader(labelled(), 4, shuffle=True, collate_fn=PAD)]
    runs = [weights_of(classifier(tmp_path / str(number)).fit(each)) for number, each in enumerate(inputs)]

    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize("as_object", [False, True])
def test_a_resumed_run_is_the_unbroken_one(tmp_path, as_object):
    def train(folder, *monitors):
        module = seeded(noisy_bert) if as_object else noisy_bert
        model = classifier(tmp_path / folder, module, accumulate_steps=2, ema_decay=0.9, warmup_steps=2)
        validation = ValidationMonitor(text_dataset(), every_n_epochs=1, metrics=["accuracy"])
        return model.fit(text_dataset(), monitors=[validation, *monitors])

    with pytest.raises(Crash):
        train("resumed", crash_at(5))
    resumed, unbroken = train("resumed"), train("unbroken")

    assert (resumed.outcome.steps_run, unbroken.outcome.steps_run) == (5, 9)
    assert weights_of(resumed) == weights_of(unbroken)
    assert resumed.evaluate(texts()) == unbroken.evaluate(texts())


def train(folder, *monitors):
    model = classifier(folder, accumulate_steps=2, ema_decay=0.9)
    return model.fit(text_dataset(), num_epochs=4, monitors=monitors).outcome.steps_run


def test_a_killed_run_ends_in_another_process_as_an_unbroken_one_does(tmp_path):
    assert_survives_a_kill(tmp_path, train, step=7)


def test_a_step_can_be_replayed(tmp_path):
    classifier(tmp_path, config={"keep_checkpoint_max": 1}, accumulate_steps=2).fit(texts())

    assert classifier(tmp_path, accumulate_steps=2).replay(5, texts()).faithful


@pytest.mark.parametrize(
    "edit, named",
    [
        (lambda folder: classifier(folder, bert(0.2)).fit(texts(), num_epochs=2), "num_training_steps"),
        (lambda folder: classifier(folder, bert(0.2), learning_rate=0.1).fit(texts(), num_epochs=1), "learning_rate"),
        (lambda folder: classifier(folder, bert(0.2)).fit(texts(seed=1), num_epochs=1), "data"),
        (lambda folder: classifier(folder, bert(0.3)).fit(texts(), num_epochs=1), "model"),
        (lambda folder: classifier(folder, bert(0.2), collator=PAD).fit(texts(), num_epochs=1), "collator"),
    ],
    ids=["limit", "rate", "data", "model", "collator"],
)
def test_a_rerun_with_an_edit_is_refused(tmp_path, edit, named):
    classifier(tmp_path, bert(0.2)).fit(texts(), num_epochs=1)
    before = files_in(tmp_path)

    with pytest.raises(SetupChanged, match=named):
        edit(tmp_path)
    assert files_in(tmp_path) == before


def test_a_restart_for_a_longer_run_gives_the_longer_run(tmp_path):
    classifier(tmp_path / "edited").fit(texts(), max_steps=3)
    restarted = classifier(tmp_path / "edited", config={"on_change": "restart"}).fit(texts(), max_steps=6)

    assert weights_of(restarted) == weights_of(classifier(tmp_path / "new").fit(texts(), max_steps=6))


def test_a_finished_run_stays_so_and_says_how_to_lengthen_it(tmp_path, caplog):
    model = classifier(tmp_path).fit(texts(), num_epochs=1)
    finished = weights_of(model)
    with caplog.at_level(logging.INFO):
        model.fit(texts(), num_epochs=1)

    assert weights_of(model) == finished
    assert 'raise num_epochs and give RunConfig(on_change="continue")' in caplog.text
    longer = classifier(tmp_path, config={"on_change": "continue"}).fit(texts(), num_epochs=2)
    assert longer.get_variable_value("global_step") == 10


def test_a_dataset_is_known_by_its_content_and_not_by_how_it_was_made(tmp_path):
    rows = texts()
    classifier(tmp_path).fit(datasets.Dataset.from_list(rows), max_steps=1)
    halves = [datasets.Dataset.from_list(half) for half in (rows[:5], rows[5:])]
    same = datasets.concatenate_datasets(halves)
    assert classifier(tmp_path).fit(same, max_steps=1).outcome.steps_run == 0

    rows[-1]["input_ids"][0] += 1
    for other in (datasets.Dataset.from_list(rows), same.shuffle(seed=0)):
        with pytest.raises(SetupChanged, match="training data changed"):
            classifier(tmp_path).fit(other, max_steps=1)


def test_an_edit_of_a_saved_models_config_is_refused(tmp_path):
    saved = tmp_path / "pretrained"
    bert().save_pretrained(saved)
    load = functools.partial(transformers.BertForSequenceClassification.from_pretrained, saved)
    classifier(tmp_path / "run", load).fit(texts(), max_steps=1)
    (saved / "config.json").write_text((saved / "config.json").read_text().replace("gelu", "relu"))

    with pytest.raises(SetupChanged, match=r"config\.json"):
        classifier(tmp_path / "run", load).fit(texts(), max_steps=1)


def test_examples_with_several_labels_are_scored_and_exported_as_such(tmp_path):
    examples = [example | {"label": [1.0, 0.0, float(example["label"] == 1)]} for example in texts()]
    classifier(tmp_path).fit(examples, max_steps=2)
    model = classifier(tmp_path)

    scores = transformers.pipeline("text-classification", str(model.export(tmp_path / "x")), top_k=None)
    chances = np.array([row["logistic"] for row in model.predict(examples)])
    assert sorted(each["score"] for each in scores([examples[0]["text"]])[0]) == pytest.approx(sorted(chances[0]))
    right = (chances > 0.5) == np.array([example["label"] for example in examples])
    assert model.evaluate(examples, metrics=["accuracy"])["accuracy"] == pytest.approx(right.all(axis=1).mean())


@pytest.mark.parametrize(
    "examples, options, message",
    [
        (["a b", "c"], {}, "Tokenize them first"),
        ([each | {"label": "low"} for each in texts()], {}, "class_encode_column"),
        ([each | {"label": each["input_ids"]} for each in texts()], {}, "DataCollatorForTokenClassification"),
        (tokens(), {"collator": transformers.DataCollatorForLanguageModeling(TOKENIZER, False, seed=1)}, "seed=1"),
        (texts(), {"scheduler": schedules.Cosine(0.1, 5)}, "Remove learning_rate"),
    ],
)
def test_examples_or_options_that_cannot_serve_are_refused_with_the_way_out(tmp_path, examples, options, message):
    with pytest.raises((ConfigError, DataError), match=message):
        classifier(tmp_path, **options).fit(examples)


def test_with_a_scheduler_of_your_own_a_run_can_be_extended(tmp_path):
    make = functools.partial(classifier, scheduler=transformers.get_constant_schedule)
    extended = make(tmp_path / "extended").fit(texts(), max_steps=3).fit(texts(), max_steps=6)

    assert weights_of(extended) == weights_of(make(tmp_path / "whole").fit(texts(), max_steps=6))


@pytest.mark.parametrize("make", [bert, lora_bert, lambda: bert, lambda: lora_bert], ids=["", "peft", "f", "peft f"])
def test_using_a_model_is_no_edit(tmp_path, caplog, make):
    def use(model):
        validation = ValidationMonitor(texts(), every_n_steps=2)
        model.fit(texts(), max_steps=2, monitors=[validation]).export(tmp_path / "export")
        TOKENIZER(["a b", "c"], padding=True, truncation=True, max_length=4)
        return model.evaluate(texts())

    model = classifier(tmp_path / "run", seeded(make))
    with caplog.at_level(logging.WARNING, "estimator"):
        scores = [use(model), use(model), classifier(tmp_path / "run", seeded(make)).evaluate(texts())]

    assert scores[0] == scores[1] == scores[2]
    assert [each.message for each in caplog.records if each.name.startswith("estimator")] == []


def test_a_classifier_is_scored_and_predicts_in_order(tmp_path):
    model = classifier(tmp_path).fit(texts(), max_steps=3)
    with torch.no_grad():
        expected = model.get_module()(**PAD(labelled()))
    scores = model.evaluate(text_dataset(), metrics=["accuracy"])
    predictions = model.predict([example | {"label": -1} for example in texts()])

    assert scores["loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
    assert scores["accuracy"] == pytest.approx(np.mean(expected.logits.argmax(1).numpy() == text_dataset()["label"]))
    np.testing.assert_allclose([each["logits"] for each in predictions], expected.logits, atol=1e-6)


def prompted_llama():
    return peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


@pytest.mark.parametrize("make", [llama, prompted_llama])
def test_a_language_models_accuracy_is_that_of_the_next_token(tmp_path, make):
    model = classifier(tmp_path, make, collator=NEXT_TOKEN).fit(tokens(), max_steps=3)
    batch = NEXT_TOKEN(tokens())
    with torch.no_grad():
        expected = model.get_module()(**batch)
    targets = batch["labels"][:, 1:]
    is_right = expected.logits[:, -batch["labels"].shape[1] : -1].argmax(-1) == targets
    scores = model.evaluate(tokens(), metrics=["accuracy"])

    assert scores["accuracy"] == pytest.approx(is_right.sum() / (targets != -100).sum())
    assert scores["loss"] == pytest.approx(expected.loss.item(), rel=1e-3)


@pytest.mark.parametrize("make", [bert, lora_bert])
def test_pipeline_and_load_export_both_load_an_export(tmp_path, make):
    model = classifier(tmp_path / "run", make, ema_decay=0.5).fit(texts(), max_steps=4)
    folder = model.export(tmp_path / "export")
    example = texts()[0]
    [prediction] = model.predict([example])
    expected = dict(zip(CLASSES.values(), torch.tensor(prediction["logits"]).softmax(0).tolist(), strict=True))

    answer = transformers.pipeline("text-classification", str(folder))(example["text"], top_k=None)
    assert {each["label"]: each["score"] for each in answer} == pytest.approx(expected, abs=1e-6)
    [exported] = load_export(folder, model=classifier(None, make)).predict([example])
    np.testing.assert_array_equal(exported["logits"], prediction["logits"])


def test_peft_loads_the_adapters_of_an_export(tmp_path):
    seeded(llama).save_pretrained(tmp_path / "base")
    base = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "base")
    module = peft.get_peft_model(base(), peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    model = classifier(tmp_path / "run", module, collator=NEXT_TOKEN, save_frozen=False).fit(tokens(), max_steps=4)
    folder = model.export(tmp_path / "export")
    batch = NEXT_TOKEN(tokens())

    for loaded in (
        peft.AutoPeftModelForCausalLM.from_pretrained(folder),
        peft.PeftModel.from_pretrained(base(), folder),
        transformers.AutoModelForCausalLM.from_pretrained(folder),
    ):
        torch.testing.assert_close(loaded(**batch).logits, module.eval()(**batch).logits)
    assert not torch.allclose(base()(**batch).logits, module(**batch).logits)


def test_exports_during_training_rotate_whole_and_leave_the_run_as_it_is(tmp_path):
    exporter = ExportMonitor(2, tmp_path / "export", exports_to_keep=1)
    model = classifier(tmp_path / "run", seeded(lora_bert)).fit(texts(), max_steps=6, monitors=[exporter])
    before = files_in(tmp_path / "export")

    assert [each.name for each in (tmp_path / "export").iterdir() if each.is_dir()] == ["v000003"]
    assert model.export(tmp_path / "export") == exporter.last_export_dir
    assert files_in(tmp_path / "export") == before
    assert weights_of(model) == weights_of(classifier(tmp_path / "plain", seeded(lora_bert)).fit(texts(), max_steps=6))


def train_language_model(folder):
    model = classifier(folder, llama, collator=NEXT_TOKEN, accumulate_steps=3, learning_rate=1e-3)
    model.fit(tokens(), num_epochs=2, monitors=[ValidationMonitor(tokens(), every_n_epochs=1)])
    return model.graph.variables.lm_head.weight.tolist()


def test_two_workers_give_the_weights_of_one(tmp_path):
    first, second = results_of(run_cluster(tmp_path / "logs", train_language_model, tmp_path / "two", worker=2))

    assert first == second
    np.testing.assert_allclose(first, train_language_model(tmp_path / "one"), atol=2e-6)


def make_classifier_config(folder):
    (folder / "run.yaml").write_text(f"""
        model_dir: run
        run_config: {{tf_random_seed: 1}}
        estimator:
          type: estimator.integrations.transformers:TransformersEstimator
          model: {__name__}:noisy_bert
          tokenizer: {{type: "{__name__}:make_tokenizer"}}
          learning_rate: 1e-2
          batch_size: 4
        train: {{input: {{type: "{__name__}:text_dataset"}}, max_steps: 7}}
        eval: {{input: {{type: "{__name__}:texts"}}, metrics: [accuracy]}}
        monitors: [{{type: ValidationMonitor, every_n_steps: 3}}]
        export: {{}}
    """)
    return folder / "run.yaml"


def test_a_yaml_file_gives_the_run_that_python_does(tmp_path):
    config = make_classifier_config(tmp_path)
    experiment = load_experiment(config)
    scores, [export] = experiment.train_and_evaluate()

    assert weights_of(experiment.estimator) == weights_of(classifier(tmp_path / "python").fit(texts(), max_steps=7))
    assert scores["examples"] == 19 and (export / "config.json").exists()
    assert load_experiment(config).train_and_evaluate() == (scores, [export])


def test_a_collator_of_your_own_gets_raw_examples_whole(tmp_path):
    def tokenize(examples):
        return PAD([{**TOKENIZER(example["text"]), "label": example["label"]} for example in examples])

    raw = classifier(tmp_path / "raw", collator=tokenize).fit(only(texts(), "text", "label"), max_steps=2)

    assert weights_of(raw) == weights_of(classifier(tmp_path / "tokenized").fit(texts(), max_steps=2))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: classifier(None, "bert-base-uncased"), ConfigError, "AutoModel"),
        (lambda: classifier(None, tokenizer="bert-base-uncased"), ConfigError, "AutoTokenizer"),
        (lambda: classifier(None, optimizer=torch.optim.SGD), ConfigError, "learning_rate"),
        (lambda: classifier(None, scheduler=torch.optim.lr_scheduler.LinearLR, warmup_steps=2), ConfigError, "warm"),
        (lambda: classifier(None, weight_column_name="weight"), ConfigError, "weight_column_name"),
        (lambda: classifier(None).fit(texts(), steps=2), ConfigError, "max_steps"),
        (lambda: classifier(None).fit(text_dataset().to_iterable_dataset()), ConfigError, "max_steps"),
        (lambda: classifier(None).fit(datasets.DatasetDict(train=text_dataset())), ConfigError, "several splits"),
        (lambda: classifier(None).fit(texts(), [0] * 19), ConfigError, "Remove y"),
        (lambda: classifier(None).fit([]), DataError, "no examples"),
        (lambda: classifier(None).fit(only(texts(), "text", "label")), DataError, "Tokenize"),
        (lambda: classifier(None).fit(tokens()), DataError, "no loss"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_new_head_is_reported_once_though_the_model_is_made_again(tmp_path, monkeypatch, caplog):
    bert().bert.save_pretrained(tmp_path / "pretrained")
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", False)
    load = functools.partial(transformers.BertForSequenceClassification.from_pretrained, tmp_path / "pretrained")

    TransformersEstimator(load, tmp_path / "run", tokenizer=TOKENIZER).fit(labelled(), max_steps=1)

    assert caplog.text.count("classifier.weight") == 1
