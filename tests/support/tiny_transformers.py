"""A tiny transformers model of each trainable kind, with weights that show any misplaced row."""

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def auto_class(config):
    return AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM


def random_model(config, seed=0):
    torch.manual_seed(seed)
    auto = auto_class(config)
    model = auto.from_config(AutoConfig.for_model(**config), experts_implementation="eager")
    for name, tensor in model.state_dict().items():  # selection biases are buffers
        is_scale = "norm" in name
        spread = 0.5 if tensor.ndim == 1 and "bias" not in name else 0.2
        torch.nn.init.normal_(tensor, mean=float(is_scale), std=0.2 if is_scale else spread)
    return model.eval()


def loss_of(logits, labels):
    return functional.cross_entropy(logits[0], labels[0])


def gradient_norm(*modules):
    gradients = (x.grad for module in modules for x in module.parameters())
    return torch.nn.utils.get_total_norm([x for x in gradients if x is not None]).item()


def first_step(model, tokens):
    """The loss and the norm of its gradient."""
    ids = torch.tensor([tokens])
    loss = loss_of(model(input_ids=ids[:, :-1], use_cache=False).logits, ids[:, 1:])
    loss.backward()
    return loss.item(), gradient_norm(model)


def add_prediction_layer(model, folder, config, names, tokens):
    """Add one to the folder, and return the first step with its loss weighed as the model's own.

    Its block and final norm are a second model's, of `config`, whose names `names` rewrites.
    """
    block, width = random_model(config, seed=1), model.config.hidden_size
    norm_class = next(type(x) for name, x in block.model.named_children() if "norm" in name)
    inputs = torch.nn.ModuleDict({x: norm_class(width, eps=1e-6) for x in ("enorm", "hnorm")})
    inputs["eh_proj"] = torch.nn.Linear(2 * width, width, bias=False)
    for tensor in inputs.parameters():
        torch.nn.init.normal_(tensor, mean=float(tensor.ndim == 1), std=0.2)
    block.save_pretrained(folder / "block")
    stored = load_file(folder / "model.safetensors")
    for name, tensor in (
        load_file(folder / "block/model.safetensors") | inputs.state_dict()
    ).items():
        if start := next((x for x in names if name.startswith(x)), None):
            stored[names[start] + name.removeprefix(start)] = tensor
    save_file(stored, folder / "model.safetensors")

    ids = torch.tensor([tokens])
    hidden = model.model(input_ids=ids[:, :-1], use_cache=False).last_hidden_state
    loss = loss_of(model.lm_head(hidden), ids[:, 1:])
    following = model.get_input_embeddings()(ids[:, 1:-1])
    joined = torch.cat([inputs.enorm(following), inputs.hnorm(hidden[:, :-1])], dim=-1)
    ahead = block.model(inputs_embeds=inputs.eh_proj(joined), use_cache=False).last_hidden_state
    (loss + loss_of(model.lm_head(ahead), ids[:, 2:])).backward()
    return loss.item(), gradient_norm(model, block, inputs)
