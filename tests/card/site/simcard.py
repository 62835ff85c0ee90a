"""The simulated card, from Python: its clock and its counters."""

import ctypes
import os
import sys
import warnings

_driver = ctypes.PyDLL("libcuda.so.1")
_driver.simcard_moved.argtypes = ctypes.c_void_p, ctypes.c_double
_driver.simcard_access.argtypes = *[ctypes.c_void_p] * 3, ctypes.c_bool, ctypes.c_char_p
_TRITON = b"a Triton kernel"
_FIELDS = [
    "now",
    "waited",
    "products",
    "attention",
    "other",
    "transfers",
    "launches",
    "syncs",
    "mallocs",
    "pinned",
]
_libraries = []


def counters() -> dict[str, float]:
    """Seconds on the simulated clock, and counts. `now` is the host's time, waits included."""
    values = (ctypes.c_double * len(_FIELDS))()
    _driver.simcard_read(values)
    return dict(zip(_FIELDS, values, strict=True))


def clock() -> float:
    return counters()["now"]


def wrap_kernels(torch) -> None:
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ctypes.CDLL(os.path.join(os.environ["SIMCARD_BUILT"], "kernels.so")).simcard_wrap_kernels()
        if os.environ.get("SIMCARD_MODE") == "numbers":
            import simcard_numbers

            _libraries.append(simcard_numbers.register())


def enlarge_host(psutil) -> None:
    """Without numbers, pinned memory takes no room, so the host may be as large as a GPU's is."""
    if os.environ.get("SIMCARD_MODE") != "numbers":
        size = int(os.environ.get("SIMCARD_HOST_GIB", 256)) * 2**30
        roomy = psutil.virtual_memory()._replace(total=size, available=size, free=size)
        psutil.virtual_memory = lambda: roomy


def always_dequantize(bitsandbytes) -> None:
    """Its fused product for short batches has no price here."""
    bitsandbytes._gemm_4bit_custom_max_m = 0


def time_triton(driver) -> None:
    def note_names(self, source, metadata):
        begin(self, source, metadata)
        self.name, self.arg_names = metadata.name, source.fn.arg_names

    launcher = driver.CudaLauncher
    begin, launcher.__init__ = launcher.__init__, note_names
    launcher.__call__ = _timed(launcher.__call__, skipped=5)


def time_inductor(launcher) -> None:
    kernel = launcher.StaticallyLaunchedTritonKernel
    kernel.run = _timed(kernel.run, skipped=0)


def _timed(launch, skipped: int):
    """A Triton kernel takes as long as moving its tensors. Inductor's names show its writes."""

    def timed(self, x, y, z, stream, *arguments):
        if self.name.startswith("triton_tem_"):
            raise NotImplementedError("the simulated card has no price for Inductor's own products")
        launch(self, x, y, z, stream, *arguments)
        _driver.simcard_pause()
        torch, moved = sys.modules["torch"], 0
        with torch._C.DisableTorchFunction():
            for name, each in zip(self.arg_names, arguments[skipped:], strict=False):
                if isinstance(each, torch.Tensor):
                    size = min(each.nbytes, each.untyped_storage().nbytes())
                    moved += size * (2 if name.startswith("in_out_ptr") else 1)
                    if each.is_contiguous() or size == each.untyped_storage().nbytes():
                        writes = name.startswith(("out_ptr", "in_out_ptr"))
                        _driver.simcard_access(stream, each.data_ptr(), size, writes, _TRITON)
        _driver.simcard_moved(stream, moved)
        _driver.simcard_resume()

    return timed
