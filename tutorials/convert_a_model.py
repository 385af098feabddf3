"""Converts a sentence-embedding model to FP8, and compares its embeddings with float32's.

It downloads sentence-transformers/all-MiniLM-L6-v2 (90 MB) from Hugging Face, and runs on the GPU if there is
one. It needs `pip install ".[torch]" transformers`.
"""

import torch
from transformers import AutoModel, AutoTokenizer

import tvm_fp8

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A man is playing a guitar on the street.",
    "Someone makes music outdoors for the passers-by.",
    "The central bank raised interest rates by half a point.",
    "Borrowing will cost more after today's monetary policy decision.",
    "Eight-bit floats halve the memory that a model's weights need.",
    "Quantization makes neural networks smaller.",
    "Simmer the tomatoes with garlic and basil for twenty minutes.",
    "This is how you cook a simple pasta sauce.",
]

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModel.from_pretrained(NAME).to(device).eval()
tokens = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt").to(device)


@torch.no_grad()
def embed():
    """The mean of each sentence's tokens, as a unit vector."""
    states = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
    return torch.nn.functional.normalize(states.sum(1), dim=1)


def megabytes():
    return sum(x.nbytes for x in model.encoder.state_dict().values()) / 1e6


def neighbours(embeddings):
    return (embeddings @ embeddings.T).fill_diagonal_(-1).argmax(1)


reference, size = embed(), megabytes()

# The one call. Embeddings do not use the pooler, so it may as well stay.
tvm_fp8.torch.convert(model, skip="pooler")

embeddings = embed()  # the first call compiles a kernel for each shape of weight
cosines = (embeddings * reference).sum(1)
layers = sum(isinstance(layer, tvm_fp8.torch.Linear) for layer in model.modules())
print(f"{NAME} on {device}: {layers} layers in FP8; the encoder went from {size:.1f} to {megabytes():.1f} MB")
print(f"cosine with float32: mean {cosines.mean():.4f}, lowest {cosines.min():.4f}")
assert layers and cosines.min() >= 0.99
assert torch.equal(neighbours(embeddings), neighbours(reference))
print("every sentence has the same nearest neighbour")
