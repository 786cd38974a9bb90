"""Chooses the format in which a model is saved."""

from collections.abc import Iterable

from pytk._formats import Format
from pytk._formats.reordered import Reordered
from pytk._models.checkpoint.methods.base import SavedStack, Writer
from pytk._models.checkpoint.methods.compressed_tensors_writer import CompressedTensorsWriter, has_zero_points
from pytk._models.checkpoint.methods.deepseek import DeepSeekWriter
from pytk._models.checkpoint.methods.gpt_oss import GptOssWriter
from pytk._models.checkpoint.methods.gptq import AwqWriter, GptqWriter


def writer_for(layers: Iterable[Format], experts: Iterable[list[SavedStack]], is_gpt_oss: bool) -> Writer:
    """compressed-tensors, unless only another format holds the experts, or else the layers' order."""
    reordered = [format for format in layers if isinstance(format, Reordered)]
    for stacks in experts:
        stores = [stack.store for stack in stacks]
        writers: list[Writer] = [DeepSeekWriter(), *[GptOssWriter()] * is_gpt_oss]
        if any(map(has_zero_points, stores)):
            widest = max((store.format for store in stores), key=lambda format: format.scale_block[1])
            writers += [GptqWriter(widest)] if reordered else [AwqWriter(widest), GptqWriter(widest)]
        for writer in writers:
            if writer.layout_for_experts(stacks):
                return writer
    return GptqWriter(reordered[0]) if reordered else CompressedTensorsWriter()
