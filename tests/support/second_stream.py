"""A model input hook, which tests install as a plug-in."""

import torch


class SecondStream(torch.nn.Module):
    """Adds the embedding of a second stream of ids, which may run on past the prompt."""

    def __init__(self, hidden_size, vocab_size):
        super().__init__()
        self.table = torch.nn.Embedding(vocab_size, hidden_size)

    def forward(self, embeddings, given):
        gain = given.extra_infos[0].get("gain", 1.0) if given.extra_infos else 1.0
        for stream in given.multi_ids:
            ids = stream[given.start : given.start + len(embeddings)]
            if not all(0 <= id < self.table.num_embeddings for id in ids):
                raise ValueError("input_multi_ids has an id outside the second vocabulary")
            ids = torch.tensor(ids, dtype=torch.long, device=embeddings.device)
            embeddings[: len(ids)] += gain * self.table(ids)
        return embeddings
