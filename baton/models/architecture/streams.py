"""Several residual streams side by side, and how a branch reads and writes them."""

from dataclasses import dataclass

from baton.models.architecture.layers import Vector


@dataclass(frozen=True)
class HyperConnection:
    """Manifold-constrained hyper-connections. A token's streams decide its own gates:

    logits = projection . norm(all streams) * scale + bias, in three runs that each have one scale
    read = sigmoid(the first run) + eps, with one gate for each stream
    write = 2 * sigmoid(the second run), with one gate for each stream
    mix = softmax(each row of the third run) + eps, with a row and a column for each stream

    Sinkhorn's rounds then divide the rows of `mix`, and then its columns, by their sums plus eps. The softmax stands
    for the rows of the first round. A branch reads the sum of read[i] * stream[i], and afterwards

    stream[j] = write[j] * the branch's output + the sum of mix[i, j] * stream[i]

    The connection before the model's last norm only reads, so it has only the first run, and no rounds.
    """

    projection: Vector  # [gates, streams * hidden size]. It is always multiplied in float32, so it is no `Linear`
    biases: Vector
    scales: Vector
    num_streams: int
    norm_eps: float  # that norm has no gains
    eps: float
    num_rounds: int = 0

    @property
    def run_lengths(self) -> tuple[int, ...]:
        count = self.num_streams
        return (count, count, count * count) if self.num_rounds else (count,)
