"""What relight asks of the user's own `torch.compile`. Nothing here imports the compiler."""

import sys
from collections.abc import Callable
from typing import Any

from relight.compat import private

OWN_BACKEND = "relight_whole"
INDUCTOR, WHOLE = "inductor", "no graph break is allowed"

# Ends the graph at each call of a function, and keeps the compiler out of all that it calls.
outside: Callable[[Any], Any] = private.find("_disable_dynamo")
# None unless the compiler looks at the frames that begin on this thread.
watcher: Callable[[], object] = private.find("_C._dynamo.eval_frame.get_eval_frame_callback")


@private.run_while_compiling
def tracing_for() -> str:
    """The name of the backend, or `WHOLE`."""
    tracing: Any = sys.modules["torch._dynamo.symbolic_convert"]
    tracer = tracing.InstructionTranslator.current_tx()
    name = str(getattr(tracer.output.compiler_fn, "_compiler_name", ""))
    is_whole = tracer.one_graph or tracer.error_on_graph_break or tracer.export
    return WHOLE if is_whole and name != OWN_BACKEND else name
