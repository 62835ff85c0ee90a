"""What one device holds whatever the batch: weights, gradients, optimizer state and buffers."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from relight.tools.forecast.model import Skeleton
from relight.tools.forecast.question import Question

# Per weight: 4-bit has a float32 scale for every 64, and 8-bit one for every row.
_QUANTIZED_BYTES = {"4bit": 0.5 + 4 / 64, "8bit": 1.0}
_LEAST_FOR_8BIT_STATE, _8BIT_BLOCK = 4096, 256  # bitsandbytes' defaults
_ZERO = ("zero1", "zero2", "zero3")
_SHARDS_WEIGHTS = ("zero3", "fsdp")


class ModelState(NamedTuple):
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    master_bytes: int  # float32 copies, by which an engine updates narrower weights
    engine_bytes: int  # its buckets, and the weights that it has gathered


def shards_weights(question: Question) -> bool:
    return question.shard in _SHARDS_WEIGHTS


def packed_weights(skeleton: Skeleton, quantize: str | None) -> list[Tensor]:
    """bitsandbytes replaces linear layers, and no other holder of weights."""
    matrices: list[Any] = [
        module.weight
        for block in skeleton.blocks
        for module in block.modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
    ]
    return [each for each in matrices if quantize and not each.requires_grad]


def fused_expert_bytes(skeleton: Skeleton) -> int:
    """Of experts that are stacked in one tensor, which is no linear layer."""
    stacked = (
        weight
        for block in skeleton.blocks
        for name, weight in block.named_parameters()
        if weight.dim() == 3 and "expert" in name
    )
    return sum(each.nbytes for each in stacked)


def state_of(skeleton: Skeleton, question: Question) -> ModelState:
    shard, ranks = question.shard, question.gpus
    packed = set(packed_weights(skeleton, question.quantize))
    per_weight = _QUANTIZED_BYTES.get(question.quantize or "", 0)
    sizes = {
        each: int(each.numel() * per_weight) if each in packed else each.nbytes
        for each in skeleton.model.parameters()
    }
    trained = [each for each in sizes if each.requires_grad]
    weights, gradients = sum(sizes.values()), sum(each.nbytes for each in trained)
    in_float32 = 4 * sum(each.numel() for each in trained)
    optimizer = sum(_optimizer_bytes(each, question) for each in trained)
    # DeepSpeed copies its part, but ZeRO-3 no float32 one. For FSDP, accelerate widens the weights.
    master = in_float32 if shard in _ZERO else 2 * (in_float32 - gradients) * (shard == "fsdp")
    master *= shard != "zero3" or in_float32 != gradients
    return ModelState(
        weights // (ranks if shard in _SHARDS_WEIGHTS else 1),
        gradients // (ranks if shard in ("zero2", *_SHARDS_WEIGHTS) else 1),
        optimizer // (1 if shard == "ddp" else ranks),
        master // ranks,
        _engine_bytes(skeleton, question, sizes),
    )


def update_bytes(skeleton: Skeleton, question: Question) -> int:
    """What the optimizer's step takes for a moment, when the activations are gone."""
    trained = [each.numel() for each in skeleton.model.parameters() if each.requires_grad]
    if question.shard in _ZERO:  # the gradients of its part, in float32
        return 4 * sum(trained) // question.gpus
    return 2 * 4 * max(trained, default=0) * (question.optimizer == "adafactor")


def _optimizer_bytes(weight: Tensor, question: Question) -> int:
    count = weight.numel()
    itemsize = weight.itemsize if question.shard in (None, "ddp") else 4
    if question.optimizer == "adamw":
        return 2 * count * itemsize
    if question.optimizer == "adamw-8bit":
        is_packed = count >= _LEAST_FOR_8BIT_STATE
        return 2 * (count + 4 * -(-count // _8BIT_BLOCK) if is_packed else 4 * count)
    if question.optimizer == "adafactor":
        if weight.dim() < 2 or question.shard in _ZERO:  # DeepSpeed flattens the weights
            return 4 * count
        return 4 * (count // weight.shape[-1] + count // weight.shape[-2])
    return 0


def _engine_bytes(skeleton: Skeleton, question: Question, sizes: dict[Any, int]) -> int:
    def total(weights: Any, only_trained: bool = False) -> int:
        return sum(sizes[each] for each in weights if each.requires_grad or not only_trained)

    shard, gradients = question.shard, total(sizes, only_trained=True)
    if shard in (None, "ddp"):
        return gradients * (shard == "ddp")  # DDP's buckets are a second copy
    blocks = [list(block.parameters()) for block in skeleton.blocks]
    outside = sizes.keys() - {each for block in blocks for each in block}
    block, block_gradients = (max(total(each, x) for each in blocks) for x in (False, True))
    if shard == "fsdp":
        # The root stays gathered. So are a block and the next, which arrives in a buffer.
        in_blocks = total(outside, True) + 3 * block + 2 * block_gradients
        return total(outside) + max(in_blocks, total(outside), 2 * total(outside, True))
    largest = max(total([each], True) for each in sizes)
    if shard == "zero3":
        return max(sizes.values()) + largest + 2 * block + block_gradients
    return largest + block_gradients
