"""All that there is to say about a command line and a config file, so that the user hears it at once."""

from dataclasses import dataclass, field

from baton.errors import StartupError


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)  # each stops the start
    noted: dict[str, list[str]] = field(default_factory=dict)  # by the reason, the flags that need nothing
    stored_format: str | None = None  # what --quantization says of the checkpoint, which is yet to be confirmed
    unset: set[str] = field(default_factory=set)  # options that a flag clears, as `--max-model-len auto` does
    has_vllm_flags: bool = False

    def refuse(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)

    def note(self, flag: str, reason: str) -> None:
        flags = self.noted.setdefault(reason, [])
        if flag not in flags:
            flags.append(flag)

    @property
    def notes(self) -> list[str]:
        return [f"{', '.join(flags)}: {reason}" for reason, flags in self.noted.items()]

    def raise_problems(self) -> None:
        """Raise one error that names every problem, if there is any."""
        if len(self.problems) > 1:
            raise StartupError("\n  - ".join([f"there are {len(self.problems)} problems:", *self.problems]))
        if self.problems:
            raise StartupError(self.problems[0])
