"""`Partition.muon()` learns from a model's layers what each tensor is."""

import re

import peft
import pytest
import torch
import transformers
from torch import nn

import lion_torch
from lion_core import AdamW, Muon, Partition

SMALL = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {"vocab_size": 20, "num_key_value_heads": 1, **SMALL}
MUON = Muon(0.02, ns_steps=1)  # Its scale tells outputs from inputs.
RULE = Partition.muon(muon=MUON)


def llama(**settings):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, **settings))


def gpt2():
    config = transformers.GPT2Config(vocab_size=20, n_positions=6, n_embd=8, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=16, **TEXT))


def vit():
    config = transformers.ViTConfig(image_size=4, patch_size=2, num_labels=3, **SMALL)
    return transformers.ViTForImageClassification(config)


def lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens", "lm_head"])
    return peft.get_peft_model(llama(), config)


def plain():
    layers = nn.Embedding(9, 6), nn.Conv1d(6, 3, 3), nn.ConvTranspose1d(3, 8, 2), nn.Linear(8, 5)
    return nn.Sequential(*layers)


#: A model, and for patterns of its hidden matrices, the axes that Muon must take.
MODELS = {
    "llama": (llama, {r"_proj\.": {}}),
    "tied": (lambda: llama(tie_word_embeddings=True), {r"_proj\.": {}}),
    "no head": (lambda: llama().model, {r"_proj\.": {}}),
    "gpt2": (gpt2, {r"\.c_\w+\.weight": {"out_axes": 1}}),
    "experts": (mixtral, {r"experts\.\w+$": {"batch_axes": 0}, r"\.(\w_proj|gate|w\d)\.": {}}),
    "vit": (vit, {r"layers?\.\d\.(?!layernorm).*weight": {}}),
    "lora": (lora, {r"q_proj\.lora": {}}),
    "plain": (plain, {r"1\.weight": {}, r"2\.weight": {"out_axes": 1}}),
}


def assert_steps_as(rule, model, hidden):
    expected = {}
    for name, param in model.named_parameters():
        if param.requires_grad:
            param.grad = torch.randn_like(param)
            found = (MUON.replace(**x) for pattern, x in hidden.items() if re.search(pattern, name))
            own, p = next(found, AdamW()), param.detach().numpy().copy()
            expected[name] = own.step(p, param.grad.numpy(), own.init(p))[0]
    assert all(any(re.search(pattern, name) for name in expected) for pattern in hidden)
    lion_torch.from_rule(rule, model, fused=False).step()
    for name, values in expected.items():
        assert torch.equal(model.get_parameter(name), torch.from_numpy(values)), name


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("name", MODELS)
def test_each_tensor_gets_its_rule_without_names(name):
    build, hidden = MODELS[name]
    assert_steps_as(RULE, build(), hidden)


@pytest.mark.parametrize(
    ("name", "names"),
    [("tied", ["embed", "lm_head"]), ("lora", ["embed", "lm_head"]), ("gpt2", ["wte"])],
)
def test_names_may_be_tied_or_frozen_or_leave_an_embedding_out(name, names):
    build, hidden = MODELS[name]
    assert_steps_as(Partition.muon(names, MUON), build(), hidden)


def test_fused_matrices_are_split_along_their_own_outputs():
    hidden = {"c_attn.weight": {"out_axes": 1, "split": 3}, **MODELS["gpt2"][1]}
    assert_steps_as(Partition.muon(muon=MUON, split={"c_attn": 3}), gpt2(), hidden)


def test_a_name_that_the_model_lacks_is_refused():
    with pytest.raises(ValueError, match="pattern 'wte' matches none"):
        lion_torch.from_rule(Partition.muon(["wte"]), llama())


def test_printing_shows_each_tensors_rule():
    _, muon, adamw = str(lion_torch.from_rule(RULE, llama())).split("Parameter Group")
    assert all(word in muon for word in ("Muon", "layers.1.mlp.up_proj.weight"))
    assert all(word in adamw for word in ("AdamW", "lm_head.weight"))


def test_one_line_puts_it_into_the_trainer(tmp_path):
    model, rows = llama(), torch.arange(48).view(8, 6) % 20
    data = [{"input_ids": row, "labels": row} for row in rows]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=8, logging_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    optimizers = lion_torch.from_rule(Partition.muon(lr=0.02), model), None
    trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
    trainer.train()
    first, *_, last, _ = trainer.state.log_history
    assert first["learning_rate"] == pytest.approx(0.02)
    assert last["loss"] < first["loss"] - 0.1
