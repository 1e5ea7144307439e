"""A request's preprocessed images. Only tensors that came inside the request are read: no file, and no URL."""

from typing import Any

from smg_grpc_proto.generated import common_pb2

from tailrace.ipc.generation import Array, Prompt
from tailrace.ipc.token_ids import pack
from tailrace.workers.images.preprocessed import Preprocessed
from tailrace.workers.images.reader import image_reader
from tailrace.workers.job import Context


def read_images(request: Any, token_ids: list[int], context: Context) -> Prompt:
    if request.media_refs.items:
        raise ValueError("media_refs are not fetched: send preprocessed tensors in mm_inputs")
    inputs = request.mm_inputs
    if request.extra_mm_inputs or inputs.modality not in (common_pb2.MODALITY_UNSPECIFIED, common_pb2.IMAGE):
        raise ValueError("images are the only media that this engine takes")
    if not inputs.ListFields():
        return Prompt(pack(token_ids))
    reader = image_reader(context.model.folder, context.settings)
    tensors = dict(inputs.model_specific_tensors)
    if inputs.HasField("pixel_values"):
        tensors[inputs.encoder_input_key or "pixel_values"] = inputs.pixel_values
    preprocessed = Preprocessed(
        tensors={name: _array(name, tensor) for name, tensor in tensors.items()},
        placeholders=[(placeholder.offset, placeholder.length) for placeholder in inputs.mm_placeholders],
        im_token_id=inputs.im_token_id if inputs.HasField("im_token_id") else None,
        batched_keys=list(inputs.batched_keys),
        flat_keys=dict(inputs.flat_keys),
    )
    return reader.from_tensors(token_ids, preprocessed)


def _array(name: str, tensor: Any) -> Array:
    if (payload := tensor.WhichOneof("payload")) not in ("inline", None):
        raise ValueError(f"the tensor {name} must be inline, not {payload}")
    return Array(tensor.dtype, list(tensor.shape), tensor.inline)
