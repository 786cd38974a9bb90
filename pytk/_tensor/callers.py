"""Tells when torch's distributed code is calling, in the few places where it offers no hook."""

import traceback
from types import FrameType

DDP_START = "torch.distributed.utils", "_sync_params_and_buffers"
DTENSOR = "torch.distributed.tensor"
FSDP = "torch.distributed.fsdp"
STATE_DICT_API = "torch.distributed.checkpoint.state_dict"


def caller(package: str, function: str | None = None) -> FrameType | None:
    """The innermost frame of this package, or of this function in it."""
    for frame, _ in traceback.walk_stack(None):
        is_inside = f"{frame.f_globals.get('__name__')}.".startswith(f"{package}.")
        if is_inside and function in (None, frame.f_code.co_name):
            return frame
    return None


def called_from(package: str, function: str | None = None) -> bool:
    return caller(package, function) is not None
