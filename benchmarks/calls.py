"""How long reading a streamed tool call takes, by its length. It arrives four letters at a time."""

from baton.requests.replies import forms
from baton.requests.replies.forms import Thinking
from baton.requests.replies.parser import ReplyFormat, ReplyParser
from baton.requests.replies.scanner import Ending
from benchmarks.common import seconds

FUNCTIONS = {"write": {"properties": {"text": {"type": "string"}}}}
LINE = 'print("a line of a file", [1, 2])\n'


def read_s(form: forms.CallForm, num_letters: int) -> float:
    text = form.spell([("write", {"text": LINE * (num_letters // len(LINE))})])
    thoughts = forms.ANALYSIS if form == forms.HARMONY else forms.THINK
    reader = ReplyParser(ReplyFormat(Thinking.MAY_START, form, FUNCTIONS, streams_calls=True, thoughts=thoughts))

    def read() -> None:
        for start in range(0, len(text), 4):
            reader.add(text[start : start + 4], Ending.TURN if start + 4 >= len(text) else None)
            reader.calls.take_parts()

    return seconds(read)


if __name__ == "__main__":
    for name in ("QWEN", "QWEN_XML", "GLM", "DEEPSEEK", "HARMONY"):
        times = (f"{size} kB in {1e3 * read_s(getattr(forms, name), 1000 * size):.0f} ms" for size in (10, 100, 1000))
        print(f"{name}: {', '.join(times)}")
