"""Links prompts to defect types: one linear map classifies patch tokens, and another one text embeddings."""

import torch
from torch import Tensor
from torch.nn import functional

from coevoad.datasets.synthetic.generator import DEFECT_TYPES
from coevoad.encoders.text import CachedTextEncoder
from coevoad.rules.mutation import compose_rule, sample_item
from coevoad.rules.vocabulary import ABNORMAL_WORDS, DEFECT_WORDS, NEUTRAL_TEMPLATES, NORMAL_WORDS
from coevoad.seeding import create_rng

_CLASS_NAMES = (
    *("object", "part", "bracket", "panel", "gear", "tube"),
    *("housing", "cloth", "board", "lid", "biscuit", "lens"),
)
_DEFECT_TEMPLATES = ("a {name} with a TYPE", "a TYPE on a {name}", "a photo of a TYPE in the {name}", "a small TYPE")
_SENTENCES_PER_WORD = 8
_BATCH_SIZE = 256
_MAX_STATISTICS_ROWS = 4096
_RIDGE_PENALTY = 0.1


def fit_class_heads(tokens: Tensor, labels: Tensor, epochs: int, seed: int) -> Tensor:
    """Fit a softmax regression to (N, C) anomalous `tokens`, whose (N,) `labels` index `DEFECT_TYPES`.

    Return (len(DEFECT_TYPES), C + 1), with the bias in the last column. All tensors are on the CPU.
    """
    generator = torch.Generator().manual_seed(seed)
    std, mean = torch.std_mean(tokens[:: len(tokens) // _MAX_STATISTICS_ROWS + 1].float(), 0, correction=0)
    std += 1e-3
    heads = torch.zeros(len(DEFECT_TYPES), tokens.shape[1] + 1, requires_grad=True)
    batches = [
        rows for _ in range(epochs) for rows in torch.randperm(len(tokens), generator=generator).split(_BATCH_SIZE)
    ]
    optimizer = torch.optim.AdamW([heads], 1e-3, weight_decay=1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    class_weights = labels.bincount(minlength=len(DEFECT_TYPES)).clamp(min=1).float().rsqrt()
    with torch.enable_grad():
        for rows in batches:
            logits = functional.linear((tokens[rows].float() - mean) / std, heads[:, :-1], heads[:, -1])
            optimizer.zero_grad()
            functional.cross_entropy(logits, labels[rows], class_weights).backward()
            optimizer.step()
            scheduler.step()
    weights = heads.detach()[:, :-1] / std
    return torch.cat([weights, (heads.detach()[:, -1] - weights @ mean)[:, None]], 1)


def fit_text_to_class_projection(text_encoder: CachedTextEncoder, seed: int) -> Tensor:
    """Return (len(DEFECT_TYPES), C): a ridge regression from a text embedding to the one-hot type that it names."""
    sentences, labels = zip(*_generate_labeled_sentences(seed), strict=True)
    embeddings = torch.from_numpy(text_encoder.embed_normalized(sentences)).double()
    targets = functional.one_hot(torch.tensor(labels))[:, : len(DEFECT_TYPES)].double()
    gram_matrix = embeddings.T @ embeddings + _RIDGE_PENALTY * torch.eye(embeddings.shape[1])
    return torch.linalg.solve(gram_matrix, embeddings.T @ targets).T.float()


def _generate_labeled_sentences(seed: int) -> list[tuple[str, int]]:
    """Each label is an index into `DEFECT_TYPES`, or `len(DEFECT_TYPES)` if the sentence names no defect type."""
    rng, sentences = create_rng(seed, "sentences"), []
    labeled_words = [(word, DEFECT_TYPES.index(name)) for name, words in DEFECT_WORDS.items() for word in words]
    labeled_words += [(word, len(DEFECT_TYPES)) for word in (*NORMAL_WORDS, *ABNORMAL_WORDS, "normal", "abnormal")]
    for word, label in labeled_words:
        rules = [compose_rule(sample_item(rng, NEUTRAL_TEMPLATES), [word]) for _ in range(_SENTENCES_PER_WORD)]
        sentences += [(rule.render_sentence(sample_item(rng, _CLASS_NAMES)), label) for rule in rules]
    for label, defect_type in enumerate((*DEFECT_TYPES, "defect")):
        rules = [compose_rule(template.replace("TYPE", defect_type), []) for template in 2 * _DEFECT_TEMPLATES]
        sentences += [(rule.render_sentence(sample_item(rng, _CLASS_NAMES)), label) for rule in rules]
    return sentences
