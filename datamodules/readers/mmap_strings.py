"""Memory-mapped string columns, so that a log's size is not bounded by memory."""

import mmap
from tempfile import TemporaryFile, gettempdir

import numpy as np
import pyarrow as pa

BLOCK_ROWS = 2**20  # rows processed at a time


class MmapStringArrayBuilder:
    """Concatenates string arrays into one that is memory-mapped from anonymous temporary files."""

    def __init__(self) -> None:
        self._offsets = TemporaryFile()  # noqa: SIM115
        self._data = TemporaryFile()  # noqa: SIM115
        self._valid = [np.empty(0, bool)]
        self._write_buffers(np.zeros(1, np.int64), b"")

    def append(self, texts: pa.Array) -> None:
        """Append `texts`, an array of type `large_string`."""
        if not len(texts):
            return
        _, offset_buffer, data = texts.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1, 8 * texts.offset)
        content = data[offsets[0] : offsets[-1]] if data else b""
        self._write_buffers(offsets[1:] - offsets[0] + self._data.tell(), content)
        self._valid.append(np.asarray(texts.is_valid()))

    def finish(self) -> pa.Array:
        """Close the temporary files, and return the array that maps them."""
        valid = np.concatenate(self._valid)
        with self._offsets, self._data:
            offsets, data = (
                pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b"")
                for file in (self._offsets, self._data)
            )
        bitmap = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
        return pa.LargeStringArray.from_buffers(len(valid), offsets, data, bitmap)

    def _write_buffers(self, offsets: np.ndarray, data: pa.Buffer | bytes) -> None:
        try:
            for file, content in ((self._offsets, offsets.data), (self._data, data)):
                file.write(content)
                file.flush()
        except OSError as error:
            advice = "Is the disk full? Set TMPDIR to use another directory."
            raise OSError(f"Cannot write temporary files in {gettempdir()}: {error}. {advice}") from error


def to_contiguous_array(column: pa.ChunkedArray) -> pa.Array:
    """`column` as one array. `combine_chunks` would copy even a single chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
