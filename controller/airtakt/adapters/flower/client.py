"""The client side: reports the device name, applies the codecs and measures the training time."""

from collections.abc import Iterable
from time import monotonic
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from airtakt.adapters.flower.delta_payload import (
    DELTA_KEY,
    extract_tensors,
    find_message,
    insert_tensors,
    replace_arrays,
    supports_delta,
    wrap_message,
)
from airtakt.adapters.flower.payload import (
    HANDSHAKE_TYPE,
    RECORD_KEY,
    get_instructions,
    pack_content,
    unpack_content,
)
from airtakt.core.codec import BIT_WIDTHS, check_bit_width
from airtakt.core.codec.uploads import encode_upload
from airtakt.core.codec.versions import decode_download, encode_download
from airtakt.core.errors import InputError


class PlannedClientApp(ClientApp):
    """Drop-in replacement for `ClientApp`. Handlers and mods receive decoded arrays.

    The device name is the SuperNode's `--node-config 'name="..."'`.
    """

    def __init__(
        self,
        *,
        mods: list[Mod] | None = None,
        bit_widths: Iterable[int] | None = None,
        delta: bool | None = None,
    ) -> None:
        """`bit_widths` lists the supported widths besides 32, by default 1 to 16.

        `delta` enables the delta codec, by default unless `bit_widths` restricts the widths. With
        `bit_widths=()`, arrays are not encoded. Raises `InputError` for an unsupported width.
        """
        super().__init__(mods=mods)
        self._bit_widths = list(BIT_WIDTHS if bit_widths is None else bit_widths)
        self._supports_delta = bit_widths is None if delta is None else delta
        for bits in self._bit_widths:
            check_bit_width(bits)

    def __call__(self, message: Message, context: Context) -> Message:
        if message.metadata.message_type == HANDSHAKE_TYPE:
            name = str(context.node_config.get("name", ""))
            record = ConfigRecord(
                {"name": name, "bit-widths": self._bit_widths, "delta": self._supports_delta}
            )
            return Message(RecordDict({RECORD_KEY: record}), reply_to=message)
        if RECORD_KEY not in message.content:
            return super().__call__(message, context)
        if (data := find_message(message.content)) is not None:
            return self._handle_delta(data, message, context)

        upload_bits = cast(int | None, get_instructions(message.content).get("upload-bits"))
        model = unpack_content(message.content)
        # Plain arrays pass through `unpack_content`, so this copies the records, which the app may mutate.
        message.content = unpack_content(model)
        reply = self._call_app(message, context)
        if reply.has_content() and upload_bits:
            reply.content = pack_content(reply.content, upload_bits, np.random.default_rng(), model)
        return reply

    def _handle_delta(self, data: bytes, message: Message, context: Context) -> Message:
        """Each message runs in a new process, so the held version is kept in `context.state`."""
        stored = find_message(context.state)
        context.state.pop(DELTA_KEY, None)
        try:
            version = decode_download(data, decode_download(stored) if stored else None)
        except InputError as error:
            return Message(
                RecordDict({RECORD_KEY: ConfigRecord({"download-error": str(error)})}), reply_to=message
            )
        noise = cast(float, get_instructions(message.content)["upload-noise"])
        message.content = insert_tensors(message.content, version.dequantize_tensors())
        del message.content[RECORD_KEY]
        sent_keys = list(message.content.array_records)
        reply = self._call_app(message, context)
        context.state[DELTA_KEY] = wrap_message(encode_download(version))
        if reply.has_content():
            get_instructions(reply.content)["held-digest"] = version.digest
            if noise and supports_delta(reply.content):
                trained = extract_tensors(reply.content, sent_keys)
                upload = encode_upload(trained, version, noise, np.random.default_rng())
                reply.content = replace_arrays(reply.content, upload)
        return reply

    def _call_app(self, message: Message, context: Context) -> Message:
        started_s = monotonic()
        reply = super().__call__(message, context)
        if reply.has_content():
            reply.content[RECORD_KEY] = ConfigRecord({"compute-s": monotonic() - started_s})
        return reply
