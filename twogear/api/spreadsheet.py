"""CSV that a spreadsheet shows as text, and never runs."""

import csv
import io
import re
from collections.abc import AsyncIterator, Iterable, Sequence
from datetime import UTC, datetime

from fastapi.responses import StreamingResponse

from twogear.engine.invisible import reveal

Rows = Iterable[Sequence[object]]

# Also after what some spreadsheets take for the end of a cell, quoted or not.
_FORMULA = re.compile(r"""^(?=[\t\n])|(^|[;\t\n])(?=[ "\u00a0\u202f\u3000]*[=+\-@＝＋－＠])""")


def cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat()
    if not isinstance(value, str):
        return value
    return _FORMULA.sub(r"\1'", reveal(value.replace("\r\n", "\n"), lambda each: f"[U+{ord(each):04X}]"))


def _lines(rows: Rows) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(cell, row) for row in rows)
    return text.getvalue()


def download(name: str, header: Sequence[str], batches: AsyncIterator[Rows]) -> StreamingResponse:
    async def chunks() -> AsyncIterator[str]:
        yield "\ufeff" + _lines([header])  # Without the mark, Excel does not read UTF-8.
        async for rows in batches:
            yield _lines(rows)

    return StreamingResponse(chunks(), media_type="text/csv", headers=attachment(name))


def attachment(name: str) -> dict[str, str]:
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    return {"Content-Disposition": f'attachment; filename="{plain}"'}
