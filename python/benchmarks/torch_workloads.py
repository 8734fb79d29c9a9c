"""Real models with random weights. Each workload is a function from a seed to its outputs."""

import random
from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers

Workload = Callable[[int], list[torch.Tensor]]


def tokens(vocabulary: int, *shape: int) -> torch.Tensor:
    return torch.randint(vocabulary, shape, device="cuda")


def trainer(model: torch.nn.Module) -> Callable[[Callable[[], torch.Tensor]], torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step(forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        try:
            with torch.autocast("cuda", torch.bfloat16):
                loss = forward()
            loss.backward()
            optimizer.step()
            return loss.detach()
        finally:
            optimizer.zero_grad()

    return step


def gpt2() -> Any:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    model.loss_type = "ForCausalLM"
    return model


def llama() -> Any:
    """A model of 1.1B parameters."""
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=22,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def gpt2_trainer() -> Callable[[int, int], torch.Tensor]:
    """One step of GPT-2 (124M) on a batch of a given size and length."""
    model = gpt2()
    train = trainer(model)

    def step(batch: int, length: int) -> torch.Tensor:
        ids = tokens(model.config.vocab_size, batch, length)
        return train(lambda: model(ids, labels=ids).loss)

    return step


def gpt2_training() -> Workload:
    """Four steps on batches of 8, each of a new length from 256 to 1,024."""
    step = gpt2_trainer()

    def run(seed: int) -> list[torch.Tensor]:
        lengths = random.Random(seed)
        return [step(8, lengths.randint(256, 1024)) for _ in range(4)]

    return run


def llama_generation() -> Workload:
    """16 new tokens from a 1.1B model, for 16 prompts of a new length from 128 to 1,024."""
    model = llama().eval()

    def run(seed: int) -> list[torch.Tensor]:
        ids = tokens(model.config.vocab_size, 16, random.Random(seed).randint(128, 1024))
        options = {"max_new_tokens": 16, "do_sample": False, "eos_token_id": None}
        return [model.generate(ids, attention_mask=torch.ones_like(ids), **options)]

    return run


def resnet_training() -> Workload:
    """Three steps of ResNet-50 on batches of 192."""
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    train = trainer(model)

    def forward() -> torch.Tensor:
        images = torch.randn(192, 224, 224, 3, device="cuda").permute(0, 3, 1, 2)
        return torch.nn.functional.cross_entropy(model(images), tokens(1000, 192))

    return lambda _: [train(forward) for _ in range(3)]


def bert_serving(in_flight: int | None = None, one_stream: bool = False) -> Workload:
    """32 requests to BERT-base round four streams: 1 to 128 sequences of 32 to 512 tokens.

    The host runs ahead freely, unless it waits for answers to keep at most `in_flight` open.
    """
    model = transformers.BertModel(transformers.BertConfig()).to(torch.bfloat16).eval()
    streams = [torch.cuda.current_stream() if one_stream else torch.cuda.Stream() for _ in range(4)]

    @torch.inference_mode()
    def run(seed: int) -> list[torch.Tensor]:
        shapes, answers = random.Random(seed), []
        for number, stream in enumerate(streams * 8):
            if in_flight:
                streams[(number - in_flight) % len(streams)].synchronize()
            with torch.cuda.stream(stream):
                ids = tokens(30000, shapes.randint(1, 128), shapes.randint(32, 512))
                answers.append(model(ids).pooler_output)
        return answers

    return run


WORKLOADS = {
    "GPT-2 training": gpt2_training,
    "Llama generation": llama_generation,
    "ResNet-50 training": resnet_training,
    "BERT serving": bert_serving,
    "BERT serving, four in flight": lambda: bert_serving(in_flight=4),
    "BERT serving, one in flight": lambda: bert_serving(in_flight=1),
}
