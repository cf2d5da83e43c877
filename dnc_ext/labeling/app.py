"""What the page can ask for: its files, pictures, views, and edits of the labels."""

import io
import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from dnc_ext.data.decode.rendering import on_white
from dnc_ext.data.pictures import picture_of
from dnc_ext.errors import DncError, InputError, first_line
from dnc_ext.labeling import views
from dnc_ext.labeling.marks import Mark
from dnc_ext.labeling.session import Session

SIDES = {"small": 384, "large": 2048}  # the most that a picture has
LOSSLESS_PIXELS = 256 * 256  # a small image is shown enlarged, and JPEG's blocks would be too
MOST_TILES = 200

Value = TypeVar("Value")
Json = dict[str, Any]


class Page:
    """Its `app` shows the progress that it is told of, until it is given a `session`."""

    def __init__(self) -> None:
        self.session: Session | None = None
        self.preparing("Starting", 0, 0)
        files = StaticFiles(packages=[("dnc_ext.labeling", "static")], html=True)
        routes = [
            Route("/session", self._summary),
            Route("/pictures/{row:int}/{size}", self._picture),
            Route("/estimate", self._answering(_estimate)),
            *(
                Route(f"/{path}", self._answering(answer), methods=["POST"])
                for path, answer in POSTED.items()
            ),
            Mount("/", files),
        ]
        handlers: dict[Any, Any] = {DncError: _refusal, Exception: _failure}
        self.app = Starlette(routes=routes, exception_handlers=handlers)

    def preparing(self, title: str, done: int, total: int) -> None:
        self._progress = {"title": title, "done": done, "total": total}

    def _ready(self) -> Session:
        if not self.session:
            raise HTTPException(503, "the images are still being prepared")
        return self.session

    def _summary(self, request: Request) -> Response:
        if not (session := self.session):
            return _json({"preparing": self._progress})
        return _json(session.summary(session.ledger.current()))

    def _picture(self, request: Request) -> Response:
        """By its row, so no request can name a file. It is drawn anew, without its metadata."""
        images, row = self._ready().pile.images, request.path_params["row"]
        if row >= len(images) or not (side := SIDES.get(request.path_params["size"])):
            raise HTTPException(404)
        as_stored = not (images.reading.bands or images.reading.range or images.reading.frames)
        picture, file = on_white(picture_of(images, row, side, as_stored)[0]), io.BytesIO()
        kind = "png" if picture.width * picture.height <= LOSSLESS_PIXELS else "jpeg"
        picture.save(file, kind, quality=92, subsampling=0, compress_level=1)
        headers = {"Cache-Control": "private, max-age=3600"}
        return Response(file.getvalue(), headers=headers, media_type=f"image/{kind}")

    def _answering(
        self, answer: Callable[[Session, Json], Json]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            try:
                body = _typed(json.loads(await request.body() or "{}"), dict)
            except ValueError as error:
                raise HTTPException(400, "the request is not a JSON object") from error
            return _json(await run_in_threadpool(answer, self._ready(), body))

        return endpoint


def _estimate(session: Session, body: Json) -> Json:
    return session.estimate(session.ledger.current())


def _view(session: Session, body: Json) -> Json:
    name, of, count = body.get("view"), body.get("of"), _typed(body.get("count"), int)
    if _typed(name, str) not in views.VIEWS or not 0 < count <= MOST_TILES:
        raise InputError("there is no such view")
    shown, seen = ([_row(session, row) for row in _typed(body.get(k), list)] for k in ROW_LISTS)
    of = _row(session, of) if name == "similar" else of and _typed(of, str)
    marks = session.ledger.current()
    found = views.view(session, marks, views.Asked(str(name), of, shown, seen, count))
    return found | {"session": session.summary(marks)}


def _mark(session: Session, body: Json) -> Json:
    marks = {}
    for each in _typed(body.get("marks"), list):
        name, given = session.names[_row(session, _typed(each, dict).get("row"))], each.get("label")
        classes = None if given is None else {_typed(own, str) for own in _typed(given, list)}
        label = None if classes is None else tuple(sorted(classes))
        marks[name] = Mark(label, bool(body.get("test")), bool(each.get("skipped")))
    added = body.get("added")
    return _changed(session, session.ledger.mark(marks, added and _typed(added, str)))


def _rename(session: Session, body: Json) -> Json:
    name, to = _typed(body.get("name"), str), body.get("to")
    if to is None:
        return _changed(session, session.ledger.remove(name))
    return _changed(session, session.ledger.rename(name, _typed(to, str)))


def _undo(session: Session, body: Json) -> Json:
    return _changed(session, session.ledger.undo(_typed(body.get("change"), int)))


def _changed(session: Session, change: int) -> Json:
    return {"change": change, "session": session.summary(session.ledger.current())}


ROW_LISTS = "shown", "seen"
POSTED = {"view": _view, "mark": _mark, "rename": _rename, "undo": _undo}


def _typed(value: object, kind: type[Value]) -> Value:
    if not isinstance(value, kind):
        raise InputError(f"the request has {value!a:.40} in place of a {kind.__name__}")
    return value


def _row(session: Session, value: object) -> int:
    if not 0 <= (row := _typed(value, int)) < len(session.names):
        raise InputError(f"there is no image {row}")
    return row


def _json(content: Json) -> Response:
    return JSONResponse(content, headers={"Cache-Control": "no-store"})


def _refusal(request: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error).encode(errors="backslashreplace"), 409)


def _failure(request: Request, error: Exception) -> Response:
    """The sitting goes on, so both the page and the terminal must say what went wrong."""
    logging.getLogger(__name__).error(text := f"{type(error).__name__}: {first_line(error)}")
    return PlainTextResponse(text.encode(errors="backslashreplace"), 500)
