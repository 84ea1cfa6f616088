"""A tiny Qwen3.5 with an MTP head that is right about half of the time."""

import copy

import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import tiny_model


class Head(torch.nn.Module):
    """An MTP head made of Transformers' layers, since Transformers has none itself."""

    def __init__(self, model):
        super().__init__()
        body, size = model.model, model.config.hidden_size
        attention = body.layers[model.config.layer_types.index("full_attention")]
        self.layers = torch.nn.ModuleList([copy.deepcopy(attention)])
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            setattr(self, name, copy.deepcopy(body.norm))
        self.fc = torch.nn.Linear(2 * size, size, bias=False)
        self.fc.weight.data = torch.cat([4 * torch.eye(size), torch.eye(size).roll(1, 0)], 1)

    @torch.no_grad()
    def draft(self, model, tokens, count, drafts=None):
        """The logits of each draft after `tokens`. Given `drafts`, it follows those."""
        body, tokens, logits = model.model, list(tokens), []
        hidden = body(torch.tensor([tokens[:-1]])).last_hidden_state
        for step in range(count):
            embedded = body.embed_tokens(torch.tensor([tokens[1:]]))
            x = self.fc(
                torch.cat(
                    [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1
                )
            )
            length = x.shape[1]
            cos_sin = body.rotary_emb(x, torch.arange(length).expand(3, 1, -1))
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            last = self.norm(self.layers[0](x, cos_sin, attention_mask=mask))[:, -1:]
            logits.append(model.lm_head(last)[0, 0])
            tokens.append(drafts[step] if drafts else int(logits[-1].argmax()))
            hidden = torch.cat([hidden, last], 1)
        return logits


def predictable_model(family, directory, **changes):
    """Its embeddings are large, so the next token depends mostly, but not only, on the last."""
    model = tiny_model(family, directory, **changes)
    model.model.embed_tokens.weight.data *= 64
    model.lm_head.weight.data[24:] /= 8  # so that tokens recur
    model.save_pretrained(directory)
    return model


def add_head(model, directory):
    head, path = Head(model), directory / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(path).items()}
    save_file(tensors | {f"mtp.{name}": t for name, t in head.state_dict().items()}, path)
    return head
