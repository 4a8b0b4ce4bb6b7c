"""Small models of transformers' own classes, and its Trainer."""

import torch
import transformers

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS, HIDDEN, CLASSES = 23, 6, 16, 4, 2, 24, 5
#: The ResNet's: inputs, outputs and stride.
BLOCKS = [(8, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1)]
TOKENS = torch.randint(VOCABULARY, (4, LENGTH), generator=torch.Generator().manual_seed(0))
IMAGES = torch.rand((4, 3, 32, 32), generator=torch.Generator().manual_seed(0))

_USUAL = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "intermediate_size": HIDDEN,
}
_NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
_STAGES = {"embedding_size": 8, "hidden_sizes": [32, 64], "depths": [2, 2]}
_MODELS = {
    "gpt2": ("GPT2LMHeadModel", _USUAL | _NO_DROPOUT | {"n_positions": LENGTH}),
    "llama": ("LlamaForCausalLM", _USUAL | {"num_key_value_heads": 2}),
    "resnet": ("ResNetForImageClassification", _STAGES | {"num_labels": CLASSES}),
    "bert": ("BertForMaskedLM", _USUAL),
    "t5": ("T5ForConditionalGeneration", _USUAL | {"d_ff": HIDDEN, "decoder_start_token_id": 0}),
    "vit": ("ViTForImageClassification", _USUAL | {"image_size": 32, "num_labels": CLASSES}),
    "mixtral": ("MixtralForCausalLM", _USUAL | {"num_key_value_heads": 2, "num_local_experts": 3}),
}


def model(name, **changes):
    torch.manual_seed(0)
    kind = getattr(transformers, _MODELS[name][0])
    return kind(kind.config_class(**_MODELS[name][1] | changes))


def batch(model):
    if getattr(model, "main_input_name", None) == "pixel_values":
        return {"pixel_values": IMAGES, "labels": torch.arange(len(IMAGES))}
    return {"input_ids": TOKENS, "labels": TOKENS}


def loss(model):
    return model(**batch(model)).loss


def trained(model, folder, steps, own=None, **options):
    """Each step has the whole batch. `own` is for the Trainer, and the rest for its arguments."""
    columns = batch(model)
    rows = [{key: x[at] for key, x in columns.items()} for at in range(len(TOKENS))]
    options = {"learning_rate": 0.01, "weight_decay": 0.1, "save_steps": steps} | options
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    args = transformers.TrainingArguments(folder, max_steps=steps, **quiet | options)
    trainer = transformers.Trainer(model, args, train_dataset=rows, **own or {})
    trainer.train()
    return trainer
