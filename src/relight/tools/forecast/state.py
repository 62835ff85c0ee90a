"""What one device holds whatever the batch: weights, gradients, optimizer state and buffers."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from relight.tools.forecast.model import Skeleton
from relight.tools.forecast.question import Question

# Per weight: 4-bit has a float32 scale for every 64, and 8-bit one for every row.
_QUANTIZED_BYTES = {"4bit": 0.5 + 4 / 64, "8bit": 1.0}
_LEAST_FOR_8BIT_STATE, _8BIT_BLOCK = 4096, 256  # bitsandbytes' defaults
_ZERO_BUCKET, _ZERO_LIVE_WEIGHTS = 5 * 10**8, 10**9  # elements, by DeepSpeed's defaults
_ZERO = ("zero1", "zero2", "zero3")
SHARDS_WEIGHTS = ("zero3", "fsdp")


class ModelState(NamedTuple):
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    master_bytes: int  # float32 copies, by which an engine updates narrower weights
    engine_bytes: int  # its buckets, and the weights that it has gathered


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
    sizes = {each: each.nbytes for each in skeleton.model.parameters()}
    if question.quantize:  # `prepare_model_for_kbit_training` makes all the rest float32
        sizes = {each: 4 * each.numel() for each in sizes}
        for each in packed_weights(skeleton, question.quantize):
            sizes[each] = int(each.numel() * _QUANTIZED_BYTES[question.quantize])
    trained = [each for each in sizes if each.requires_grad]
    weights, gradients = sum(sizes.values()), sum(each.nbytes for each in trained)
    in_float32 = 4 * sum(each.numel() for each in trained)
    optimizer = sum(_optimizer_bytes(each, question) for each in trained)
    # DeepSpeed copies its part, but ZeRO-3 no float32 one. For FSDP, accelerate widens the weights.
    master = in_float32 if shard in _ZERO else 2 * (in_float32 - gradients) * (shard == "fsdp")
    master *= shard != "zero3" or in_float32 != gradients
    # With adapters, DPO's reference is the same model with those switched off.
    weights *= 2 if question.method == "dpo" and not question.lora else 1
    # Trainer has FSDP reduce them only on the last of the steps that it adds up.
    are_whole = shard not in ("zero2", *SHARDS_WEIGHTS) or (
        shard == "fsdp" and question.accumulates
    )
    return ModelState(
        weights // (ranks if shard in SHARDS_WEIGHTS else 1),
        gradients // (1 if are_whole else ranks),
        optimizer // (1 if shard == "ddp" else ranks),
        master // ranks,
        _engine_bytes(skeleton, question, sizes),
    )


def update_bytes(skeleton: Skeleton, question: Question) -> int:
    """What is taken for a moment between steps, when the activations are gone."""
    return max(_optimizer_scratch(skeleton, question), cache_bytes(skeleton, question))


def cache_bytes(skeleton: Skeleton, question: Question) -> int:
    """GRPO generates for all the steps that it adds up at once."""
    if question.method != "grpo":
        return 0
    config = skeleton.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rows = max(question.batch, (question.effective_batch or 0) // question.gpus)
    per_token: int = 2 * config.num_hidden_layers * heads * width * skeleton.dtype.itemsize
    return rows * question.tokens * per_token


def _optimizer_scratch(skeleton: Skeleton, question: Question) -> int:
    trained = [each for each in skeleton.model.parameters() if each.requires_grad]
    if question.shard in _ZERO:  # the gradients of its part, in float32
        return 4 * sum(each.numel() for each in trained) // question.gpus
    if question.optimizer == "adamw" and question.device == "cuda":  # foreach: all roots at once
        state = sum(_optimizer_bytes(each, question) for each in trained)
        return state // 2 // (question.gpus if question.shard == "fsdp" else 1)
    return (
        2 * 4 * max((x.numel() for x in trained), default=0) * (question.optimizer == "adafactor")
    )


def _optimizer_bytes(weight: Tensor, question: Question) -> int:
    count = weight.numel()
    itemsize = weight.itemsize if question.shard in (None, "ddp") else 4
    if question.optimizer in ("adamw", "adamw-fused"):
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
    itemsize = next((each.itemsize for each in sizes if each.requires_grad), 0)
    bucket = _ZERO_BUCKET * itemsize  # allocated whole, however few the gradients
    if shard == "zero3":
        live = min(total(sizes), _ZERO_LIVE_WEIGHTS * skeleton.dtype.itemsize)
        return bucket + largest + max(live, max(sizes.values()) + 2 * block)
    return bucket + largest + min(gradients, bucket) * (shard == "zero2")
