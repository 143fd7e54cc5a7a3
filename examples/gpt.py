"""A small GPT over bytes, from scratch on ZeRO-3.

deepspeed --num_gpus 2 examples/gpt.py some_text.txt
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dstrain

WIDTH, HEADS, LAYERS, CONTEXT = 64, 4, 2, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        # [batch, length, width] -> 3 x [batch, heads, length, head_size]
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text: Tensor) -> Tensor:
        """Return the mean loss of predicting each byte from those before it."""
        x = self.tokens(text[:, :-1]) + self.positions(torch.arange(CONTEXT, device=text.device))
        return F.cross_entropy(self.head(self.blocks(x)).float().mT, text[:, 1:])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--max_steps", type=int, default=300)
parser.add_argument("--local_rank", help="the deepspeed launcher adds this")
args = parser.parse_args()

windows = torch.tensor(list(args.text.read_bytes())).unfold(0, CONTEXT + 1, CONTEXT)
config = dstrain.RunConfig(ds_config="zero3", max_steps=args.max_steps, learning_rate=1e-2)
# Pass the class, not an instance, so that ZeRO-3 shards each layer as it is built.
dstrain.Trainer(GPT, None, windows[20:], windows[:20], config=config).train()
