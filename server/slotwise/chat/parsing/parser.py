"""The one streaming parser: text in; reasoning, text and calls out.

How the text is split into pieces never changes the result. Text that looks like markup but does
not parse is passed on as text.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from slotwise.chat.families.frames import Frame, Hole, Span, Tags, first_word, head_and_tail, words
from slotwise.chat.families.writer import write_calls
from slotwise.chat.parsing.arguments import checked_json, read_bare_calls, read_literal, read_tagged
from slotwise.chat.parsing.scanner import SPACE, Markers, Mismatch, Scanner, Wait
from slotwise.chat.spec import Region, ReplySpec
from slotwise.core.events import CallArguments, CallEnd, CallStart, Delta, Reasoning, Text

_QUOTING = tuple(" `'\"(")  # a marker after one of these is probably being talked about


class Echo(Struct, frozen=True):
    """Reasoning as the model wrote it, for clients that want it in the text. Not the answer."""

    text: str


Parsed = Delta | Echo


class Place(NamedTuple):
    region: Region
    offset: int  # where in the text the region began


class _Prose:
    """Holds back trailing whitespace, which belongs to the markup if markup follows."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def add(self, text: str) -> str:
        if not (body := text.rstrip()):
            self._held.append(text)
            return ""
        ready = "".join(self._held) + body
        self._held = [text[len(body) :]]
        return ready

    def release(self) -> str:
        held, self._held = "".join(self._held), []
        return held


