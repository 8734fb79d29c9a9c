"""Workloads that involve more than a model: a trainer, a sharded model and a server."""

import os
import random
import tempfile
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch_workloads import Workload, gpt2, llama, tokens, trainer


def lora_fine_tune() -> Workload:
    """One call of `Trainer.train` on a 1.1B model: four steps on padded batches of 4."""
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(llama(), config)
    folder = tempfile.TemporaryDirectory()

    def collate(texts: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        labels = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}

    def run(seed: int) -> list[torch.Tensor]:
        arguments = transformers.TrainingArguments(
            folder.name,
            per_device_train_batch_size=4,
            num_train_epochs=1,
            bf16=True,
            seed=seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        lengths = random.Random(seed).choices(range(64, 513), k=16)
        texts = [torch.randint(model.config.vocab_size, (length,)) for length in lengths]
        job = transformers.Trainer(model, arguments, collate, texts)
        job.remove_callback(transformers.PrinterCallback)
        return [torch.tensor(job.train().training_loss)]

    return run


def fsdp2_training() -> Workload:
    """Four steps of GPT-2 under FSDP2 on one rank, while another stream uploads the next batch."""
    if not dist.is_initialized():
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    model = gpt2()
    for module in (*model.transformer.h, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    train, main, loader = trainer(model), torch.cuda.current_stream(), torch.cuda.Stream()

    def fetch(length: int) -> torch.Tensor:
        with torch.cuda.stream(loader):
            ids = torch.randint(model.config.vocab_size, (8, length), pin_memory=True)
            return ids.to("cuda", non_blocking=True)

    def step(ids: torch.Tensor) -> torch.Tensor:
        main.wait_stream(loader)
        ids.record_stream(main)
        return train(lambda: model(ids, labels=ids).loss)

    def run(seed: int) -> list[torch.Tensor]:
        first, *later = random.Random(seed).choices(range(256, 1025), k=4)
        coming, losses = fetch(first), []
        for length in later:
            losses.append(step(coming))
            coming = fetch(length)
        return [*losses, step(coming)]

    return run


class Server:
    """Reads prompts eagerly, and decodes from graphs that share one pool and one static cache."""

    BATCHES = (64, 56, 48, 40, 32, 24, 16, 8, 4, 2, 1)
    LENGTH = 544

    def __init__(self, model: Any) -> None:
        config, most = model.config, max(self.BATCHES)
        shape = (most, config.num_key_value_heads, self.LENGTH, config.head_dim)
        self.model = model
        self.cache = torch.zeros(config.num_hidden_layers, 2, *shape, dtype=model.dtype)
        self.slots = torch.arange(self.LENGTH)
        # What the graphs read and write: each sequence's last token, and their common position.
        self.last, self.position = torch.zeros(most, 1, dtype=torch.long), self.slots[:1].clone()
        self.writing = self.position
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        for batch in self.BATCHES:
            # This gives the stream its cuBLAS workspace, which must not belong to one graph.
            with torch.cuda.stream(stream):
                self.predict(self.last[:batch], self.position)
            self.graphs[batch] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graphs[batch], pool, stream):
                self.predict(self.last[:batch], self.position)

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: object) -> Any:
        """The one call that the model makes on its cache."""
        all_keys, all_values = self.cache[layer, :, : len(keys)]
        all_keys.index_copy_(2, self.writing, keys)
        all_values.index_copy_(2, self.writing, values)
        return all_keys, all_values

    @torch.no_grad()
    def predict(self, ids: torch.Tensor, positions: torch.Tensor) -> None:
        self.writing = positions
        logits = self.model(
            ids,
            attention_mask=(self.slots <= positions[:, None])[None, None],
            position_ids=positions[None],
            past_key_values=self,
            logits_to_keep=1,
        ).logits
        self.last[: len(ids)] = logits.argmax(-1)

    def generate(self, prompts: torch.Tensor, count: int) -> torch.Tensor:
        batch, length = prompts.shape
        self.predict(prompts, self.slots[:length])
        graph = self.graphs[min(size for size in self.BATCHES if size >= batch)]
        answers = []
        for position in range(length, length + count):
            self.position.fill_(position)
            graph.replay()
            answers.append(self.last[:batch].clone())
        return torch.cat(answers, 1)


def graph_serving() -> Workload:
    """Two batches of 1 to 64 prompts of 32 to 512 tokens, with 16 tokens from graphs for each."""
    server = Server(llama().eval())

    def run(seed: int) -> list[torch.Tensor]:
        shapes, vocabulary = random.Random(seed), server.model.config.vocab_size
        batches = [(shapes.randint(1, 64), shapes.randint(32, 512)) for _ in range(2)]
        return [server.generate(tokens(vocabulary, *shape), 16) for shape in batches]

    return run


WORKLOADS = {
    "LoRA fine-tune": lora_fine_tune,
    "FSDP2 with a prefetcher": fsdp2_training,
    "Serving from graphs": graph_serving,
}
