"""Tells when torch's distributed code is calling, in the few places where it offers no hook."""

import traceback

DTENSOR = "torch.distributed.tensor"
FSDP = "torch.distributed.fsdp"
STATE_DICT_API = "torch.distributed.checkpoint.state_dict"


def called_from(package: str, function: str | None = None) -> bool:
    return any(
        f"{frame.f_globals.get('__name__')}.".startswith(f"{package}.")
        and function in (None, frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(None)
    )