class Parser:
    def __init__(
        self,
        spec: ReplySpec,
        exact: Collection[str] = (),
        fits: Callable[[str], bool] | None = None,
    ) -> None:
        """`fits` judges calls that no grammar has seen, written as the format has them."""
        assert spec.format
        self._spec = spec
        self._fits = fits
        self._format = spec.format
        self._frames = spec.format.calls.leading if spec.tools else ()
        # Where an answer has a header, so has a call, and none starts in the middle of a text.
        self._openers = [] if spec.format.resume else [first_word(f) for f in self._frames]
        self._scan = Scanner(exact)
        self._prose = _Prose()
        self._last = spec.preceding  # the answer's latest character
        self._out: list[Parsed] = []
        self.place = Place(spec.start, 0)
        self._trim = spec.trim
        self._may_think = spec.thinks
        self._answered = spec.start is Region.ANSWER
        self._cut = False
        self.calls_started = 0
        self.calls_ended = 0
        self._trial: _Trial | None = None
        self._reading = self._reply()

    def feed(self, text: str, *, special: bool = False) -> list[Parsed]:
        """`special` says that the text is one special token."""
        self._scan.feed(text, special=special)
        next(self._reading, None)
        out, self._out = self._out, []
        return out

    def finish(self, *, cut: bool = False) -> list[Parsed]:
        """Give up what is held back. Of a reply that was cut off, no call is completed."""
        in_header = self._scan.in_markup and (cut or bool(self._format.resume))
        if in_header or (cut and self.place.region is Region.CALLS):
            return []
        if cut and self._trial:
            self._trial.failed = True
        self._scan.ended, self._cut = True, cut
        return self.feed("")

    @property
    def recent(self) -> str:
        """The text of the region that the latest piece began."""
        return self._scan.since(self.place.offset)

    @property
    def undecided(self) -> str:
        """The end of the text so far, if it may be half a marker."""
        return self._scan.unread

    @property
    def tried_calls(self) -> str:
        """The end of open reasoning, if it would count as calls were the turn to end here."""
        trial = self._trial
        return "".join(trial.texts) + self.undecided if trial and not trial.failed else ""

    def _reply(self) -> Wait[None]:
        region = self._spec.start
        if region is Region.REASONING:
            self._echo(self._spec.opened_with)
            yield from self._reasoning()
        elif region is Region.ANSWER:
            yield from self._answer()
        while (yield from self._scan.peek()):
            yield from self._lead()
        if not self.calls_started:
            self._emit(Text, self._prose.release())

    def _enter(self, region: Region, offset: int | None = None) -> None:
        self.place = Place(region, self._scan.offset if offset is None else offset)

    def _lead(self) -> Wait[None]:
        """Read whichever region comes next."""
        scan, format = self._scan, self._format
        start = scan.pinned = scan.offset
        if (yield from self._calls(start)):
            return
        if self._may_think and (yield from self._any(format.reasoning)):
            self._echo(scan.since(start)[: scan.offset - start])
            scan.pinned = None
            yield from self._reasoning()
        elif (yield from self._any(Span(format.resume, variants=self._fillers()))):
            scan.pinned = None
            self._trim = True
        elif (yield from self._any(format.text)):
            scan.pinned = None
            if format.text.open.endswith("\n") and (yield from scan.peek()) == "\n":
                scan.take(1)
            yield from self._answer()
        else:
            space = yield from scan.run(SPACE)
            blank = space.rfind("\n") + 1 if self._trim else 0
            self._echo(space[:blank] if not self._answered else "")
            scan.seek(start + blank)
            scan.pinned = None
            yield from self._answer(start)

    def _fillers(self) -> tuple[Frame, ...]:
        """Markup that says nothing here, such as the end of a region that has no text."""
        format = self._format
        empty = (format.reasoning.close if self._may_think else "", format.text.close)
        return (*format.fillers, *((closer,) for closer in empty if closer))

    def _any(self, span: Span) -> Wait[bool]:
        """Read the opening of a span, if that comes next."""
        for frame in ((span.open,), *span.variants) if span.open else span.variants:
            if (yield from self._scan.attempt(self._scan.read(frame))):
                return True
        return False

    def _reasoning(self) -> Wait[None]:
        scan, closer = self._scan, self._format.reasoning.close
        markers = Markers((closer, *self._openers))
        prose, begun = _Prose(), self._last != "\n"
        self._enter(Region.REASONING)
        while True:
            text, marker = yield from scan.until(markers)
            over = marker == closer or not (text or marker)
            if self._openers:
                text = self._sift(text, "" if over else scan.take(len(marker)), over, marker)
            self._echo(text)
            text = text if begun else text.lstrip()
            begun = begun or bool(text)
            self._emit(Reasoning, prose.add(text))
            if over:
                break
        self._echo(scan.take(len(marker)))
        self._trim, self._last = True, "\n"
        self._may_think &= not self._spec.verbatim
        self._enter(Region.LEAD)

    def _sift(self, text: str, opener: str, over: bool, closer: str) -> str:
        """Hold back what may be calls inside reasoning, and return what is surely reasoning.

        They are calls if the turn ends right after them, with the reasoning still open.
        """
        if trial := self._trial:
            trial.feed(text + opener)
            if over and not closer and (calls := trial.finish()):
                self._out += calls
                self.calls_started = self.calls_ended = trial.parser.calls_ended
                return ""
            if not (over or trial.failed):
                return ""
            text, self._trial = "".join(trial.texts).removesuffix(opener), None
        if opener:
            self._trial = _Trial(self._spec)
            self._trial.feed(opener)
        return text

    def _answer(self, offset: int | None = None) -> Wait[None]:
        scan, closer = self._scan, self._format.text.close
        markers = Markers(() if self._spec.verbatim else (closer, *self._openers))
        self._enter(Region.ANSWER, offset)
        may_be_calls = self._frames and not self._answered and not self.calls_started
        self._answered = True
        if may_be_calls and not self._spec.constrained and (yield from self._bare_calls()):
            return
        self._may_think &= bool(self._format.resume)
        while True:
            text, marker = yield from scan.until(markers)
            self._say(text)
            if marker and marker != closer:
                if (yield from self._calls(scan.offset)):
                    return
                self._say(scan.take(1))
            elif marker or not text:
                scan.take(len(marker))
                self._last = "\n"
                self._enter(Region.LEAD)
                return

    def _bare_calls(self) -> Wait[bool]:
        """Read the rest of the reply, if it is nothing but calls that lack their markup."""
        scan, start = self._scan, self._scan.offset
        if not (found := (yield from scan.attempt(read_bare_calls(scan, self._spec.tools)))):
            return False
        calls = found[0]
        if self._cut or (self._fits and not self._fits(write_calls(self._format.calls, calls))):
            scan.seek(start)
            return False
        for index, call in enumerate(calls):
            self._out += CallStart(index, call.name), CallArguments(index, call.arguments)
            self._out.append(CallEnd(index))
        self.calls_started = self.calls_ended = len(calls)
        return True

    def _say(self, text: str) -> None:
        if text:
            self._last = text[-1]
            self._emit(Text, self._prose.add(text) if self._frames else text)

    def _calls(self, start: int) -> Wait[bool]:
        """Read a group of calls, if that is what comes next."""
        scan, calls, place = self._scan, self._format.calls, self.place
        for frame in self._frames:
            if found := (yield from scan.attempt(self._head(frame, start))):
                break
            self.place = place
        else:
            return False
        if self.place is place:
            self._enter(Region.CALLS, start)
        scan.pinned = None
        self._trim = True
        self._may_think &= bool(self._format.resume)
        while found and (yield from self._call(found[0], frame)) and calls.between is not None:
            frame = (calls.between, *calls.frames[0])
            found = yield from scan.attempt(self._head(frame, None))
        yield from scan.attempt(scan.expect(calls.after))
        self._last = "\n"
        self._enter(Region.LEAD)
        return True

    def _head(self, frame: Frame, start: int | None) -> Wait[str]:
        """Read a call up to its arguments, and return its name."""
        scan, calls, head = self._scan, self._format.calls, head_and_tail(frame)[0]
        name = ""
        if Hole.SURE in head:
            at = head.index(Hole.SURE)
            name = yield from scan.read(head[:at], self._spec.tools)
            if start is not None and self._last not in _QUOTING:
                self._enter(Region.CALLS, start)
            head = head[at:]
        elif start is not None and self._last != "\n":
            raise Mismatch
        others = self._spec.other_tools and not name and self.place.region is Region.CALLS
        name = (yield from scan.read(head, self._spec.tools, others=others)) or name
        syntax = calls.syntax
        yield from scan.run(SPACE)
        bracket = "(" if syntax == "python" else "{"
        starts = (syntax.open, calls.end) if isinstance(syntax, Tags) else (bracket,)
        if not (yield from scan.ahead(starts)):
            raise Mismatch
        return name

    def _call(self, name: str, frame: Frame) -> Wait[bool]:
        """Read the rest of a call, and say whether it was whole."""
        scan, syntax, tail = self._scan, self._format.calls.syntax, head_and_tail(frame)[1]
        index = self.calls_started
        self.calls_started += 1
        self._out.append(CallStart(index, name))

        texts: list[str] = []

        def emit(text: str) -> None:
            if text:
                texts.append(text)
                self._out.append(CallArguments(index, text))

        try:
            if isinstance(syntax, Tags):
                end, types = self._format.calls.end, self._spec.tools.get(name, {})
                yield from read_tagged(scan, syntax, end, types, emit)
            else:
                yield from read_literal(scan, emit)
            checked_json(texts)
        except Mismatch:
            return False
        self._out.append(CallEnd(index))
        self.calls_ended += 1
        for part in tail:  # the call stands even if a closing marker is missing
            for each in [word for word, _ in words(part)] if isinstance(part, str) else [part]:
                yield from scan.attempt(scan.read((each,)))
        return True

    def _echo(self, text: str) -> None:
        if text and self._spec.reasoning_format != "deepseek":
            self._out.append(Echo(text))

    def _emit(self, kind: type[Text | Reasoning], text: str) -> None:
        if text and (kind is Text or self._spec.reasoning_format != "none"):
            self._out.append(kind(text))


class _Trial:
    """A stretch of reasoning, read on the side as if it were an answer made of calls."""

    def __init__(self, spec: ReplySpec) -> None:
        as_answer = replace(spec, start=Region.LEAD, reasoning_format="deepseek", preceding="\n")
        self.parser = Parser(as_answer)
        self.texts: list[str] = []
        self.failed = False
        self._pieces: list[Parsed] = []

    def feed(self, text: str) -> None:
        self.texts.append(text)
        self._keep(self.parser.feed(text))

    def finish(self) -> list[Parsed]:
        """The calls, if the stretch was nothing but whole calls."""
        self._keep(self.parser.finish())
        whole = self.parser.calls_started == self.parser.calls_ended
        return self._pieces if whole and not self.failed else []

    def _keep(self, pieces: list[Parsed]) -> None:
        self._pieces += pieces
        self.failed |= any(isinstance(piece, Text | Reasoning) for piece in pieces)
