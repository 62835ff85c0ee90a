"""The step with which accelerate applies its FSDP option. It refuses FSDP itself on a CPU."""

from types import SimpleNamespace

import accelerate.accelerator
from support import causal_model, held_bytes, tokens

model = causal_model()
plain, names = held_bytes(lambda: model(**tokens()).loss), list(model.state_dict())
plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, activation_checkpointing=True)
owner = SimpleNamespace(state=SimpleNamespace(fsdp_plugin=plugin))
model = accelerate.accelerator.fsdp2_apply_ac(owner, model)
assert list(dict(model.named_parameters())) == names
assert held_bytes(lambda: model(**tokens()).loss) < plain / 3
